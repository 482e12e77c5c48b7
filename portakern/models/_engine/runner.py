"""The engine's arrays on the device, and the one function that advances them by a step."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from portakern._dispatch.choice import fingerprint
from portakern._dispatch.site import batch_invariant
from portakern._ops.paged import PagedCache
from portakern.device._placement import zeros_on
from portakern.models._blocks.decoder import Decoder
from portakern.models._engine import picking
from portakern.models._engine.packed_cache import Layout, PackedCache, window_of
from portakern.models._engine.pools import NOWHERE, Pages, Slots, pages_for
from portakern.models._engine.request import PAGE_SIZE
from portakern.models._engine.scheduler import Part
from portakern.models._processors import History, Processors
from portakern.models._session import home_of, mesh_axes, pinned, sharding_of
from portakern.models._state import Latent, Recurrent, State, Stores


class Batch(NamedTuple):
    """A step's inputs. Their shapes follow from the number of tokens alone."""

    tokens: Any
    positions: Any
    sequence_lengths: Any
    layout: Layout
    rows: Any  # of the tokens whose next one is picked
    picks: picking.Picks
    count: Any  # of those rows; the rest are padding


class Runner:
    def __init__(
        self,
        model: Decoder,
        pages: Sequence[Pages],
        slots: Slots | None,
        cache_format: str | None,
        step_sizes: Sequence[int],
        most_picks: int,
        processors: Processors | None,
    ) -> None:
        self._processors = processors
        self._pages, self._slots = {pool.window or 0: pool for pool in pages}, slots
        self._step_sizes, self._most_picks = step_sizes, most_picks
        self._vocabulary = model._config.vocabulary_size
        self._context_pages = pages_for(model._config.context_length)
        self._weights, structure = jax.tree.flatten(model)
        self._stores = tuple(self._empty_stores(model, cache_format))
        shardings = tuple(leaf.sharding for leaf in jax.tree.leaves(self._stores))
        fixed = structure, model._states(), home_of(model), shardings, fingerprint()
        self._program = _program(*fixed)

    def batch(self, parts: Sequence[Part], table_width: int, least_size: int = 1) -> Batch:
        total = max(sum(len(part.tokens) for part in parts), least_size)
        size = next(size for size in self._step_sizes if size >= total)
        sequences = min(size, self._most_picks)
        tokens, positions, sequence_lengths = np.zeros((3, size), np.int32)
        lengths, query_lengths, rows = np.zeros((3, sequences), np.int32)
        width = min(table_width, self._context_pages)
        tables = {key: np.full((sequences, width), NOWHERE, np.int32) for key in self._pages}
        slots = np.full((sequences, 2), NOWHERE, np.int32)
        picks = picking.Picks.empty(sequences, self._vocabulary)
        if self._processors is not None:
            sizes = sequences, width * PAGE_SIZE, self._vocabulary
            picks = picks._replace(history=History.empty(self._processors, *sizes))
        end = count = 0
        for index, (request, start, new, guesses, wanted) in enumerate(parts):
            begin, end = end, end + len(new)
            tokens[begin:end], positions[begin:end] = new, range(start, start + len(new))
            sequence_lengths[begin:end] = len(request.tokens)
            lengths[index], query_lengths[index] = start + len(new), len(new)
            for key, pool in self._pages.items():
                tables[key][index, : len(pool.tables[request])] = pool.tables[request]
            if self._slots:
                slots[index] = self._slots.sources[request], self._slots.targets[request]
            for taken in range(wanted):
                rows[count] = end - wanted + taken
                step = request.new_tokens + taken
                picks.fill(count, request.rule, step, request.tokens, guesses[:taken])
                if picks.history is not None:
                    limits = request.prompt_length, request.max_new_tokens, request.stop_tokens
                    picks.history.fill(count, request.tokens + guesses[:taken], *limits)
                count += 1
        layout = Layout(lengths, query_lengths, tables, slots)
        return Batch(tokens, positions, sequence_lengths, layout, rows, picks, np.int32(count))

    def run(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """The picked tokens and their log probabilities, which the device may still be finding."""
        with batch_invariant(True):
            picked, self._stores = self._program(self._weights, self._stores, batch)
        return picked

    def _empty_stores(self, model: Decoder, cache_format: str | None) -> Iterator[Any]:
        home, split = home_of(model), mesh_axes(model)
        for state in model._states():
            if isinstance(state, Recurrent):
                assert self._slots
                yield tuple(
                    zeros_on(
                        sharding_of(home, split.get(axis), 1),
                        (self._slots.size, *shape),
                        dtype or model.dtype,
                    )
                    for shape, dtype, axis in state.held
                )
                continue
            (heads, head_dim), _, axis = state.held[0]
            yield PagedCache.empty(
                self._pages[window_of(state)].size,
                PAGE_SIZE,
                heads,
                head_dim,
                device=sharding_of(home, split.get(axis), 2),
                dtype=model.dtype,
                value_dim=1 if isinstance(state, Latent) else None,
                format=cache_format,
            )


@functools.lru_cache(maxsize=16)
def _program(
    structure: Any, states: tuple[State, ...], home: Any, shardings: tuple[Any, ...], kernels: Any
) -> Any:
    """It holds no weights, so engines on like models share it, and it keeps no model alive."""

    def engine_step(weights: Any, stores: Any, batch: Batch) -> Any:
        model = structure.unflatten(weights)
        cache = PackedCache(Stores(stores, states), batch.layout, batch.sequence_lengths[None])
        x, cache = model._hidden(batch.tokens[None], batch.positions[None], cache)
        logits = pinned(model._logits(model.after_layers(x[0, batch.rows])), home)
        leaves, tree = jax.tree.flatten(cache.stores.values)
        in_place = jax.tree.unflatten(tree, map(pinned, leaves, shardings))
        return pinned(picking.pick(logits, batch.picks, batch.count), home), in_place

    return jax.jit(engine_step, donate_argnums=1)
