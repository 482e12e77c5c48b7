"""Reduces attention's masks to a range of columns for each row, and to the blocks worth visiting.

The rows are queries and the columns keys, except in the keys' gradient, where they swap.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from portakern._backends.blockwise import block_mask, mods
from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda.mosaic import vectors
from portakern._backends.cuda.mosaic.launch import Source
from portakern._backends.cuda.mosaic.logits import Logits, Places
from portakern._backends.cuda.tiling import ROWS


class Shown(NamedTuple):
    """Whether a mask shows some of each block, and all: [B, row blocks, column blocks], or 1s."""

    some: jax.Array
    whole: jax.Array


def shown_blocks(
    options: Mapping[str, Any], shape: tuple[int, int], block: tuple[int, int]
) -> list[Shown]:
    """For `mask` and `mask_mod`, over all the heads. `shape` and `block` are queries by keys."""

    def any_in_blocks(mask: jax.Array) -> jax.Array:
        by_key = block_mask.any_in_blocks(mask.any(1), block[1])
        return block_mask.any_in_blocks(by_key.mT, block[0]).mT

    found = []
    if (mask := options["mask"]) is not None:
        found.append(Shown(any_in_blocks(mask), ~any_in_blocks(~mask)))
    if (mod := options[mods.MASK]) is not None:
        states = block_mask.states(mod, shape, block)
        found.append(Shown(states.max(1) > block_mask.HIDDEN, states.min(1) == block_mask.WHOLE))
    return found


class Rules(NamedTuple):
    """A program's operands. Each is int32.

    Attributes:
      by_row: [B, 2 or 3, rows]: the first column that each row may see, the one after the last, and
        the row's segment. As one array, they take the registers of one address.
      column_ids: [B, columns], or None without segments.
      visits: [B, row blocks, 6]: the first column block to visit and the one after the last, the
        same for a run of blocks that need no mask, and for the columns that some row may see.
      order: None, or [B, row blocks, column blocks]: the blocks to visit, as `visits` counts them.
    """

    by_row: Any
    column_ids: Any
    visits: Any
    order: Any


@dataclasses.dataclass(frozen=True)
class Band:
    """Row `i` sees column `j` if `low <= j - i <= high` and both are inside their sequences."""

    shape: tuple[int, int]
    low: jax.Array
    high: jax.Array
    lengths: tuple[jax.Array, jax.Array]
    ids: tuple[Any, Any]

    @classmethod
    def of(cls, batch: int, shape: tuple[int, int], options: Mapping[str, Any]) -> "Band":
        queries, keys = shape
        offset = jnp.broadcast_to(jnp.asarray(options["query_offset"], jnp.int32), (batch,))
        low, high = jnp.full_like(offset, -queries), jnp.full_like(offset, keys)
        if options["local_window_size"]:
            left, right = options["local_window_size"]
            low, high = offset - left, offset + right
        if options["is_causal"]:
            high = jnp.minimum(high, offset)

        def length(name: str, most: int) -> jax.Array:
            given = options.get(name)
            return jnp.full_like(offset, most) if given is None else jnp.clip(given, 0, most)

        return cls(
            (queries, keys),
            jnp.clip(low, -queries, keys),
            jnp.clip(high, -queries, keys),
            (length("query_seq_lengths", queries), length("key_value_seq_lengths", keys)),
            options.get("segment_ids") or (None, None),
        )

    def swapped(self) -> "Band":
        return Band(self.shape[::-1], -self.high, -self.low, self.lengths[::-1], self.ids[::-1])

    def rules(
        self, row_block: int, column_block: int, shown: Sequence[Shown], repeats: int = 1
    ) -> Rules:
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
        for mask in shown:
            some, whole = some & mask.some, whole & mask.whole
        order = jnp.argsort(~some, stable=True).astype(jnp.int32) if shown else None
        visits = [*_visits(some, whole, bool(shown)), least_first[..., 0], most_end[..., 0]]
        by_row = [first, end] if row_ids is None else [first, end, row_ids]
        return Rules(jnp.stack(by_row, 1), column_ids, jnp.stack(visits, -1), order)


def _extended(ids: jax.Array, size: int) -> jax.Array:
    return jnp.pad(ids, ((0, 0), (0, size - ids.shape[1])), mode="edge")


def _extremes(values: jax.Array, block: int) -> tuple[jax.Array, jax.Array]:
    blocks = values.reshape(values.shape[0], -1, block)
    return blocks.min(-1, keepdims=True), blocks.max(-1, keepdims=True)


def _visits(some: jax.Array, whole: jax.Array, is_listed: bool) -> list[jax.Array]:
    count = some.shape[-1]
    blocks = jnp.arange(count, dtype=jnp.int32)
    # Rows that see nothing still visit one block, since a pipeline must not be empty.
    end = jnp.where(some, blocks + 1, 1).max(-1)
    first = jnp.where(some, blocks, end[..., None] - 1).min(-1)
    if is_listed:
        first, end = jnp.zeros_like(first), jnp.maximum(some.sum(-1, jnp.int32), 1)
    first_whole = jnp.where(whole, blocks, count).min(-1)
    end_whole = jnp.where(~whole & (blocks > first_whole[..., None]), blocks, count).min(-1)
    return [first, end, first_whole, end_whole]


class Visits:
    """One thread block's view of the `Rules`, inside a program. It may have one of `splits` shares.

    Attributes:
      count: its steps.
      first_key, end_key: the columns that some row of its may see.
    """

    def __init__(
        self, rules: Rules, batch: Any, row_block: Any, width: int, split: Any = 0, splits: int = 1
    ) -> None:
        self._rules, self._batch, self._row_block, self._width = rules, batch, row_block, width
        self._first, end, *self._whole, self.first_key, self.end_key = (
            rules.visits[batch, row_block, i] for i in range(rules.visits.shape[2])
        )
        self.count = end - self._first
        if splits > 1:
            share = lax.div(self.count + splits - 1, splits)
            self._first += split * share
            self.count = jnp.clip(end - self._first, 0, share)

    def block(self, step: Any) -> Any:
        if (order := self._rules.order) is None:
            return self._first + step
        return order[
            self._batch, self._row_block, jnp.minimum(self._first + step, order.shape[2] - 1)
        ]

    def sources(self) -> dict[str, Source]:
        """What a pipeline whose last index is the step must fetch."""
        if (ids := self._rules.column_ids) is None:
            return {}
        return {"ids": (ids, (None, self._width), lambda *i: (self._batch, self.block(i[-1])))}

    def indices(self, first_row: Any, block: Any) -> tuple[jax.Array, jax.Array]:
        """The row and the column of each of a block's logits."""
        rows, columns = (vectors.indices((ROWS, self._width), axis) for axis in (0, 1))
        return first_row + rows, block * self._width + columns

    def masked(
        self,
        scores: jax.Array,
        first_row: Any,
        block: Any,
        fetched: Any,
        logits: Logits,
        places: Callable[[], Places],
    ) -> jax.Array:
        shape = scores.shape

        def of_rows(i: int) -> jax.Array:
            return vectors.per_row(self._rules.by_row.at[self._batch, i, pl.ds(first_row, ROWS)])

        # Few blocks need the bounds, so they are loaded each time and take no registers between.
        def masked() -> jax.Array:
            first, end = (vectors.spread(of_rows(i) - block * self._width, shape) for i in (0, 1))
            columns = vectors.indices(shape, 1)
            seen = (first <= columns) & (columns < end)
            if self._rules.column_ids is not None:
                ids = vectors.spread(vectors.per_column(fetched["ids"]), shape, 1)
                seen &= vectors.spread(of_rows(2), shape) == ids
            return jnp.where(logits.shown(seen, places()), scores, -jnp.inf)

        is_whole = (self._whole[0] <= block) & (block < self._whole[1])
        return lax.cond(is_whole, lambda: scores, masked)
