"""How weights reach the native kernels, and which ones those take."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from portakern import extend
from portakern._backends.cpu import library
from portakern.extend import FORMATS, ROW_BLOCK, Call, QuantizedArray, Rounding, rounded_for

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
    if call.options.get("compute_format") == "fp8":
        return "it has no fp8 products"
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


def in_format(compute_format: str | None, *arrays: jax.Array) -> list[jax.Array]:
    """XLA rounds to bfloat16, once for all three products. The kernels round to int8."""
    return [a.astype(jnp.bfloat16) if compute_format == "bfloat16" else a for a in arrays]


def describe(rounding: Rounding | None) -> np.ndarray:
    """The attribute that `RoundingOf` in the C++ reads."""
    return np.array([rounding.group_size, rounding.rotation] if rounding else [0, 0], np.int64)


def product(
    x: Any,
    w: Any,
    input_format: str | None,
    *,
    dtype: Any = jnp.float32,
    transposed: bool = False,
    group_sizes: Any = None,
    after: Sequence[Any] = (),
    rounding: Rounding | None = None,
) -> jax.Array:
    """`x @ w`, or `x @ w.T`; ragged, given `group_sizes`. It does not start until `after` exist."""
    as_int8 = rounds_inside(input_format, w)
    x = x if as_int8 else rounded_for(x, w, input_format)
    x, w = in_format(rounding.format if rounding else None, x, w)
    operands, numbers = pack([w], transposed)
    handler, sizes = ("matmul", ()) if group_sizes is None else ("ragged_dot", (group_sizes,))
    out = jax.ShapeDtypeStruct((*x.shape[:-1], columns(w, transposed)), dtype)
    attributes: dict[str, Any] = {
        "weights": numbers,
        "as_int8": as_int8,
        "rounding": describe(rounding),
    }
    return library.call(handler, out, x, *sizes, *operands, *after, **attributes)


def roundings(
    compute_format: str | None, w: Any, transposed: bool = False
) -> tuple[Rounding | None, ...]:
    """Those of the result, of the input's gradient and of the weight's."""
    if compute_format is None:
        return None, None, None
    sizes = w.shape[-2:][:: -1 if transposed else 1]
    return (
        Rounding.of_result(compute_format),
        Rounding.of_input_gradient(compute_format, *sizes),
        Rounding.of_weight_gradient(compute_format),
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
    return sum_over_rows(left, right, w.dtype)


def sum_over_rows(
    left: jax.Array,
    right: jax.Array,
    dtype: DTypeLike,
    rounding: Rounding | None = None,
    group_sizes: jax.Array | None = None,
) -> jax.Array:
    """`left.T @ right`, or that for each group of rows. `left` may be in int8 levels already."""
    sizes = (
        jnp.full(1, math.prod(left.shape[:-1]), jnp.int32) if group_sizes is None else group_sizes
    )
    left, right = in_format(rounding.format if rounding else None, left, right)
    out = jax.ShapeDtypeStruct((len(sizes), left.shape[-1], right.shape[-1]), dtype)
    attributes: dict[str, Any] = {"weights": pack([])[1], "rounding": describe(rounding)}
    found = library.call("ragged_weight_gradient", out, left, sizes, right, **attributes)
    return found[0] if group_sizes is None else found
