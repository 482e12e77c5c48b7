"""Puts rows and a slab of a quantized weight into types that cuBLAS multiplies on tensor cores."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from portakern.extend import FORMATS, Minifloats, QuantizedArray, rounded_for

_INPUT_TYPES = {"int8": (jnp.int8, 127), "fp8": (jnp.float8_e4m3fn, 448)}
# Whatever the caller's. By default, FP8 tensor cores never move their short sums into float32.
_PRECISIONS = {"int8": "default", "float8_e4m3fn": "highest"}
# 127 * 255, the largest term with a zero point, times this still fits in an int32.
_MOST_TERMS = 1 << 16
_MOST_BITS_IN_E4M3 = 5  # it holds every integer up to 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """Stands for `(values - zero_points) * scales + offsets`, less the parts that are None.

    Those three are constant along the product's sum, so they are applied to its result.
    """

    values: jax.Array
    scales: Any = None
    zero_points: Any = None
    offsets: Any = None


def level_type(w: QuantizedArray, input_format: str | None, dtype: Any) -> Any:
    """The 8-bit type in which `w` can meet such an input exactly, or None."""
    row = FORMATS[w.format]
    # With several groups, each would write a result of its own, which costs more than it saves.
    if w.scales.shape[-2] > 1 or w.shape[-2] > _MOST_TERMS:
        return None
    if input_format == "int8":
        return jnp.int8 if row.is_integer else None
    # FP8 tensor cores sum in fewer bits than float32 has.
    if input_format != "fp8" or dtype == jnp.float32:
        return None
    if isinstance(row.numbers, Minifloats):
        return jnp.float8_e5m2 if w.format == "fp8_e5m2" else jnp.float8_e4m3fn
    is_exact = row.is_integer and row.bits <= _MOST_BITS_IN_E4M3
    return jnp.float8_e4m3fn if is_exact else None


def input_levels(x: jax.Array, input_format: str) -> Operand:
    """The rounding that `input_format` asks for, with one scale a row."""
    dtype, largest = _INPUT_TYPES[input_format]
    x = x.astype(jnp.float32)
    extreme = jnp.abs(x).max(-1, keepdims=True)
    levels = x / jnp.where(extreme == 0, 1, extreme) * largest
    levels = jnp.round(levels) if dtype == jnp.int8 else levels
    return Operand(levels.astype(dtype), extreme / largest)


def weight_levels(w: QuantizedArray, dtype: Any) -> Operand:
    """For a weight with one group in each column."""
    ones = jnp.ones(w.scales.shape, jnp.float32)
    bare = dataclasses.replace(w, scales=ones, zero_points=None, offsets=None, outer_scales=None)

    def by_column(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(*leaf.shape[:-3], 1, -1)[..., : w.shape[-1]]

    parts = jax.tree.map(by_column, (_scales(w), w.zero_points, w.offsets))
    return Operand(bare.dequantize(dtype), *parts)


def input_values(x: jax.Array, w: QuantizedArray, input_format: str | None, dtype: Any) -> Operand:
    x = rounded_for(x, w, input_format)
    if dtype != jnp.float16 or x.dtype == dtype:
        return Operand(x.astype(dtype))
    step = _float16_step(jnp.abs(x), (-1,))
    return Operand((x / step).astype(dtype), step)


def weight_values(w: QuantizedArray, dtype: Any) -> Operand:
    if dtype != jnp.float16:
        return Operand(w.dequantize(dtype))
    # A bound from the scales alone spares a second pass over the codes.
    reach: Any = -FORMATS[w.format].numbers.lowest
    if w.zero_points is not None:
        reach += jnp.abs(w.zero_points.astype(jnp.float32))
    bounds = jnp.abs(_scales(w)) * reach + (0 if w.offsets is None else jnp.abs(w.offsets))
    step = _float16_step(bounds, (-3, -2, -1))[..., 0]
    return Operand((w.dequantize() / step).astype(dtype), step)


def multiply(rows: Operand, w: Operand, dtype: Any, *, transposed: bool = False) -> jax.Array:
    """[..., M, K] by [..., K, N], or by its transpose."""
    last = rows.values.ndim - 1
    batch = tuple(range(last - 1))
    sum_type = jnp.int32 if rows.values.dtype == jnp.int8 else jnp.float32
    is_finished = rows.scales is None and w.scales is None
    sums = jax.lax.dot_general(
        rows.values,
        w.values,
        (((last,), (last if transposed else last - 1,)), (batch, batch)),
        precision=_PRECISIONS.get(rows.values.dtype.name),
        preferred_element_type=dtype if is_finished else sum_type,
    )
    totals = rows.values.astype(sum_type).sum(-1, keepdims=True, dtype=sum_type)
    if w.zero_points is not None:
        sums -= totals * w.zero_points.astype(sum_type)
    if w.scales is not None:
        sums = sums.astype(jnp.float32) * w.scales
    if w.offsets is not None:
        sums += totals.astype(jnp.float32) * w.offsets.astype(jnp.float32)
    return (sums if rows.scales is None else sums * rows.scales).astype(dtype)


def _scales(w: QuantizedArray) -> jax.Array:
    scales = FORMATS[w.format].decode_scales(w.scales)
    return scales if w.outer_scales is None else scales * w.outer_scales


def _float16_step(magnitudes: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The power of two that puts the largest finite one near the top of float16's short range."""
    largest = jnp.where(jnp.isfinite(magnitudes), magnitudes, 0).max(axes, keepdims=True)
    exponent = jnp.maximum(jnp.frexp(largest)[1] - 15, -126)
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
