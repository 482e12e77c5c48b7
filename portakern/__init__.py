"""JAX ops, written once and dispatched to the best kernel on each platform.

Importing this starts no XLA backend. `nnx`, `linen`, `models`, `testing` and `extend` load on
first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from portakern import device
from portakern._dispatch import Call, Op, assume_chips, explain, register, use
from portakern._ops import conv as _conv  # noqa: F401  (it declares an op of `accelerate`)
from portakern._ops import decoding as _decoding  # noqa: F401  (it declares the model layer's ops)
from portakern._ops import mlp as _mlp  # noqa: F401  (likewise)
from portakern._ops import pool as _pool  # noqa: F401  (it declares an op of `accelerate`)
from portakern._ops.attention import ATTENTION as dot_product_attention
from portakern._ops.cross_entropy import CROSS_ENTROPY as linear_cross_entropy
from portakern._ops.define import op
from portakern._ops.delta_rule import DELTA_RULE as gated_delta_rule
from portakern._ops.depthwise_conv import DEPTHWISE_CONV as depthwise_conv
from portakern._ops.gated_mlp import GATED_MLP as gated_mlp
from portakern._ops.group_norm import GROUP_NORM as group_norm
from portakern._ops.hadamard import HADAMARD as hadamard
from portakern._ops.matmul import MATMUL as matmul
from portakern._ops.norms import LAYER_NORM as layer_norm
from portakern._ops.norms import RMS_NORM as rms_norm
from portakern._ops.paged import PAGED_ATTENTION as paged_attention
from portakern._ops.paged import WRITE_CACHE as write_cache
from portakern._ops.paged import PagedCache
from portakern._ops.ragged_dot import RAGGED_DOT as ragged_dot
from portakern._ops.rope import ROPE as rope
from portakern._ops.scans import LINEAR_SCAN as linear_scan
from portakern._ops.scans import SELECTIVE_SCAN as selective_scan
from portakern._plugins import Backend, Kernel
from portakern._precompile import precompile
from portakern._quant import QuantizedArray, quantize, restore_unlabelled
from portakern._quantize_weights import quantize_weights
from portakern._rewrite import accelerate

if TYPE_CHECKING:
    from portakern import extend as extend
    from portakern import linen as linen
    from portakern import models as models
    from portakern import nnx as nnx
    from portakern import testing as testing

__all__ = [
    "Backend",
    "Call",
    "Kernel",
    "Op",
    "PagedCache",
    "QuantizedArray",
    "accelerate",
    "assume_chips",
    "depthwise_conv",
    "device",
    "dot_product_attention",
    "explain",
    "gated_delta_rule",
    "gated_mlp",
    "group_norm",
    "hadamard",
    "layer_norm",
    "linear_cross_entropy",
    "linear_scan",
    "matmul",
    "op",
    "paged_attention",
    "precompile",
    "quantize",
    "quantize_weights",
    "ragged_dot",
    "register",
    "restore_unlabelled",
    "rms_norm",
    "rope",
    "selective_scan",
    "use",
    "write_cache",
]

_LAZY_MODULES = ("extend", "linen", "models", "nnx", "testing")


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES]
