"""The conformance table. Each op has a file here with its `CASES`, and an oracle."""

from portakern._ops.attention import cases as attention
from portakern._ops.cross_entropy import cases as cross_entropy
from portakern._ops.gated_mlp import cases as gated_mlp
from portakern._ops.hadamard import cases as hadamard
from portakern._ops.matmul import cases as matmul
from portakern._ops.norms import cases as norms
from portakern._ops.ragged_dot import cases as ragged_dot
from portakern._ops.rope import cases as rope
from portakern._trials.case import Case

_MODULES = (attention, norms, rope, matmul, gated_mlp, ragged_dot, cross_entropy, hadamard)

CASES: dict[str, list[Case]] = {}
for _case in (case for module in _MODULES for case in module.CASES):
    CASES.setdefault(_case.op, []).append(_case)
