"""Schedules groups of rows over blocks of a fixed height."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._backends.tpu.pallas.vectors import positions


class Visits(NamedTuple):
    """Each pair of a group and a block that holds some of its rows, in the order of the rows.

    Attributes:
      groups, blocks: those of each visit, padded to the most that there can be.
      edges: each group's first row, and then the end of the last.
    """

    groups: Any
    blocks: Any
    edges: Any

    def inside(self, visit: Any, shape: tuple[int, ...]) -> jax.Array:
        """In a kernel: which rows of the visit's block are in its group."""
        group, rows = self.groups[visit], positions(shape, 0, self.blocks[visit] * shape[0])
        return (self.edges[group] <= rows) & (rows < self.edges[group + 1])


def schedule(sizes: jax.Array, height: int, blocks: int, *, empty: bool) -> tuple[Visits, Any]:
    """The visits and their number. With `empty`, an empty group gets one too."""
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    first = jnp.minimum((ends - sizes) // height, blocks - 1)
    counts = jnp.where(sizes == 0, int(empty), (ends - 1) // height - first + 1)
    done = jnp.cumsum(counts, dtype=jnp.int32)
    visits = jnp.arange(blocks + len(sizes) - 1, dtype=jnp.int32)
    groups = jnp.minimum((done <= visits[:, None]).sum(1, dtype=jnp.int32), len(sizes) - 1)
    block = jnp.minimum(visits + (first + counts - done)[groups], blocks - 1)
    return Visits(groups, block, jnp.pad(ends, (1, 0))), done[-1]
