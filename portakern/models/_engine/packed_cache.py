"""The cache that the layers see in a step: many requests' tokens in one row, and their pages."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.paged import PagedCache
from portakern._ops.paged.attention import paged_attention
from portakern._ops.paged.write import write_cache
from portakern.models._state import KeyValues, Latent, Recurrent, State, Stores


def window_of(state: State) -> int:
    """The key of the page table that serves it. 0 is for the layers that see every token."""
    return getattr(state, "window", None) or 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Each array has a row for each sequence. A row with no new tokens is padding."""

    lengths: Any
    query_lengths: Any
    page_tables: dict[int, Any]
    slots: Any  # [B, 2]: where a recurrent state is read, or -1 for zeros, and where it is written


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedCache:
    stores: Stores
    layout: Layout
    sequence_lengths: Any  # [1, T]: that of each token's sequence, its unread tokens included

    def attend(
        self, state: KeyValues, query: Any, key: Any, value: Any, positions: Any, sinks: Any
    ) -> tuple[jax.Array, "PackedCache"]:
        query, key = state.rotated(query, key, positions)
        pages = write_cache(self.stores.next(state), key[0], value[0], *self._places(state))
        out = paged_attention(query[0], pages, *self._places(state), sinks=sinks, **state.options)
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
            return outputs, places, tuple(held)

        def placed(outputs: Any, into: Any, places: Any) -> Any:
            return into.at[0, places].set(outputs, mode="drop")

        singles = (counts == 1).astype(counts.dtype)
        outputs, places, held = run(self.stores.next(state), slots, starts, singles, 1)
        merged = jax.tree.map(
            lambda x: placed(x, jnp.zeros_like(x, shape=(1, rows, *x.shape[2:])), places), outputs
        )
        if rows > 1:
            long = counts.argmax()[None]
            count = jnp.where(counts[long] > 1, counts[long], 0)
            outputs, places, held = run(held, slots[long], starts[long], count, rows)
            merged = jax.tree.map(lambda x, into: placed(x, into, places), outputs, merged)
        return merged, self._with(state, held)

    def _places(self, state: State) -> tuple[Any, ...]:
        layout = self.layout
        return layout.page_tables[window_of(state)], layout.lengths, layout.query_lengths

    def _with(self, state: State, held: Any) -> "PackedCache":
        return dataclasses.replace(self, stores=self.stores.updated(state, held))


def _read(held: jax.Array, slots: jax.Array) -> jax.Array:
    return held.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _written(held: jax.Array, slots: jax.Array, new: jax.Array, is_real: jax.Array) -> jax.Array:
    return held.at[jnp.where(is_real, slots, len(held))].set(new.astype(held.dtype), mode="drop")
