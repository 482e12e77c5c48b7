"""Continuous batching: decides which tokens each step reads.

Requests are served oldest first. When the cache is full, the youngest is preempted: it gives up its
pages and waits again. So the oldest always advances, and every request ends.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from portakern.models._engine.pools import Pages, Pools, Slots
from portakern.models._engine.request import PAGE_SIZE, Request


class Part(NamedTuple):
    """A request's share of a step: `tokens` from position `start`, which end in its `drafts`."""

    request: Request
    start: int
    tokens: list[int]
    drafts: list[int]
    samples: int  # how many of the last tokens have their next one sampled


class Scheduler:
    def __init__(
        self,
        pools: Pools,
        step_sizes: Sequence[int],
        max_requests: int,
        speculation: int,
    ) -> None:
        self.pages, self.slots = list(pools.pages.values()), pools.slots
        self._pools, self._seats = pools.growing, pools.seats
        self._step_sizes, self._max_requests = step_sizes, max_requests
        # A recurrent state cannot be wound back past a wrong draft token.
        self._speculation = 0 if self.slots else speculation
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []
        # Where a prompt's chunks must end, for its recurrent state there to be kept.
        self._breaks: dict[Request, tuple[int, ...]] = {}

    def plan(self) -> list[Part]:
        """The next step's parts, for which the pools then have room."""
        parts: list[Part] = []
        budget, spare_samples, is_full = (
            self._budget(),
            self._max_requests + self._speculation,
            False,
        )
        while len(parts) < len(self.running) or (not is_full and self._admit(parts, budget)):
            request = self.running[len(parts)]
            later = len(self.running) - len(parts) - 1  # Each of these is left one token.
            count = self._chunk(request, parts, budget - later)
            while not self._has_room(request, request.cached + count):
                self._preempt(youngest := self.running[-1])
                is_full = True
                if youngest is request:
                    return parts
            drafts: list[int] = []
            if count == request.unread and not (self.waiting or self.slots):
                spare = min(budget - later - count, spare_samples - later - 1)
                drafts = request.forced(spare) or request.draft(min(spare, self._speculation))
                if not self._has_room(request, len(request.tokens) + len(drafts)):
                    drafts = []
            tokens = request.tokens[request.cached : request.cached + count] + drafts
            for pool in self._pools:
                pool.extend(request, request.cached + len(tokens))
            samples = 1 + len(drafts) if count == request.unread else 0
            parts.append(Part(request, request.cached, tokens, drafts, samples))
            budget, spare_samples = budget - len(tokens), spare_samples - samples
        return parts

    def prolong(self, parts: list[Part], most: int) -> int:
        """How many steps in a row can do as these parts do. The pools then have room for them."""
        is_decoding = all(len(part.tokens) == part.samples == 1 for part in parts)
        has_space = self.waiting and len(self.running) < self._max_requests
        if not is_decoding or has_space or self._speculation:
            return 1
        steps = min(most, *(part.request.steps_ahead() for part in parts))
        for pages in self.pages:
            if sum(pages.lacks(p.request, p.start + steps) for p in parts) > pages.available:
                return 1
        for pages, part in itertools.product(self.pages, parts):
            pages.extend(part.request, part.start + steps)
        return steps

    def restart(self) -> None:
        """Drops all that is cached. The running requests' tokens are read again."""
        for request in self.running[::-1]:
            self._preempt(request)
        for pool in self._pools:
            pool.forget()

    def advance(self, request: Request, cached: int) -> None:
        request.cached = cached
        for pool in self._pools:
            pool.settle(request)
        if request.outgrows_its_cache():
            self._preempt(request)

    def remove(self, request: Request) -> None:
        if request in self._breaks:
            self._release(request)
        else:
            self.waiting.remove(request)

    def _budget(self) -> int:
        """A step's padding costs as much as its tokens, so a prompt may wait for the next one."""
        wanted = sum(request.unread + self._speculation for request in self.running)
        largest = self._step_sizes[-1]
        for request in itertools.islice(self.waiting, self._max_requests - len(self.running)):
            if wanted < largest:
                wanted += len(request.tokens) - self._reusable(request, self._pools)
        least = max(len(self.running), min(2 * PAGE_SIZE, largest))
        sizes = [size for size in self._step_sizes if size >= least]
        return max((size for size in sizes if 4 * wanted > 3 * size), default=sizes[0])

    def _chunk(self, request: Request, parts: list[Part], most: int) -> int:
        if self._has_its_chunk(parts):
            return 1
        ends = (end for end in self._breaks[request] if end > request.cached)
        return min(most, min(ends, default=len(request.tokens)) - request.cached)

    def _has_its_chunk(self, parts: list[Part]) -> bool:
        """Recurrent layers take one run of tokens in a step, beside any number of single ones."""
        return self.slots is not None and any(len(part.tokens) > 1 for part in parts)

    def _has_room(self, request: Request, end: int) -> bool:
        return all(pool.lacks(request, end) <= pool.available for pool in self._pools)

    def _admit(self, parts: list[Part], budget: int) -> bool:
        is_open = budget and len(self.running) < self._max_requests
        if not (self.waiting and is_open) or self._has_its_chunk(parts):
            return False
        request = self.waiting[0]
        request.cached = self._reusable(request, self._pools)
        # Other prompts are likely to branch off where this one does, or to go on from its end.
        last = (request.prompt_length - 1) // PAGE_SIZE * PAGE_SIZE
        self._breaks[request] = (self._reusable(request, self.pages), last) if self.slots else ()
        self.running.append(request)
        for pool in (*self._pools, self._seats):
            pool.admit(request)
        # A prompt that was preempted part of the way would have been read for nothing.
        first_end = request.cached + min(request.unread, budget)
        whole = (pages for pages in self.pages if pages.window is None)
        if self._has_room(request, first_end) and all(
            pages.lacks(request, len(request.tokens)) <= pages.available for pages in whole
        ):
            self.waiting.popleft()
            return True
        self._release(request)
        return False

    @staticmethod
    def _reusable(request: Request, pools: Sequence[Pages | Slots]) -> int:
        """The tokens that need no reading."""
        most = request.first_to_read // PAGE_SIZE
        return PAGE_SIZE * max(set.intersection(*(pool.resumable(request, most) for pool in pools)))

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        del self._breaks[request]
        for pool in (*self._pools, self._seats):
            pool.release(request)
