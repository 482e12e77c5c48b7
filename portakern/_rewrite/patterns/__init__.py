"""One file for each pattern."""

from portakern._rewrite.patterns.attention import ATTENTION
from portakern._rewrite.patterns.conv import CONV
from portakern._rewrite.patterns.cross_entropy import CROSS_ENTROPY
from portakern._rewrite.patterns.depthwise_conv import DEPTHWISE_CONV
from portakern._rewrite.patterns.gated_mlp import GATED_MLP
from portakern._rewrite.patterns.group_norm import GROUP_NORM
from portakern._rewrite.patterns.linear_scan import LINEAR_SCAN
from portakern._rewrite.patterns.matmul import MATMUL
from portakern._rewrite.patterns.mlp import DENSE, MLP
from portakern._rewrite.patterns.narrowed import OTHER_CONVOLUTION, OTHER_PRODUCT
from portakern._rewrite.patterns.norms import NORM
from portakern._rewrite.patterns.own_ops import OWN_OP
from portakern._rewrite.patterns.patches import PATCHES
from portakern._rewrite.patterns.pool import POOL
from portakern._rewrite.patterns.ragged_dot import RAGGED_DOT
from portakern._rewrite.patterns.random_bits import RANDOM_BITS
from portakern._rewrite.patterns.selective_scan import SELECTIVE_SCAN
from portakern._rewrite.patterns.sort import SORT

# A larger pattern comes before those that it holds.
PATTERNS = (
    ATTENTION,
    CROSS_ENTROPY,
    GATED_MLP,
    GROUP_NORM,
    SELECTIVE_SCAN,
    LINEAR_SCAN,
    MLP,
    NORM,
    DENSE,
    MATMUL,
    PATCHES,
    CONV,
    RAGGED_DOT,
    DEPTHWISE_CONV,
    POOL,
    RANDOM_BITS,
    SORT,
    OTHER_PRODUCT,
    OTHER_CONVOLUTION,
    OWN_OP,
)
