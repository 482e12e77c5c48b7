"""How codes are packed. It is the same on every device, and stored weights depend on it.

A [K, N] weight is cut into tiles of columns, so that a kernel reads each tile as one stream. In a
tile, each column's codes are packed along K into 32-bit words: [tiles, K * bits / 32, tile width].
Byte j of a word holds the rows that are j modulo 4, the earlier row in the lower bits. So one
shift and one mask give four consecutive rows as bytes, which is what SIMD dot products take.

Codes of 3, 5, 6 or 7 bits are cut into planes of 4, 2 and 1 bits, the widest holding the lowest
bits. Each plane is packed as above, and a block of 32 rows stores its planes one after another.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ROW_BLOCK = 32  # K is padded to a multiple of this, which fills whole words at any width
_TILE_WIDTHS = (128, 64, 32, 16)
_MIN_TILES = 8  # so that the columns can be shared among threads or devices


def plan(rows: int, columns: int, group_size: int) -> tuple[int, int, tuple[int, int]]:
    """A weight's tile width, its group size as it is recorded, and its padding."""
    # The widest tile that leaves enough of them, and pads by no more than 1 in 64.
    fits = (w for w in _TILE_WIDTHS if columns >= w * _MIN_TILES and -columns % w <= columns // 64)
    width = next(fits, _TILE_WIDTHS[-1])
    padding = (-rows % ROW_BLOCK, -columns % width)
    return width, min(group_size, max(rows + padding[0], ROW_BLOCK)), padding


def _planes(bits: int) -> list[tuple[int, int]]:
    """Each plane's width, and the bits below it, which is also its first word in a block."""
    return [(plane, bits & -2 * plane) for plane in (8, 4, 2, 1) if bits & plane]


def _shifts(plane: int) -> np.ndarray:
    row = np.arange(32 // plane, dtype=np.uint32)
    return (8 * (row % 4) + plane * (row // 4))[:, None]


def pack(codes: Any, bits: int) -> Any:
    """uint32 codes [..., rows, width] to words [..., rows * bits / 32, width], in NumPy or JAX."""
    *leading, rows, width = codes.shape
    blocks, planes = rows // ROW_BLOCK, []
    for plane, below in _planes(bits):
        fields = codes.reshape(*leading, blocks, plane, 32 // plane, width) >> below
        planes.append(((fields & (1 << plane) - 1) << _shifts(plane)).sum(-2, dtype=np.uint32))
    words = codes.__array_namespace__().concat(planes, axis=-2)
    return words.reshape(*leading, blocks * bits, width)


def unpack(words: Any, bits: int) -> jax.Array:
    """The inverse of `pack`, as int32."""
    *leading, count, width = words.shape
    blocks, codes = words.reshape(*leading, count // bits, bits, width), None
    for plane, below in _planes(bits):
        fields = (blocks[..., below : below + plane, None, :] >> _shifts(plane)) & (1 << plane) - 1
        fields = fields.astype(jnp.int32).reshape(*leading, count // bits * ROW_BLOCK, width)
        codes = fields if codes is None else codes | fields << below
    assert codes is not None
    return codes


def untile(tiles: Any) -> jax.Array:
    """[..., tiles, rows, width] to [..., rows, tiles * width]."""
    *leading, count, rows, width = tiles.shape
    return jnp.swapaxes(tiles, -3, -2).reshape(*leading, rows, count * width)
