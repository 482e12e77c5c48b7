"""One request's tokens, and how far the model has read them."""

import dataclasses
import hashlib
import sys

import numpy as np

from portakern.models._engine.picking import Rule

PAGE_SIZE = 16
_LONGEST_MATCH, _SHORTEST_MATCH = 4, 2


@dataclasses.dataclass(eq=False)
class Request:
    """`tokens` are the prompt's and then the answer's. The cache holds the first `cached`."""

    id: int
    tokens: list[int]
    max_new_tokens: int
    rule: Rule
    stop_tokens: frozenset[int]
    recomputed_past: int | None  # as in the model's settings
    cached: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._digests: list[bytes] = []
        self._is_long = self._room() < 0

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    def outgrows_its_cache(self) -> bool:
        """True once, when its length has just made all that is cached for it stale."""
        if self._is_long or self._room() >= 0:
            return False
        self._digests, self._is_long = [], True
        return True

    def _room(self) -> int:
        return (self.recomputed_past or sys.maxsize) - len(self.tokens)

    def digest(self, page: int) -> bytes:
        """Stands for all the tokens up to the end of one of its pages."""
        while (count := len(self._digests)) <= page:
            own = np.array(self.tokens[count * PAGE_SIZE : (count + 1) * PAGE_SIZE], np.int32)
            earlier = self._digests[-1] if count else bytes([self._is_long])
            self._digests.append(hashlib.sha256(earlier + own.tobytes()).digest())
        return self._digests[page]

    def guess(self, most: int) -> list[int]:
        """What followed the latest tokens when they last occurred, if they did."""
        most = min(most, self.max_new_tokens - self.new_tokens - 1)
        most = most if self._is_long else min(most, self._room())
        if most <= 0:
            return []
        tokens = np.array(self.tokens)
        ends, found = np.arange(len(tokens) - 1), None
        for back in range(min(_LONGEST_MATCH, len(tokens) - 1)):
            ends = ends[ends >= back]
            ends = ends[tokens[ends - back] == tokens[-1 - back]]
            if ends.size and back + 1 >= _SHORTEST_MATCH:
                found = ends[-1]
        # Text that has come round once may go on doing so.
        return [] if found is None else np.resize(tokens[found + 1 :], most).tolist()
