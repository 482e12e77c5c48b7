"""The conformance table. Each op has a file here with its `CASES`, and an oracle."""

from portakern.testing._case import Case
from portakern.testing._cases import (
    attention,
    cross_entropy,
    gated_mlp,
    hadamard,
    matmul,
    norms,
    ragged_dot,
    rope,
)

_MODULES = (attention, norms, rope, matmul, gated_mlp, ragged_dot, cross_entropy, hadamard)

CASES: dict[str, list[Case]] = {}
for _case in (case for module in _MODULES for case in module.CASES):
    CASES.setdefault(_case.op, []).append(_case)
