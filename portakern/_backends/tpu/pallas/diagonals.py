"""Blocks that are constant along each diagonal (Toeplitz), for mods that read by distance.

Mosaic rolls with a stride in one direction only, and the gradient needs the other. So both double
or halve the rows with plain rolls, which turn as many vectors in all.
"""

import functools

import jax
import jax.numpy as jnp

from portakern._backends.tpu.chips import LANES
from portakern._backends.tpu.pallas.vectors import positions, rolled
from portakern.extend import Mod

VECTOR_ROWS = 8


def first_index(mod: Mod) -> jax.Array:
    """Where each query reads its tables for the first key, as [B, T] or [1, T]."""
    rows, columns = (mod.operands[i] for i in mod.diagonal)
    return columns[0, 0, 0, 0] - rows[:, 0, :, 0]


def strip(table: jax.Array, first: jax.Array, length: int) -> jax.Array:
    """[B, N, length] from a table, from index `first` [B] on. Its ends repeat, and B may be 1."""
    padded = jnp.pad(table[:, :, 0, 0], [(0, 0), (0, 0), (length, length)], mode="edge")
    starts = jnp.clip(first, -length, table.shape[4]) + length
    (batch,) = jnp.broadcast_shapes(padded.shape[:1], starts.shape)
    cut = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=length, axis=1)
    return jax.vmap(cut)(
        jnp.broadcast_to(padded, (batch, *padded.shape[1:])), jnp.broadcast_to(starts, (batch,))
    )


def spread(window: jax.Array, keys: int) -> jax.Array:
    """In a kernel: the block whose [k, t] is `window[keys + t - k]`.

    `window` is [VECTOR_ROWS, keys + rows], with equal rows.
    """
    band, rows = _skewed(window, 1), window.shape[1] - keys
    while len(band) < LANES:
        band = jnp.concatenate([band, rolled(band, len(band))])
    return jnp.concatenate([band[:, start : start + rows] for start in range(keys, 0, -LANES)])


def summed(block: jax.Array) -> jax.Array:
    """In a kernel: the transpose of `spread`, as [1, keys + rows]."""
    keys = len(block)

    def placed(key: int) -> jax.Array:
        after = [jnp.zeros((LANES, key), block.dtype)] if key else []
        before = jnp.zeros((LANES, keys - key), block.dtype)
        return jnp.concatenate([before, block[key : key + LANES], *after], 1)

    band = functools.reduce(jnp.add, map(placed, range(0, keys, LANES)))
    while (half := len(band) // 2) >= VECTOR_ROWS:
        band = band[:half] + rolled(band[half:], -half)
    return _skewed(band, -1).sum(0, keepdims=True)


def _skewed(vectors: jax.Array, direction: int) -> jax.Array:
    """Rolls each of `VECTOR_ROWS` rows by its own number."""
    row = positions(vectors.shape, 0)
    for bit in (1, 2, 4):
        vectors = jnp.where(row & bit != 0, rolled(vectors, direction * bit), vectors)
    return vectors
