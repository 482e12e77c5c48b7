"""One request's tokens, and how far the model has read them."""

import dataclasses
import functools
import hashlib
import sys
from typing import Literal, NamedTuple

import numpy as np

from portakern.models._constraints import Constraint, Grammar
from portakern.models._engine.sampling_params import SamplingParams

PAGE_SIZE = 16
_LONGEST_MATCH, _SHORTEST_MATCH = 4, 2

Reason = Literal["stop", "length"]
Top = tuple[tuple[int, float], ...]  # the likeliest tokens, with their log probabilities


class Scored(NamedTuple):
    token: int
    log_probability: float
    top: Top


@dataclasses.dataclass(eq=False)
class Request:
    """`tokens` are the prompt's and then the answer's. The cache holds the first `cached`."""

    id: int
    tokens: list[int]
    max_new_tokens: int
    sampling: SamplingParams
    stop_tokens: frozenset[int]
    vocabulary: int
    recomputed_past: int | None  # as in the model's settings
    constraint: Constraint | None
    adapter: int  # -1 for none
    features: np.ndarray | None
    prompt_scores: list[Scored] | None  # of the tokens after the first, if they are wanted
    cached: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._digests: list[bytes] = []
        self._is_long = self._room() < 0
        self._allowed: np.ndarray | None = None
        self._forced: list[int] = []
        self._ask_constraint()

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def first_to_read(self) -> int:
        """The first token whose logits are still needed."""
        is_scoring = self.prompt_scores is not None and not self.new_tokens
        return len(self.prompt_scores or ()) if is_scoring else len(self.tokens) - 1

    def append(self, token: int) -> Reason | None:
        """Returns why the request ends with this token, if it does."""
        self.tokens.append(token)
        if token in self.stop_tokens:
            return "stop"
        if self.constraint is not None:
            self.constraint.advance(token)
            if self._ask_constraint():
                return "stop"
        return "length" if self.new_tokens == self.max_new_tokens else None

    def _ask_constraint(self) -> bool:
        """Whether it is complete, and can go no further."""
        if self.constraint is None:
            return False
        given = np.asarray(self.constraint.allowed())
        if given.dtype != bool or given.ndim != 1:
            raise ValueError(
                f"allowed() must give booleans [V], got {given.dtype}{list(given.shape)}."
            )
        self._allowed, stops = np.zeros(self.vocabulary, bool), self._stops
        self._allowed[: len(given)], self._allowed[stops] = given[: self.vocabulary], False
        goes_on, is_complete = self._allowed.any(), bool(self.constraint.is_complete())
        self._allowed[stops] = is_complete
        return is_complete and not goes_on

    @property
    def _stops(self) -> list[int]:
        return [token for token in self.stop_tokens if 0 <= token < self.vocabulary]

    @functools.cached_property
    def stop_bits(self) -> np.ndarray:
        return self.bits(self._stops)

    def bits(self, tokens: list[int]) -> np.ndarray:
        is_among = np.zeros(self.vocabulary, bool)
        is_among[tokens] = True
        return np.packbits(is_among)

    @property
    def follows_its_answer(self) -> bool:
        """Whether the host must see each token before the next is sampled."""
        penalties = self.sampling.presence_penalty, self.sampling.frequency_penalty
        return self.constraint is not None or any(penalties)

    def offsets(self, drafts: int) -> np.ndarray | None:
        """What is added to the logits after that many draft tokens."""
        sampling = self.sampling
        if not (self.follows_its_answer or sampling.logit_bias):
            return None
        offsets = np.zeros(self.vocabulary, np.float32)
        offsets[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        if self.new_tokens and (sampling.presence_penalty or sampling.frequency_penalty):
            tokens, counts = np.unique(self.tokens[self.prompt_length :], return_counts=True)
            offsets[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self._allowed is None:
            return offsets
        allowed = np.arange(self.vocabulary) == self._forced[drafts] if drafts else self._allowed
        return np.where(allowed, offsets, -np.inf)

    def steps_ahead(self) -> int:
        """How many tokens can be sampled before the host must see one."""
        if self.follows_its_answer:
            return 1
        left = self.max_new_tokens - self.new_tokens
        return left if self._is_long else min(left, self._room() + 1)

    def outgrows_its_cache(self) -> bool:
        """True once, when its length has just made all that is cached for it stale."""
        if self._is_long or self._room() >= 0:
            return False
        self._digests, self._is_long = [], True
        return True

    def _room(self) -> int:
        return (self.recomputed_past or sys.maxsize) - len(self.tokens)

    def digest(self, page: int) -> bytes:
        """Stands for all the tokens up to the end of one of its pages, and what else they saw."""
        while (count := len(self._digests)) <= page:
            own = np.array(self.tokens[count * PAGE_SIZE : (count + 1) * PAGE_SIZE], np.int32)
            if count:
                earlier = self._digests[-1]
            else:
                earlier = np.array([self._is_long, self.adapter], np.int32).tobytes()
                earlier += b"" if self.features is None else self.features.tobytes()
            self._digests.append(hashlib.sha256(earlier + own.tobytes()).digest())
        return self._digests[page]

    def forced(self, most: int) -> list[int]:
        """Draft tokens that a grammar is sure of. The step's last sample is forced too."""
        if not isinstance(self.constraint, Grammar) or self.recomputed_past:
            return []
        self._forced = self.constraint._forced()[: self.max_new_tokens - self.new_tokens]
        return self._forced[:-1][: max(most, 0)]

    def draft(self, most: int) -> list[int]:
        """What followed the latest tokens when they last occurred, if they did."""
        if (most := min(most, self.steps_ahead() - 1)) <= 0:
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
