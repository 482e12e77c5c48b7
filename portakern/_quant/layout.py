"""How codes are packed. It is the same on every device, and stored weights depend on it.

A [K, N] weight is cut into tiles of columns, so that a kernel reads each tile as one stream. In a
tile, each column's codes are packed along K into 32-bit words: [tiles, K * bits / 32, tile width].
Byte j of a word holds the rows that are j modulo 4, the earlier row in the lower bits. So one
shift and one mask give four consecutive rows as bytes, which is what SIMD dot products take.
"""

from typing import Any

import jax
import jax.numpy as jnp

ROW_BLOCK = 32  # K is padded to a multiple of this, which fills whole words at any width
_TILE_WIDTHS = (128, 64, 32, 16)
_MIN_TILES = 8  # so that the columns can be shared among threads or devices


def tile_width(columns: int) -> int:
    """The widest tile that leaves enough of them, and pads by no more than 1 in 64."""
    fits = (w for w in _TILE_WIDTHS if columns >= w * _MIN_TILES and -columns % w <= columns // 64)
    return next(fits, _TILE_WIDTHS[-1])


def _shifts(bits: int) -> jax.Array:
    row = jnp.arange(32 // bits, dtype=jnp.uint32)
    return (8 * (row % 4) + bits * (row // 4))[:, None]


def pack(codes: Any, bits: int) -> jax.Array:
    """uint32 codes [..., rows, width] to words [..., rows * bits / 32, width]."""
    *leading, rows, width = codes.shape
    fields = codes.reshape(*leading, rows * bits // 32, 32 // bits, width) << _shifts(bits)
    return fields.sum(-2, dtype=jnp.uint32)


def unpack(words: Any, bits: int) -> jax.Array:
    """The inverse of `pack`, as int32."""
    *leading, count, width = words.shape
    fields = (words[..., None, :] >> _shifts(bits)) & ((1 << bits) - 1)
    return fields.astype(jnp.int32).reshape(*leading, count * 32 // bits, width)


def untile(tiles: Any) -> jax.Array:
    """[..., tiles, rows, width] to [..., rows, tiles * width]."""
    *leading, count, rows, width = tiles.shape
    return jnp.swapaxes(tiles, -3, -2).reshape(*leading, rows, count * width)
