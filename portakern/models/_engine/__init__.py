"""Serves many requests at once, a step at a time, from one pool of pages."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from portakern._ops import arguments as check
from portakern.models import _prompts, _sampling
from portakern.models._blocks.decoder import Decoder
from portakern.models._blocks.tokens import check_vocabulary
from portakern.models._engine.packed_cache import window_of
from portakern.models._engine.picking import Rule
from portakern.models._engine.pools import Pages, Slots, pages_for
from portakern.models._engine.request import Request
from portakern.models._engine.runner import Batch, Runner
from portakern.models._engine.scheduler import Part, Scheduler
from portakern.models._generation_config import read_generation
from portakern.models._state import Recurrent

# Recurrent states that can be kept for prefixes, beyond one for each running request.
_SPARE_SLOTS = 8


class Event(NamedTuple):
    """A request's next token.

    Attributes:
      request: the id that `Engine.add` returned.
      token: the token. A stop token is given too.
      log_probability: the model's own for that token, before any penalty or temperature.
      finished: whether this is the request's last event.
      reason: why: "stop" for a stop token, or "length" for `max_new_tokens`. Otherwise None.
    """

    request: int
    token: int
    log_probability: float
    finished: bool
    reason: Literal["stop", "length"] | None


class Engine:
    """Generates for many requests at once. They join and leave between steps.

    A request's tokens depend only on its prompt, settings and key. One thread at a time may call
    an engine. It uses the weights that the model has when the engine is made.

    Args:
      model: a decoder from `load`.
      cache_tokens: how many tokens the cache holds, for all the requests together.
      cache_format: None keeps the cache in the model's dtype. "int8" and "fp8" take 8 bits.
      max_requests: how many requests run at once. The others wait.
      step_tokens: the most that a step reads. A longer prompt is read in chunks.
      speculation: how many tokens to guess ahead, from where the latest ones occurred before in
        the request. A step checks the guesses, so they change only the speed.
      generation_config: as in `generate`, for every request.
    """

    def __init__(
        self,
        model: Decoder,
        *,
        cache_tokens: int,
        cache_format: str | None = None,
        max_requests: int = 32,
        step_tokens: int = 256,
        speculation: int = 0,
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        _prompts.check_decoder(model)
        if model._config.needs_features:
            raise ValueError("The engine serves only text. Give a speech model to `generate`.")
        sizes = {"cache_tokens": cache_tokens, "max_requests": max_requests}
        for name, size in (sizes | {"step_tokens": step_tokens}).items():
            _prompts.check_count(name, size, least=1)
        _prompts.check_count("speculation", speculation, least=0)
        if cache_format not in (None, "int8", "fp8"):
            raise ValueError(f"cache_format must be None, 'int8' or 'fp8'; got {cache_format!r}.")
        processors, self._penalty = read_generation(model, generation_config)
        self._model, self._cache_tokens = model, int(cache_tokens)
        total = pages_for(cache_tokens)
        max_requests = min(max_requests, step_tokens, total)
        self._step_sizes = [s for s in (1, *(4 << i for i in range(20))) if s < step_tokens]
        self._step_sizes.append(int(step_tokens))

        states = model._states()
        windows = {window_of(state) for state in states if not isinstance(state, Recurrent)}
        self._pages = []
        for window in sorted(windows or {0}):
            # A window starts and ends inside a page, and a step's tokens come on top of it.
            most = max_requests * (pages_for(window + speculation) + 2) + pages_for(step_tokens)
            self._pages.append(Pages(min(total, most) if window else total, window or None))
        is_recurrent = any(isinstance(state, Recurrent) for state in states)
        pools = self._pages, Slots(max_requests + _SPARE_SLOTS) if is_recurrent else None
        self._scheduler = Scheduler(*pools, self._step_sizes, max_requests, speculation)
        most_picks = max_requests + speculation
        self._runner = Runner(model, *pools, cache_format, self._step_sizes, most_picks, processors)

        self._ids, self._requests = itertools.count(), dict[int, Request]()
        # How far the current step has come, so that one which is interrupted can be taken up again.
        self._plan: tuple[list[Part], Batch] | None = None
        self._picked: Any = None
        self._events: list[Event] = []

    @property
    def busy(self) -> bool:
        """Whether `step` has more events to give."""
        return bool(self._requests or self._events)

    @property
    def free_tokens(self) -> int:
        """The part of the cache that no request holds. It may still contain prefixes."""
        return self._cache_tokens * min(p.available * 2**30 // p.size for p in self._pages) >> 30

    def precompile(self) -> None:
        """Compiles every program now. Otherwise each is compiled when a step first needs it."""
        for size in self._step_sizes:
            jax.block_until_ready(self._runner.run(self._batch([], size)))

    def add(
        self,
        tokens: Any,
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        key: Any = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> int:
        """Queues one prompt, a row of tokens, and returns its id. The settings are `generate`'s.

        Raises:
          ValueError: for a bad argument, or a request that the context or the cache could never
            hold. The engine is then as it was.
        """
        config = self._model._config
        prompt = _prompts.integers("tokens", tokens)
        if prompt.ndim != 1 or not prompt.size:
            raise ValueError(f"tokens must be one row of at least one token; got {prompt.shape}.")
        check_vocabulary(prompt, config)
        _prompts.check_count("max_new_tokens", max_new_tokens, least=1)
        _prompts.check_fit(len(prompt), max_new_tokens, config.context_length)
        _prompts.check_fit(len(prompt), max_new_tokens, self._cache_tokens, "the engine's cache")
        sampling = _sampling.checked_sampling(temperature, top_k, top_p, key, min_p)
        rule = Rule.of(sampling, _sampling.checked_penalty(repetition_penalty, self._penalty))
        stops = frozenset(_prompts.stop_tokens(stop_tokens, config).tolist())
        request = Request(
            next(self._ids),
            prompt.tolist(),
            int(max_new_tokens),
            rule,
            stops,
            config.recomputed_past,
        )
        self._requests[request.id] = request
        self._scheduler.waiting.append(request)
        return request.id

    def cancel(self, request: int) -> bool:
        """Ends a request, with no further event. It returns False if that had already ended."""
        if not check.is_integer(request):
            raise ValueError(f"request must be an id that add returned, got {request!r}.")
        self._events = [event for event in self._events if event.request != request]
        if (found := self._requests.pop(int(request), None)) is not None:
            self._scheduler.remove(found)
        return found is not None

    def step(self) -> list[Event]:
        """Runs the model once. A request that is still waiting or being read gives no event.

        Raises:
          ValueError: if a request's logits hold NaN or infinity. It is cancelled, and the next step
            gives the others' events.
        """
        if self._plan is None and self._requests and not self._events:
            parts = self._scheduler.plan()
            self._plan = parts, self._batch(parts)
        if self._plan is not None:
            self._picked = self._picked or self._runner.run(self._plan[1])
            picked = zip(*(np.asarray(each).tolist() for each in self._picked), strict=True)
            parts, self._plan, self._picked = self._plan[0], None, None
            self._take(parts, picked)
        events, self._events = self._events, []
        return events

    def _batch(self, parts: list[Part], least_size: int = 1) -> Batch:
        return self._runner.batch(parts, pages_for(self._cache_tokens), least_size)

    def _take(self, parts: list[Part], picked: Iterator[tuple[int, float]]) -> None:
        failed = []
        for part in parts:
            own, request = list(itertools.islice(picked, part.picks)), part.request
            if request.id not in self._requests:
                continue
            events = list(_accepted(part, own))
            if events and events[-1].token == _sampling.NO_TOKEN:
                failed.append(request.id)
                continue
            self._events += events
            request.tokens += [event.token for event in events]
            unconfirmed = part.picks - len(events)
            self._scheduler.advance(request, part.start + len(part.tokens) - unconfirmed)
            if events and events[-1].finished:
                self._scheduler.remove(self._requests.pop(request.id))
        for each in failed:
            self.cancel(each)
        if failed:
            raise ValueError(
                f"The logits of request {', '.join(map(str, failed))} hold NaN or infinity, so it "
                f"is cancelled. {_prompts.cause_of_nan(self._model)}"
            )


def _accepted(part: Part, picked: list[tuple[int, float]]) -> Iterator[Event]:
    """Each pick after the first counts only if the guess before it was right."""
    request = part.request
    for index, (token, log_probability) in enumerate(picked):
        reason: Any = "length" if request.new_tokens + index + 1 == request.max_new_tokens else None
        reason = "stop" if token in request.stop_tokens else reason
        yield Event(request.id, token, log_probability, reason is not None, reason)
        if reason or [token] != part.guesses[index : index + 1]:
            return
