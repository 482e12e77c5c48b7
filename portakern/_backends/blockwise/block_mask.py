"""Finds the blocks that a `mask_mod` hides or shows whole, in XLA, before a kernel starts."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.blockwise.mods import leading_shape
from portakern._backends.blockwise.sizes import block_of, count, pad_to
from portakern.extend import Mod, Tiles

HIDDEN, PARTLY, WHOLE = range(3)
_STEP_LOGITS = 1 << 24  # how much of the mask is held at a time, unless one block is more
_iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32)


def states(mask: Mod, shape: tuple[int, int], block: tuple[int, int]) -> jax.Array:
    """How much it shows of each block of `shape`, which is (T, S), as int32 [B, N, rows, columns].

    B and N are 1 where the mask does not depend on them.
    """
    leading, (down, across) = leading_shape(mask), map(count, shape, block)
    together = block_of(across, _STEP_LOGITS // math.prod((*leading, *block)), 1)
    sizes, steps = (block[0], together * block[1]), count(across, together)
    for axis, size in enumerate(sizes, 2):
        mask = mask.with_operands(
            [a if a.shape[axis] == 1 else pad_to(a, axis, size) for a in mask.operands]
        )

    def states_in(step: jax.Array) -> jax.Array:
        part, inside = mask, jnp.bool_(True)
        for axis, index in enumerate(jnp.divmod(step, steps)):
            start = index * sizes[axis]
            part = part.with_operands(
                [_cut(a, start, sizes[axis], 2 + axis) for a in part.operands]
            )
            inside &= start + _iota((1, 1, *sizes), 2 + axis) < shape[axis]
        seen = jnp.broadcast_to(part(), (*leading, *sizes))
        some, every = (
            each.reshape(*leading, block[0], together, block[1])
            for each in (seen & inside, seen | ~inside)
        )
        return jnp.where(some.any((2, 4)), PARTLY + every.all((2, 4)).astype(jnp.int32), HIDDEN)

    found = jax.lax.map(states_in, jnp.arange(down * steps, dtype=jnp.int32))
    return jnp.moveaxis(found, 0, 2).reshape(*leading, down, -1)[..., :across]


def shown_to_tiles(mask: Mod, tiles: Tiles, height: int, keys: int, block: int) -> jax.Array:
    """Whether each tile of a packed batch sees any of each block of its keys, [tiles, blocks]."""

    def shown_to(tile: Tiles) -> jax.Array:
        one = jax.tree.map(lambda field: field[None], tile)
        seen = mask.with_operands([of_tiles(a, one, height) for a in mask.operands])()
        return any_in_blocks(jnp.broadcast_to(seen.any((0, 1, 2)), (keys,)), block)

    together = _STEP_LOGITS // (leading_shape(mask)[1] * height * keys)
    return jax.lax.map(shown_to, tiles, batch_size=max(together, 1))


def of_tiles(operand: jax.Array, tiles: Tiles, height: int) -> jax.Array:
    """An operand for a packed batch as [tiles, N, height, S, ...], where each may still be 1."""
    if operand.shape[2] == 1:
        return operand if len(operand) == 1 else operand.at[tiles.sequence].get(mode="clip")
    rows = tiles.row[:, None] + jnp.arange(height, dtype=jnp.int32)[None]
    return jnp.swapaxes(operand.at[tiles.sequence[:, None], :, rows].get(mode="clip"), 1, 2)


def any_in_blocks(shown: jax.Array, block: int) -> jax.Array:
    """Along the last axis."""
    return pad_to(shown, -1, block).reshape(*shown.shape[:-1], -1, block).any(-1)


def next_shown(shown: jax.Array) -> jax.Array:
    """For each block along the last axis, the first from there on that is shown, or else the last.

    A kernel asks for that one in its place, so a hidden block is never copied.
    """
    axis = shown.ndim - 1
    index = _iota(shown.shape, axis)
    ahead = jax.lax.cummin(jnp.where(shown, index, shown.shape[axis]), axis, reverse=True)
    return jnp.minimum(ahead, jnp.where(shown, index, 0).max(axis, keepdims=True))


def _cut(operand: jax.Array, start: Any, size: int, axis: int) -> jax.Array:
    if operand.shape[axis] == 1:
        return operand
    return jax.lax.dynamic_slice_in_dim(operand, start, size, axis)
