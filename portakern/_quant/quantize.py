"""Rounds a float weight to a format."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._quant import formats, layout
from portakern._quant.array import QuantizedArray
from portakern._quant.formats import Format

# It has float32's range in half the bytes. Its coarse steps cost nothing, because the codes are
# chosen after the scale is rounded.
_SCALE_DTYPE = jnp.bfloat16


def quantize(w: Any, format: str, *, group_size: int | None = None) -> QuantizedArray:
    """Quantizes a weight, with one scale for each group of rows in each column.

    >>> pk.quantize(jnp.ones((64, 16)), "int4").nbytes
    576

    Args:
      w: floats [..., K, N], of any size.
      format: "int4" or "int8". For int4, each scale is searched for the least squared error.
      group_size: the rows that share a scale; None is the format's own size, 32. K or more gives
        one scale a column.

    Returns:
      A pytree with `.dequantize()`, `.shape` and `.nbytes`, on the device of `w`.

    Raises:
      ValueError: if `w` holds NaN or infinity. Under `jit`, that group's values are NaN instead.
    """
    row = formats.lookup(format)
    if isinstance(w, QuantizedArray):
        raise ValueError(f"w is already quantized, as {w}. Pass w.dequantize() to round it again.")
    w = w if isinstance(w, jax.Array) else np.asarray(w)
    if w.ndim < 2 or not jnp.issubdtype(w.dtype, jnp.floating):
        raise ValueError(f"w must be floats of shape [..., K, N], got {w.dtype}{list(w.shape)}.")
    if group_size is None:
        group_size = row.group_size
    if (
        isinstance(group_size, bool)
        or not isinstance(group_size, int | np.integer)
        or group_size < 1
    ):
        raise ValueError(f"group_size must be a positive integer or None, got {group_size!r}.")
    quantized, finite = quantize_unchecked(w, row, operator.index(group_size))
    if not isinstance(finite, jax.core.Tracer) and not finite:
        raise ValueError("w holds NaN or infinity, which cannot be quantized.")
    return quantized


@functools.partial(jax.jit, static_argnames=("row", "group_size", "transposed"))
def quantize_unchecked(
    w: Any, row: Format, group_size: int, transposed: bool = False
) -> tuple[QuantizedArray, jax.Array]:
    """Also says whether all of `w` was finite. With `transposed`, `w` is [..., N, K]."""
    rows, columns = w.shape[:-3:-1] if transposed else w.shape[-2:]
    leading, width = w.shape[:-2], layout.tile_width(columns)
    padding = (-rows % layout.ROW_BLOCK, -columns % width)
    group_size = min(group_size, max(rows + padding[0], layout.ROW_BLOCK))
    tile_count = (columns + padding[1]) // width

    column_axis = w.ndim - (2 if transposed else 1)
    w = jnp.pad(w, [(0, padding[1] if axis == column_axis else 0) for axis in range(w.ndim)])

    # A tile at a time, so that the search's temporaries stay in the cache.
    def quantize_tile(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        tile = jax.lax.dynamic_slice_in_dim(w, index * width, width, column_axis)
        tile = jnp.swapaxes(tile, -1, -2) if transposed else tile
        return _quantize_tile(tile.astype(jnp.float32), row, group_size)

    if tile_count:
        stacked = jax.lax.map(quantize_tile, jnp.arange(tile_count))
        codes, scales = (jnp.moveaxis(leaf, 0, -3) for leaf in stacked)
    else:
        empty = w.reshape(*leading, 0, rows, width).astype(jnp.float32)
        codes, scales = _quantize_tile(empty, row, group_size)
    return QuantizedArray(codes, scales, row.name, group_size, padding), jnp.isfinite(scales).all()


def _pad_rows(tile: jax.Array, multiple: int, value: int = 0) -> jax.Array:
    widths = [(0, 0)] * (tile.ndim - 2) + [(0, -tile.shape[-2] % multiple), (0, 0)]
    return jnp.pad(tile, widths, constant_values=value)


def _quantize_tile(tile: jax.Array, row: Format, group_size: int) -> tuple[jax.Array, jax.Array]:
    rows = tile.shape[-2]
    padded = _pad_rows(tile, group_size)
    groups = padded.reshape(*tile.shape[:-2], -(-rows // group_size), group_size, tile.shape[-1])
    scales = _choose_scales(groups, row)
    levels = _round(groups / _nonzero(scales.astype(jnp.float32)), row)
    codes = (levels + row.zero_code).astype(jnp.uint32).reshape(padded.shape)[..., :rows, :]
    return layout.pack(_pad_rows(codes, layout.ROW_BLOCK, row.zero_code), row.bits), scales[
        ..., 0, :
    ]


def _choose_scales(groups: jax.Array, row: Format) -> jax.Array:
    highest, lowest = groups.max(-2, keepdims=True), groups.min(-2, keepdims=True)
    extreme = jnp.where(highest >= -lowest, highest, lowest)
    extreme = jnp.where(jnp.isfinite(groups).all(-2, keepdims=True), extreme, jnp.nan)
    if len(row.extreme_levels) == 1:
        exact = jnp.abs(extreme) / row.extreme_levels[0]
        # Away from zero, so that nothing is clipped.
        return (exact * (1 + 0.99 * float(jnp.finfo(_SCALE_DTYPE).eps) / 2)).astype(_SCALE_DTYPE)

    # For levels q, the best scale is sum(q w) / sum(q q), and it removes sum(q w)^2 / sum(q q)
    # from the squared error.
    unit = groups / _nonzero(extreme)
    best_gain = best_scale = jnp.zeros_like(extreme)
    for level in row.extreme_levels:
        levels = _round(unit * level, row)
        overlap = (levels * unit).sum(-2, keepdims=True)
        scale = overlap / _nonzero((levels * levels).sum(-2, keepdims=True))
        best_scale = jnp.where(scale * overlap > best_gain, scale, best_scale)
        best_gain = jnp.maximum(scale * overlap, best_gain)
    return (best_scale * extreme).astype(_SCALE_DTYPE)


def _round(values: jax.Array, row: Format) -> jax.Array:
    return jnp.clip(jnp.round(values), -row.zero_code, row.zero_code - 1)


def _nonzero(divisor: jax.Array) -> jax.Array:
    return jnp.where(divisor == 0, 1, divisor)
