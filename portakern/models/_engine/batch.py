"""Turns the scheduler's parts into a step's arrays, whose shapes follow from its size alone."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from portakern.device._placement import zeros_on
from portakern.models._engine.cache import Layout
from portakern.models._engine.pools import NOWHERE, Pools
from portakern.models._engine.request import PAGE_SIZE
from portakern.models._engine.sampler import Rows
from portakern.models._engine.sampling_params import SamplingParams
from portakern.models._engine.scheduler import Part
from portakern.models._processors import History, Processors


class Batch(NamedTuple):
    tokens: Any
    layout: Layout
    sources: Any  # the places of the tokens whose next one is sampled
    rows: Rows
    count: Any  # of those; the rest are padding
    steps: Any  # the most to make in a row


class Batcher:
    """`width` is that of a page table."""

    def __init__(
        self,
        pools: Pools,
        sizes: Sequence[int],
        most_samples: int,
        width: int,
        vocabulary: int,
        processors: Processors | None,
        home: Sharding,
    ) -> None:
        self._pools, self._sizes, self._most_samples = pools, sizes, most_samples
        self._width, self._vocabulary, self._processors = width, vocabulary, processors
        # Most steps add nothing to the logits, and so send nothing.
        self._no_offsets = functools.cache(
            lambda n: zeros_on(home, (n, vocabulary), np.dtype("f4"))
        )
        self._home = home

    def batch(self, parts: Sequence[Part], steps: int = 1, least_size: int = 1) -> Batch:
        total = max(sum(len(part.tokens) for part in parts), least_size)
        size = next(size for size in self._sizes if size >= total)
        count, pools = min(size, self._most_samples), self._pools
        tokens, positions, sequence_lengths, seats = np.zeros((4, size), np.int32)
        sequences, adapters = np.full((2, size), NOWHERE, np.int32)
        lengths, query_lengths, sources = np.zeros((3, count), np.int32)
        tables = {key: np.full((count, self._width), NOWHERE, np.int32) for key in pools.pages}
        slots, end = np.full((count, 2), NOWHERE, np.int32), 0
        sampled: list[int] = []
        for index, (request, start, new, _, samples) in enumerate(parts):
            own = slice(end, end := end + len(new))
            tokens[own], positions[own], sequences[own] = new, range(start, start + len(new)), index
            sequence_lengths[own], adapters[own] = len(request.tokens), request.adapter
            seats[own] = pools.seats.places[request]
            lengths[index], query_lengths[index] = start + len(new), len(new)
            for key, pool in pools.pages.items():
                tables[key][index, : len(pool.tables[request])] = pool.tables[request]
            if pools.slots:
                slots[index] = pools.slots.sources[request], pools.slots.targets[request]
            sampled += range(end - samples, end)
        sources[: len(sampled)] = sampled
        by_token = positions, sequences, sequence_lengths, adapters, seats
        layout = Layout(*by_token, lengths, query_lengths, tables, slots)
        rows = self._rows(parts, count)
        return Batch(tokens, layout, sources, rows, np.int32(len(sampled)), np.int32(steps))

    def _rows(self, parts: Sequence[Part], count: int) -> Rows:
        numbers = np.tile(np.array(SamplingParams().numbers, np.float32), (count, 1))
        keys, steps = np.zeros((count, 2), np.uint32), np.zeros(count, np.int32)
        is_stop, seen = np.zeros((2, count, -(-self._vocabulary // 8)), np.uint8)
        history = None
        if self._processors:
            history = History.empty(self._processors, count, self._width * PAGE_SIZE)
        offsets = {}
        samples = ((p.request, p.drafts[:taken]) for p in parts for taken in range(p.samples))
        for row, (request, drafts) in enumerate(samples):
            numbers[row], keys[row] = request.sampling.numbers, request.sampling.key
            steps[row], is_stop[row] = request.new_tokens + len(drafts), request.stop_bits
            if request.sampling.repetition_penalty != 1:
                seen[row] = request.bits(request.tokens + drafts)
            if history:
                limits = request.prompt_length, request.max_new_tokens
                history.fill(row, request.tokens + drafts, *limits)
            if (own := request.offsets(len(drafts))) is not None:
                offsets[row] = own
        has_offsets = np.zeros(count, bool)
        has_offsets[list(offsets)] = True
        return Rows(
            numbers, keys, steps, is_stop, seen, has_offsets, self._stacked(offsets, count), history
        )

    def _stacked(self, offsets: dict[int, np.ndarray], count: int) -> jax.Array:
        if not offsets:
            return self._no_offsets(count)
        whole = np.zeros((count, self._vocabulary), np.float32)
        for row, own in offsets.items():
            whole[row] = own
        return jax.make_array_from_callback(whole.shape, self._home, whole.__getitem__)
