"""The ops of a decoding step. Each does the work of several others, so that it can be one launch.

A portable form here only calls those other ops, so it gives their results, on their kernels. Only
the model layer calls these, and they are not exported.
"""

from portakern._ops.decoding.cache import ROPE_WRITE
from portakern._ops.decoding.products import QKV_PROJECTION, RESIDUAL_GATED_MLP, RESIDUAL_MATMUL

# Each by its name, with the public op that does most of its work.
MAIN_PARTS = {
    QKV_PROJECTION.name: "matmul",
    ROPE_WRITE.name: "rope",
    RESIDUAL_MATMUL.name: "matmul",
    RESIDUAL_GATED_MLP.name: "gated_mlp",
}
PARTS = ("rms_norm", "write_cache", *dict.fromkeys(MAIN_PARTS.values()))
