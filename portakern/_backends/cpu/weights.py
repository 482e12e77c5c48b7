"""How weights reach the native kernels, and which ones those take."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern import extend
from portakern._backends.cpu import library
from portakern.extend import FORMATS, ROW_BLOCK, Call, QuantizedArray, rounded_for

# As `Format` in codes.h numbers them; 0 is a float weight.
_DECODERS = (
    *(f"int{bits}" for bits in range(1, 9)),
    "fp4_e2m1",
    "nf4",
    "fp6_e2m3",
    "fp6_e3m2",
    "fp8_e4m3",
    "fp8_e5m2",
)
_DECODER_NUMBERS = {FORMATS[name].numbers: i for i, name in enumerate(_DECODERS, 1)}
_LEAST_GROUP = ROW_BLOCK // 2


def objection(call: Call, x: Any, weights: Sequence[Any]) -> str | None:
    if not all(isinstance(size, int) for w in weights for size in w.shape):
        return "it needs weights of a known shape"
    floats = [x]
    for w in weights:
        if not isinstance(w, QuantizedArray):
            floats.append(w)
        elif _group_size(w) % _LEAST_GROUP:
            return f"it takes groups of a multiple of {_LEAST_GROUP} rows, not {w.group_size}"
        else:
            floats += [leaf for leaf in jax.tree.leaves(_groups_of(w)) if leaf.dtype.itemsize > 1]
    return library.objection(call, floats)


def columns(w: Any, transposed: bool) -> int:
    return w.shape[-2 if transposed else -1]


def as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def pack(weights: Sequence[Any], transposed: bool = False) -> tuple[list[Any], np.ndarray]:
    """The operands and the attribute that `OperandReader` in the C++ reads."""
    operands, numbers, invariant = [], [], 8 * extend.is_batch_invariant()
    for w in weights:
        numbers += [columns(w, transposed), transposed]
        if isinstance(w, QuantizedArray):
            row, (scales, shifts, *units) = FORMATS[w.format], _groups_of(w)
            leaves = w.codes, scales, shifts, w.outer_scales, *units
            operands += [leaf for leaf in leaves if leaf is not None]
            parts = (shifts is not None) + 2 * (w.outer_scales is not None) + 4 * row.power_scales
            parts += 16 * bool(units)
            numbers += [_DECODER_NUMBERS[row.numbers], _group_size(w), parts + invariant]
        else:
            operands.append(w)
            numbers += [0, 0, invariant]
    return operands, np.array(numbers, np.int64)


def _groups_of(w: Any) -> tuple[Any, ...]:
    """The scales and the shifts. GGUF's K types hold them as multiples, and their units follow."""
    if hasattr(w, "scale_units"):
        return w.scale_multiples, w.offset_multiples, w.scale_units, w.offset_units
    return w.scales, w.offsets if w.zero_points is None else w.zero_points


def _group_size(w: QuantizedArray) -> int:
    rows = w.shape[-2]
    return w.group_size if w.group_size < rows else max(rows + w.padding[0], ROW_BLOCK)


def rounds_inside(input_format: str | None, *weights: Any) -> bool:
    """Whether the kernel multiplies integers. For other requests, XLA rounds the input first."""
    return input_format == "int8" and all(
        isinstance(w, QuantizedArray)
        and FORMATS[w.format].is_integer
        and _group_size(w) % ROW_BLOCK == 0
        for w in weights
    )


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


def weight_gradient(
    x: Any, cotangent: Any, w: Any, input_format: str | None, transposed: bool = False
) -> jax.Array:
    """As `extend.weight_gradient`, for which XLA would transpose an operand, or widen both."""
    if input_format or not x.dtype == cotangent.dtype == w.dtype != jnp.float16:
        return extend.weight_gradient(x, cotangent, w, input_format, transposed)
    left, right = (cotangent, x) if transposed else (x, cotangent)
    if w.dtype == jnp.float32:
        out = jax.ShapeDtypeStruct(w.shape, w.dtype)
        return library.call("weight_gradient", out, as_rows(left), as_rows(right))
    one_group = jnp.full(1, math.prod(x.shape[:-1]), jnp.int32)
    out = jax.ShapeDtypeStruct((1, *w.shape), w.dtype)
    return library.call(
        "ragged_weight_gradient", out, left, one_group, right, weights=pack([w])[1]
    )[0]
