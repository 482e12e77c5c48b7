"""The KV cache as the layers see it: many requests' tokens in one row, and their pages."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._ops.decoding.cache import rope_write
from portakern._ops.paged import PagedCache
from portakern._ops.paged.attention import paged_attention
from portakern._ops.paged.write import write_cache
from portakern.models._blocks import fused
from portakern.models._state import Encoded, KeyValues, Latent, Norms, Recurrent, Rotary, State


def window_of(state: State) -> int:
    """The key of the page table that serves it. 0 is for the layers that see every token."""
    return getattr(state, "window", None) or 0


class Layout(NamedTuple):
    """Where a step's tokens stand. A sequence with no new tokens is padding."""

    # For each token:
    positions: Any
    sequences: Any  # -1 for padding
    sequence_lengths: Any  # with the tokens that are yet to be read
    adapters: Any  # -1 for none
    seats: Any  # of the encoder's results
    # For each sequence:
    lengths: Any
    query_lengths: Any
    page_tables: dict[int, Any]
    slots: Any  # [2]: where a recurrent state is read, or -1 for zeros, and where it is written

    def following(self) -> "Layout":
        """Of the next step, where each sequence has one new token."""
        return self._replace(
            positions=self.positions + 1,
            sequence_lengths=self.sequence_lengths + 1,
            lengths=self.lengths + self.query_lengths,
            slots=self.slots[:, 1:].repeat(2, 1),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stores:
    """What the cache holds for each of a block's states, during one call of the block.

    Equal states are alike, so each call of one takes the first of their stores that is not done.
    """

    values: tuple[Any, ...]
    states: tuple[State, ...] = dataclasses.field(metadata={"static": True})
    done: frozenset[int] = dataclasses.field(default=frozenset(), metadata={"static": True})

    def next(self, state: State) -> Any:
        return self.values[self._index(state)]

    def updated(self, state: State, value: Any) -> "Stores":
        index = self._index(state)
        values = (*self.values[:index], value, *self.values[index + 1 :])
        return Stores(values, self.states, self.done | {index})

    def _index(self, state: State) -> int:
        for index, declared in enumerate(self.states):
            if index not in self.done and declared == state:
                return index
        raise ValueError(f"{state} was called more often than layers declare it as their `state`.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedCache:
    stores: Stores
    layout: Layout

    @property
    def sequence_lengths(self) -> jax.Array:
        return self.layout.sequence_lengths[None]

    def attend(
        self,
        state: KeyValues,
        query: Any,
        key: Any,
        value: Any,
        positions: Any,
        sinks: Any,
        norms: Norms,
    ) -> tuple[jax.Array, "PackedCache"]:
        pages, places = self.stores.next(state), self._places(state)
        if type(state.rotate) is Rotary and pages.format is None and fused.may_fuse(query, pages):
            options: Any = vars(state.rotate) | fused.head_norms(norms, query)
            if norms and "norm_scales" not in options:
                query, key = norms[0](query), norms[1](key)
            where = jnp.broadcast_to(positions, query.shape[:2])[0], self._rows(state, pages)
            query, *held = rope_write(
                query[0], key[0], value[0], pages.keys, pages.values, *where, **options
            )
            query, pages = query[None], PagedCache(*held)
        else:
            query, key = state.rotated(query, key, positions, norms)
            pages = write_cache(pages, key[0], value[0], *places)
        out = paged_attention(query[0], pages, *places, sinks=sinks, **state.options)
        return out[None], self._with(state, pages)

    def attend_encoded(self, state: Encoded, query: Any) -> tuple[jax.Array, "PackedCache"]:
        """A seat is one page, and each token stands at the end of a sequence of its own there."""
        pages, lengths = self.stores.next(state), (self.layout.sequences >= 0) * state.length
        out = paged_attention(query[0], pages, self.layout.seats[:, None], lengths)
        return out[None], self._with(state, pages)

    def attend_latent(self, state: Latent, query: Any, latent: Any) -> tuple[Any, "PackedCache"]:
        # The latent is stored once, as the key, beside a value of one number that is never read.
        new = latent[0], latent[0, ..., :1]
        pages = write_cache(self.stores.next(state), *new, *self._places(state))
        both = PagedCache(pages.keys, pages.keys, pages.key_scales, pages.key_scales)
        out = paged_attention(query[0], both, *self._places(state), scale=state.scale)
        return out[None], self._with(state, pages)

    def recur(
        self, state: Recurrent, advance: Callable[..., Any], inputs: Any
    ) -> tuple[Any, "PackedCache"]:
        """The single tokens go through as one batch, and then the one run of several."""
        counts, slots = self.layout.query_lengths, self.layout.slots
        starts, rows = jnp.cumsum(counts) - counts, jax.tree.leaves(inputs)[0].shape[1]

        def run(held: Any, slots: Any, starts: Any, counts: Any, length: int) -> tuple[Any, ...]:
            offsets = jnp.arange(length)
            places = jnp.where(offsets < counts[:, None], starts[:, None] + offsets, rows)
            taken = jax.tree.map(lambda x: x[0].at[places].get(mode="fill", fill_value=0), inputs)
            outputs, new = advance(tuple(_read(x, slots[:, 0]) for x in held), taken, counts)
            held = [_written(x, slots[:, 1], y, counts > 0) for x, y in zip(held, new, strict=True)]
            return outputs, tuple(held)

        def with_the_run(singles: jax.Array, run: jax.Array) -> jax.Array:
            offsets = jnp.arange(rows) - starts[long]
            is_in_run = (sequences == long) & (count > 0)
            return jnp.where(
                is_in_run.reshape(1, rows, *[1] * (run.ndim - 2)), run[:, offsets], singles
            )

        sequences, singles = self.layout.sequences, (counts == 1).astype(counts.dtype)
        outputs, held = run(self.stores.next(state), slots, starts, singles, 1)
        merged = jax.tree.map(lambda x: _read(x[:, 0], sequences)[None], outputs)
        if rows > 1:
            long = counts.argmax()[None]
            count = jnp.where(counts[long] > 1, counts[long], 0)
            outputs, held = run(held, slots[long], starts[long], count, rows)
            merged = jax.tree.map(with_the_run, merged, outputs)
        return merged, self._with(state, held)

    def _places(self, state: State) -> tuple[Any, ...]:
        layout = self.layout
        return layout.page_tables[window_of(state)], layout.lengths, layout.query_lengths

    def _rows(self, state: State, pages: PagedCache) -> jax.Array:
        """Each token's place among those of all the pages, or -1."""
        layout, (entry, place) = self.layout, jnp.divmod(self.layout.positions, pages.page_size)
        page = layout.page_tables[window_of(state)].at[layout.sequences, entry].get(mode="clip")
        return jnp.where(layout.sequences >= 0, page * pages.page_size + place, -1)

    def _with(self, state: State, held: Any) -> "PackedCache":
        return dataclasses.replace(self, stores=self.stores.updated(state, held))


def _read(held: jax.Array, slots: jax.Array) -> jax.Array:
    return held.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _written(held: jax.Array, slots: jax.Array, new: jax.Array, is_real: jax.Array) -> jax.Array:
    return held.at[jnp.where(is_real, slots, len(held))].set(new.astype(held.dtype), mode="drop")
