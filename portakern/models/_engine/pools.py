"""Which request holds which part of the cache, and what the parts that none holds still contain."""

import collections
import math
from typing import NamedTuple

from portakern.models._engine.request import PAGE_SIZE, Request

NOWHERE = -1


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


class Pool:
    """Numbered places that requests can share.

    A place that has been published can be found by its digest, even after its last user has gone,
    until it is taken for something else. The one that has been idle longest is taken first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._users: list[int] = []  # of the places that have ever been taken
        self._idle = collections.OrderedDict[int, None]()
        self._places: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._idle) + self.size - len(self._users)

    def forget(self) -> None:
        """Nothing that has been published can be found any more."""
        self._places.clear()
        self._digests.clear()

    def _take(self) -> int:
        has_blank = self._idle and next(iter(self._idle)) not in self._digests
        if not has_blank and len(self._users) < self.size:
            self._users.append(1)
            return len(self._users) - 1
        place, _ = self._idle.popitem(last=False)
        if place in self._digests:
            del self._places[self._digests.pop(place)]
        self._users[place] = 1
        return place

    def _share(self, digest: bytes) -> int:
        place = self._places[digest]
        self._idle.pop(place, None)
        self._users[place] += 1
        return place

    def _drop(self, place: int) -> None:
        if place == NOWHERE:
            return
        self._users[place] -= 1
        if not self._users[place]:
            self._idle[place] = None
            self._idle.move_to_end(place, last=place in self._digests)

    def _publish(self, place: int, digest: bytes) -> None:
        if digest not in self._places:
            self._places[digest], self._digests[place] = place, digest


class Pages(Pool):
    """The pages of all the layers that have one window. They give back what falls out of it."""

    def __init__(self, size: int, window: int | None) -> None:
        super().__init__(size)
        self.window = window
        self.tables: dict[Request, list[int]] = {}
        self._published: dict[Request, int] = {}

    def resumable(self, request: Request, most: int) -> set[int]:
        """The counts of pages, up to `most`, after which the request could start."""
        counts, first_held = {0}, 0
        for page in range(most):
            if request.digest(page) not in self._places:
                if self.window is None:
                    break
                first_held = page + 1
            if first_held <= self._first_seen((page + 1) * PAGE_SIZE):
                counts.add(page + 1)
        return counts

    def admit(self, request: Request) -> None:
        first, count = self._first_seen(request.cached), request.cached // PAGE_SIZE
        shared = [self._share(request.digest(page)) for page in range(first, count)]
        self.tables[request], self._published[request] = [NOWHERE] * first + shared, count

    def lacks(self, request: Request, end: int) -> int:
        return pages_for(end) - len(self.tables[request])

    def extend(self, request: Request, end: int) -> None:
        self.tables[request] += [self._take() for _ in range(self.lacks(request, end))]
        # Each layer writes all of a step's tokens before it attends, so a request that starts in
        # this very step can share them.
        self._publish_up_to(request, min(end, len(request.tokens)))

    def settle(self, request: Request) -> None:
        self._publish_up_to(request, request.cached)
        table, page = self.tables[request], self._first_seen(request.cached) - 1
        while page >= 0 and table[page] != NOWHERE:
            self._drop(table[page])
            table[page], page = NOWHERE, page - 1

    def release(self, request: Request) -> None:
        # The last pages are the least likely to be wanted again, so they are the first to go.
        for place in reversed(self.tables.pop(request)):
            self._drop(place)
        del self._published[request]

    def _publish_up_to(self, request: Request, end: int) -> None:
        for page in range(self._published[request], end // PAGE_SIZE):
            self._publish(self.tables[request][page], request.digest(page))
            self._published[request] = page + 1

    def _first_seen(self, position: int) -> int:
        return 0 if self.window is None else max(position - self.window + 1, 0) // PAGE_SIZE


class Slots(Pool):
    """The recurrent layers' states. A step reads a request's from one slot and writes it to one.

    They are the same slot, unless the first is published as the state at the end of a page.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.sources: dict[Request, int] = {}
        self.targets: dict[Request, int] = {}

    def resumable(self, request: Request, most: int) -> set[int]:
        return {0} | {page + 1 for page in range(most) if request.digest(page) in self._places}

    def admit(self, request: Request) -> None:
        pages = request.cached // PAGE_SIZE
        self.sources[request] = self._share(request.digest(pages - 1)) if pages else NOWHERE

    def lacks(self, request: Request, end: int) -> int:
        source = self.sources[request]
        return int(source == NOWHERE or source in self._digests)

    def extend(self, request: Request, end: int) -> None:
        self.targets[request] = self._take() if self.lacks(request, end) else self.sources[request]

    def settle(self, request: Request) -> None:
        if (target := self.targets.pop(request)) != self.sources[request]:
            self._drop(self.sources[request])
            self.sources[request] = target
        pages, rest = divmod(request.cached, PAGE_SIZE)
        if not rest and request.cached < request.prompt_length:
            self._publish(target, request.digest(pages - 1))

    def release(self, request: Request) -> None:
        for place in {self.sources.pop(request), self.targets.pop(request, NOWHERE)}:
            self._drop(place)


class Seats(Pool):
    """Where each running request's encoder results lie. `filled` have theirs already."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.places: dict[Request, int] = {}
        self.filled: set[Request] = set()

    def admit(self, request: Request) -> None:
        self.places[request] = self._take()

    def release(self, request: Request) -> None:
        self._drop(self.places.pop(request))
        self.filled.discard(request)


class Pools(NamedTuple):
    """`pages` are by their window, with 0 for the layers that see every token."""

    pages: dict[int, Pages]
    slots: Slots | None
    seats: Seats

    @property
    def growing(self) -> list[Pages | Slots]:
        return [*self.pages.values(), *filter(None, [self.slots])]
