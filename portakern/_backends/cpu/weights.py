"""How weights reach the native kernels, and which ones those take."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library
from portakern._dispatch import Call
from portakern._ops.matmul import rounded_for
from portakern._quant import QuantizedArray
from portakern._quant.formats import FORMATS
from portakern._quant.layout import ROW_BLOCK


def objection(call: Call, x: Any, weights: Sequence[Any]) -> str | None:
    if not all(isinstance(size, int) for w in weights for size in w.shape):
        return "it needs weights of a known shape"
    floats = [x]
    for w in weights:
        if not isinstance(w, QuantizedArray):
            floats.append(w)
        elif w.group_size % ROW_BLOCK and w.group_size < w.shape[-2]:
            return f"it takes groups of a multiple of {ROW_BLOCK} rows, not {w.group_size}"
        elif w.format not in ("int4", "int8") or len(jax.tree.leaves(w)) > 2:
            return "it takes symmetric int4 and int8"
        elif w.scales.dtype != jnp.bfloat16:
            return f"it takes bfloat16 scales, not {w.scales.dtype}"
    return library.objection(call, floats)


def columns(w: Any, transposed: bool) -> int:
    return w.shape[-2 if transposed else -1]


def pack(weights: Sequence[Any], transposed: bool = False) -> tuple[list[Any], np.ndarray]:
    """The operands and the attribute that `OperandReader` in the C++ reads."""
    operands, numbers = [], []
    for w in weights:
        numbers += [columns(w, transposed), transposed]
        if isinstance(w, QuantizedArray):
            operands += [w.codes, w.scales]
            numbers += [FORMATS[w.format].bits, w.group_size + -w.group_size % ROW_BLOCK]
        else:
            operands.append(w)
            numbers += [0, 0]
    return operands, np.array(numbers, np.int64)


def rounds_inside(input_format: str | None, *weights: Any) -> bool:
    """Whether the kernel multiplies integers. For other requests, XLA rounds the input first."""
    return input_format == "int8" and all(isinstance(w, QuantizedArray) for w in weights)


def product(
    x: Any,
    w: Any,
    input_format: str | None,
    *,
    dtype: Any = jnp.float32,
    transposed: bool = False,
    group_sizes: Any = None,
    after: Sequence[Any] = (),
) -> jax.Array:
    """`x @ w`, or `x @ w.T`; ragged, given `group_sizes`. It does not start until `after` exist."""
    as_int8 = rounds_inside(input_format, w)
    x = x if as_int8 else rounded_for(x, w, input_format)
    operands, numbers = pack([w], transposed)
    handler, sizes = ("matmul", ()) if group_sizes is None else ("ragged_dot", (group_sizes,))
    out = jax.ShapeDtypeStruct((*x.shape[:-1], columns(w, transposed)), dtype)
    return library.call(
        handler, out, x, *sizes, *operands, *after, weights=numbers, as_int8=as_int8
    )
