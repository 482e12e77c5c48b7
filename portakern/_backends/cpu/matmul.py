"""`matmul` and `gated_mlp` on the CPU."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library
from portakern._dispatch import Call
from portakern._ops.gated_mlp import ACTIVATIONS
from portakern._ops.matmul import rounded_for
from portakern._plugins import Kernel
from portakern._quant import QuantizedArray
from portakern._quant.formats import FORMATS
from portakern._quant.layout import ROW_BLOCK


def _supports(call: Call) -> str | None:
    x, *weights = call.arrays
    quantized = [w for w in weights if isinstance(w, QuantizedArray)]
    for w in quantized:
        if w.group_size % ROW_BLOCK and w.group_size < w.shape[0]:
            return f"it takes groups of a multiple of {ROW_BLOCK} rows, not {w.group_size}"
        if w.scales.dtype != jnp.bfloat16:
            return f"it takes bfloat16 scales, not {w.scales.dtype}"
    if not all(isinstance(size, int) for w in weights for size in w.shape):
        return "it needs weights of a known shape"
    return library.objection(call, [x, *(w for w in weights if not isinstance(w, QuantizedArray))])


def _pack(weights: Sequence[Any], transposed: bool = False) -> tuple[list[Any], np.ndarray]:
    """The operands and the attribute that `WeightReader` in the C++ reads."""
    operands, numbers = [], []
    for w in weights:
        if isinstance(w, QuantizedArray):
            operands += [w.codes, w.scales]
            numbers += [
                w.shape[1],
                FORMATS[w.format].bits,
                w.group_size + -w.group_size % ROW_BLOCK,
            ]
        else:
            operands.append(w)
            numbers += [w.shape[not transposed], 0, transposed]
    return operands, np.array(numbers, np.int64)


def _rounds_inside(input_format: str | None, *weights: Any) -> bool:
    """Whether the kernel multiplies integers. For other requests, XLA rounds the input first."""
    return input_format == "int8" and all(isinstance(w, QuantizedArray) for w in weights)


def _product(x: Any, w: Any, input_format: str | None, dtype: Any, transposed: bool = False) -> Any:
    as_int8 = _rounds_inside(input_format, w)
    x = x if as_int8 else rounded_for(x, w, input_format)
    operands, numbers = _pack([w], transposed)
    out = jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[not transposed]), dtype)
    return library.call("matmul", out, x, *operands, weights=numbers, as_int8=as_int8)


def _matmul(x: Any, w: Any, *, input_format: str | None, transposed: bool) -> Any:
    return _product(x, w, input_format, x.dtype, transposed)


def _gated_mlp(
    x: Any, gate: Any, up: Any, down: Any, *, activation: str, input_format: str | None
) -> Any:
    as_int8 = _rounds_inside(input_format, gate, up, down)
    if input_format is not None and not as_int8:
        gates, ups = (_product(x, w, input_format, jnp.float32) for w in (gate, up))
        return _product(ACTIVATIONS[activation](gates) * ups, down, input_format, x.dtype)
    operands, numbers = _pack([gate, up, down])
    out = jax.ShapeDtypeStruct((*x.shape[:-1], down.shape[1]), x.dtype)
    return library.call(
        "gated_mlp", out, x, *operands, weights=numbers, as_int8=as_int8, activation=activation
    )


MATMUL_KERNEL = Kernel(
    "matmul",
    name="native",
    forward=_matmul,
    options=("input_format", "transposed"),
    supports=_supports,
)
GATED_MLP_KERNEL = Kernel(
    "gated_mlp",
    name="native",
    forward=_gated_mlp,
    options=("activation", "input_format"),
    supports=_supports,
)
