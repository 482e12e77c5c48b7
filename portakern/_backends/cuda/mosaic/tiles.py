"""Lays rows out so that each tile of them meets one weight.

TMA copies whole, aligned tiles, so each group is moved to start at one. XLA can fuse that gather,
and the one back, with the work on either side.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

_BAND = 8


@dataclasses.dataclass(frozen=True)
class Tiles:
    """`sizes` groups of `rows` rows. With `least=1`, an empty group has a tile of zeros."""

    sizes: jax.Array
    rows: int
    height: int
    least: int = 0

    @property
    def most(self) -> int:
        bound = self.rows // self.height + self.sizes.size
        return bound if self.least else min(bound, self.rows)

    @property
    def counts(self) -> jax.Array:
        return jnp.maximum(-(-self.sizes // self.height), self.least)

    @property
    def firsts(self) -> jax.Array:
        return jnp.cumsum(self.counts, dtype=jnp.int32) - self.counts

    @property
    def groups(self) -> jax.Array:
        """Each tile's group, or -1 for those that are not needed."""
        return _holder(self.counts, self.most)

    @property
    def _starts(self) -> jax.Array:
        return jnp.cumsum(self.sizes, dtype=jnp.int32) - self.sizes

    def spread(self, array: jax.Array) -> jax.Array:
        """[rows, K] as [most * height, K], with zeros between the groups."""
        group = jnp.repeat(self.groups, self.height)
        offset = jnp.arange(group.size, dtype=jnp.int32) - self.firsts[group] * self.height
        inside = (group >= 0) & (offset < self.sizes[group])
        return _rows(array, self._starts[group] + offset, inside)

    def gathered(self, array: jax.Array) -> jax.Array:
        """The inverse of `spread`, with zeros past the last group."""
        group = _holder(self.sizes, self.rows)
        offset = jnp.arange(self.rows, dtype=jnp.int32) - self._starts[group]
        return _rows(array, self.firsts[group] * self.height + offset, group >= 0)


def _holder(sizes: jax.Array, count: int) -> jax.Array:
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    group = (ends <= jnp.arange(count, dtype=jnp.int32)[:, None]).sum(-1, dtype=jnp.int32)
    return jnp.where(group < sizes.size, group, -1)


def _rows(array: jax.Array, indices: jax.Array, inside: jax.Array) -> jax.Array:
    return jnp.where(inside[:, None], jnp.take(array, indices, 0, mode="clip"), 0)


def banded(row_tiles: int, column_tiles: int) -> tuple[int, int, int]:
    """A grid that crosses the columns with a few row tiles at a time, which then stay in L2."""
    bands = -(-row_tiles // _BAND)
    return bands, column_tiles, -(-row_tiles // bands)


def filled(groups: Any, grid: tuple[int, ...]) -> jax.Array:
    """Each tile's group by [band, place in the band], with -1 in the places left over."""
    widths = (0, grid[0] * grid[2] - groups.size)
    return jnp.pad(groups, widths, constant_values=-1).reshape(grid[0], grid[2])
