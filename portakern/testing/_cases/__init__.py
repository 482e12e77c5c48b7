"""The conformance table. Each op has a file here with its `CASES`, and an oracle."""

from portakern.testing._case import Case
from portakern.testing._cases import attention, gated_mlp, matmul, norms, rope

_MODULES = (attention, norms, rope, matmul, gated_mlp)

CASES: dict[str, list[Case]] = {}
for _case in (case for module in _MODULES for case in module.CASES):
    CASES.setdefault(_case.op, []).append(_case)
