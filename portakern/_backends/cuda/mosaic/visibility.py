"""Reduces attention's masks to a range of columns for each row, and to the blocks worth visiting.

The rows are queries and the columns keys, except in the keys' gradient, where they swap.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from portakern._backends.cuda.hopper import ROWS, round_up
from portakern._backends.cuda.mosaic import launch


class Rules(NamedTuple):
    """A program's operands. Each is int32.

    Attributes:
      first, end: [B, rows]: the columns that each row may see.
      row_ids, column_ids: [B, rows] and [B, columns], or None without segments.
      visits: [B, row blocks, 4]: the first column block to visit and the one after the last, then
        the same for a run of blocks that need no mask.
    """

    first: Any
    end: Any
    row_ids: Any
    column_ids: Any
    visits: Any


@dataclasses.dataclass(frozen=True)
class Band:
    """Row `i` sees column `j` if `low <= j - i <= high` and both are inside their sequences."""

    shape: tuple[int, int]
    low: jax.Array
    high: jax.Array
    lengths: tuple[jax.Array, jax.Array]
    ids: tuple[Any, Any]

    @classmethod
    def of(cls, query: jax.Array, key: jax.Array, options: dict[str, Any]) -> "Band":
        batch, queries, keys = query.shape[0], query.shape[1], key.shape[1]
        offset = jnp.broadcast_to(jnp.asarray(options["query_offset"], jnp.int32), (batch,))
        low, high = jnp.full_like(offset, -queries), jnp.full_like(offset, keys)
        if options["local_window_size"]:
            left, right = options["local_window_size"]
            low, high = offset - left, offset + right
        if options["is_causal"]:
            high = jnp.minimum(high, offset)

        def length(name: str, most: int) -> jax.Array:
            given = options[name]
            return jnp.full_like(offset, most) if given is None else jnp.clip(given, 0, most)

        return cls(
            (queries, keys),
            jnp.clip(low, -queries, keys),
            jnp.clip(high, -queries, keys),
            (length("query_seq_lengths", queries), length("key_value_seq_lengths", keys)),
            options["segment_ids"] or (None, None),
        )

    def swapped(self) -> "Band":
        return Band(self.shape[::-1], -self.high, -self.low, self.lengths[::-1], self.ids[::-1])

    def rules(self, row_block: int, column_block: int, repeats: int = 1) -> Rules:
        """With `repeats`, that many consecutive rows stand at each position."""
        rows, columns = round_up(self.shape[0] * repeats, row_block), self.shape[1]
        positions = jnp.arange(rows, dtype=jnp.int32) // repeats
        first = jnp.maximum(positions + self.low[:, None], 0)
        end = jnp.minimum(positions + self.high[:, None] + 1, self.lengths[1][:, None])
        sees = (positions < self.lengths[0][:, None]) & (first < end)
        first, end = jnp.where(sees, first, columns), jnp.where(sees, end, 0)

        starts = jnp.arange(0, columns, column_block, dtype=jnp.int32)
        (least_first, most_first), (least_end, most_end) = (
            _extremes(bound, row_block) for bound in (first, end)
        )
        some = (least_first < starts + column_block) & (starts < most_end)
        whole = (most_first <= starts) & (starts + column_block <= least_end)
        row_ids, column_ids = self.ids
        if row_ids is not None:
            row_ids = _extended(jnp.repeat(row_ids, repeats, 1), rows)
            column_ids = _extended(column_ids, round_up(columns, column_block))
            least, most = _extremes(row_ids, row_block)
            other_least, other_most = (a.mT for a in _extremes(column_ids, column_block))
            some &= (least <= other_most) & (other_least <= most)
            whole &= (least == other_most) & (other_least == most)
        return Rules(first, end, row_ids, column_ids, _visits(some, whole))


def _extended(ids: jax.Array, size: int) -> jax.Array:
    return jnp.pad(ids, ((0, 0), (0, size - ids.shape[1])), mode="edge")


def _extremes(values: jax.Array, block: int) -> tuple[jax.Array, jax.Array]:
    blocks = values.reshape(values.shape[0], -1, block)
    return blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)


def _visits(some: jax.Array, whole: jax.Array) -> jax.Array:
    count = some.shape[-1]
    blocks = jnp.arange(count, dtype=jnp.int32)
    # Rows that see nothing still visit one block, since a pipeline must not be empty.
    end = jnp.where(some, blocks + 1, 1).max(-1)
    first = jnp.where(some, blocks, end[..., None] - 1).min(-1)
    first_whole = jnp.where(whole, blocks, count).min(-1)
    end_whole = jnp.where(~whole & (blocks > first_whole[..., None]), blocks, count).min(-1)
    return jnp.stack([first, end, first_whole, end_whole], -1)


class Mask:
    """One thread block's view of the `Rules`, inside a program."""

    def __init__(self, rules: Rules, batch: Any, row_block: Any, column_block: int) -> None:
        self._rules, self._batch, self._size = rules, batch, column_block
        self.first, self.end, *self._whole = (rules.visits[batch, row_block, i] for i in range(4))

    def sources(self, block_of: Any) -> dict[str, Any]:
        """What the pipeline must fetch. `block_of` maps its indices to a column block."""
        if (ids := self._rules.column_ids) is None:
            return {}
        return {"ids": (ids, (None, self._size), lambda *i: (self._batch, block_of(*i)))}

    def applied(self, logits: jax.Array, first_row: Any, block: Any, fetched: Any) -> jax.Array:
        shape = logits.shape

        def of_rows(ref: Any) -> jax.Array:
            return launch.per_row(ref.at[self._batch, pl.ds(first_row, ROWS)])

        # Few blocks need the bounds, so they are loaded each time and take no registers between.
        def masked() -> jax.Array:
            first, end = (
                launch.spread(of_rows(bound) - block * self._size, shape)
                for bound in (self._rules.first, self._rules.end)
            )
            columns = launch.indices(shape, 1)
            seen = (first <= columns) & (columns < end)
            if self._rules.row_ids is not None:
                ids = launch.spread(launch.per_column(fetched["ids"]), shape, 1)
                launch.release_loads()
                seen &= launch.spread(of_rows(self._rules.row_ids), shape) == ids
            return jnp.where(seen, logits, -jnp.inf)

        is_whole = (self._whole[0] <= block) & (block < self._whole[1])
        return lax.cond(is_whole, lambda: logits, masked)
