"""Packs codes that were rounded elsewhere, on the host, without changing a value."""

from typing import Any

import jax
import numpy as np

from portakern._quant import formats, layout
from portakern._quant.array import QuantizedArray
from portakern._quant.compact import CompactArray
from portakern._quant.units import UNIT_ROWS


def assemble(
    codes: np.ndarray,
    format: str,
    scales: np.ndarray,
    group_size: int,
    *,
    zero_points: np.ndarray | None = None,
    offsets: np.ndarray | None = None,
    outer_scales: Any = None,
    row_order: np.ndarray | None = None,
    scale_units: np.ndarray | None = None,
    offset_units: np.ndarray | None = None,
) -> QuantizedArray:
    """A `QuantizedArray` with NumPy leaves. See that class for what each part means.

    Args:
      codes: uint8 [..., K, N], in the stored order, with any strides.
      format: a row of the table, which says what level each code is.
      scales: [..., ceil(K / group_size), N], or what broadcasts to it, in the dtype to be kept.
      group_size: K or more is one group.
      zero_points: levels, not codes; shaped as `scales`.
      offsets: shaped as `scales`, in the dtype to be kept.
      outer_scales: what broadcasts to [..., 1, N].
      row_order: [..., K].
      scale_units, offset_units: float16 [..., K / 256, N]. They make a `CompactArray`, with
        `scales` and `offsets` as its multiples and with no other parts.
    """
    row = formats.lookup(format)
    *leading, rows, columns = codes.shape
    width, group_size, padding = layout.plan(rows, columns, group_size)
    tiles = (columns + padding[1]) // width
    words = np.empty((*leading, tiles, (rows + padding[0]) * row.bits // 32, width), np.uint32)
    for index in range(tiles):
        part = codes[..., index * width : (index + 1) * width]
        tile = np.zeros((*leading, rows + padding[0], width), np.uint32)
        tile[..., :rows, : part.shape[-1]] = part
        words[..., index, :, :] = layout.pack(tile, row.bits)

    def tiled(values: Any, count: int, dtype: Any = None) -> np.ndarray | None:
        if values is None:
            return None
        padded = np.zeros((*leading, count, tiles * width), dtype or values.dtype)
        padded[..., :columns] = values
        return np.ascontiguousarray(padded.reshape(*leading, count, tiles, width).swapaxes(-3, -2))

    groups = -(-rows // group_size)
    if scale_units is not None:
        return CompactArray(
            codes=words,
            format=row.name,
            group_size=group_size,
            padding=padding,
            scale_multiples=tiled(scales, groups),
            offset_multiples=tiled(offsets, groups),
            scale_units=tiled(scale_units, rows // UNIT_ROWS),
            offset_units=tiled(offset_units, rows // UNIT_ROWS),
        )
    return QuantizedArray(
        words,
        tiled(scales, groups),
        row.name,
        group_size,
        padding,
        zero_points=tiled(zero_points, groups, np.int8),
        offsets=tiled(offsets, groups),
        outer_scales=tiled(outer_scales, 1, np.float32),
        row_order=None if row_order is None else np.asarray(row_order, np.int32),
    )


def take_columns(weight: QuantizedArray, columns: slice | np.ndarray) -> QuantizedArray:
    """Those columns of a weight with NumPy leaves. A column is a lane, so no code is unpacked."""
    *_, rows, count = weight.shape
    picked = np.arange(count)[columns]
    width, _, padding = layout.plan(rows, len(picked), weight.group_size)

    def take(leaf: np.ndarray) -> np.ndarray:
        flat = leaf.swapaxes(-3, -2).reshape(*leaf.shape[:-3], leaf.shape[-2], -1)[..., picked]
        flat = np.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, padding[1])])
        return np.ascontiguousarray(flat.reshape(*flat.shape[:-1], -1, width).swapaxes(-3, -2))

    taken = jax.tree.map(take, weight._replace(row_order=None))
    return taken._replace(row_order=weight.row_order, padding=padding)  # type: ignore[no-any-return]
