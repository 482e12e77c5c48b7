"""The conformance cases of the ops that have a TPU kernel, by name, and a few more."""

import numpy as np

from portakern._backends import tpu
from portakern._ops.attention import cases as attention
from portakern._ops.cross_entropy import cases as cross_entropy
from portakern._ops.matmul import cases as matmul
from portakern._trials.case import normal
from portakern.testing import _cases

SHARED = {repr(case): case for kernel in tpu.load().kernels for case in _cases.CASES[kernel.op]}


def _without_bias(name, queries):
    """The shared cases have sinks and a cap only beside a bias, which the kernels decline."""
    query_ids = np.int32([[5] * (queries - 2) + [7, 0], [0] * queries])  # no key is in 7
    key_ids = np.int32([np.repeat([5, -1, 0, 5], [128, 69, 3, 100]), [0] * 300])
    return attention.case(
        name,
        (2, queries, 300, 3, 3, 24),
        segment_ids=(query_ids, key_ids),
        sinks=normal(3, mean=2),
        logits_soft_cap=1.5,
        return_residual=True,
    )


_OWN = (
    _without_bias("segments_sinks_and_cap_alone", 150),
    _without_bias("decoding_segments_sinks_and_cap_alone", 3),
    matmul.case("several_blocks", (130, 300, 523), "int4", gradients=True),
    cross_entropy.case("several_blocks", (300, 150, 523), label_smoothing=0.1),
)
CASES = SHARED | {repr(case): case for case in _OWN}
