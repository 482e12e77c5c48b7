"""Serves many requests at once, a step at a time, from one pool of pages."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from portakern._dispatch import explain
from portakern._ops import arguments as check
from portakern._ops.attention.checks import POSITION_LIMIT
from portakern.models import _prompts
from portakern.models._blocks.decoder import Decoder
from portakern.models._blocks.tokens import check_vocabulary
from portakern.models._constraints import Constraint, Grammar
from portakern.models._engine import adapters, signals
from portakern.models._engine.batch import Batch, Batcher
from portakern.models._engine.cache import window_of
from portakern.models._engine.events import Event, RequestError, accepted, scored
from portakern.models._engine.pools import Pages, Pools, Seats, Slots, pages_for
from portakern.models._engine.programs import MOST_STEPS, Results
from portakern.models._engine.request import Request
from portakern.models._engine.runner import Runner
from portakern.models._engine.sampler import Sampled
from portakern.models._engine.sampling_params import SamplingParams
from portakern.models._engine.scheduler import Part, Scheduler
from portakern.models._generation_config import read_generation, sampling_defaults
from portakern.models._state import KeyValues, Latent, Recurrent, states_in


class Engine:
    """Generates for many requests at once. They join and leave between steps.

    A request's tokens depend only on its prompt, settings and key. One thread at a time may call
    an engine. Ctrl-C waits for a call's end, so the engine can go on afterwards.

    Args:
      model: a decoder from `load`. The engine keeps its present weights, until `set_weights`.
      cache_tokens: how many tokens the KV cache holds, for all the requests together.
      cache_format: None keeps the cache in the model's dtype. "int8" and "fp8" take 8 bits.
      max_requests: how many requests run at once. The others wait.
      step_tokens: the most that a step reads. A longer prompt is read in chunks.
      speculation: how many draft tokens to take from where the latest ones occurred before in the
        request. A step checks them, so they change only the speed.
      generation_config: as in `generate`, for every request.
      batch_invariant: False lets rounding follow the batch, which is faster for a few float rows.
    """

    _spare_slots = 8  # recurrent states that are kept for prefixes, beyond the running requests'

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
        batch_invariant: bool = True,
    ) -> None:
        _prompts.check_decoder(model)
        sizes = {"cache_tokens": cache_tokens, "max_requests": max_requests}
        for name, size in (sizes | {"step_tokens": step_tokens}).items():
            _prompts.check_count(name, size, least=1)
        _prompts.check_count("speculation", speculation, least=0)
        if cache_tokens > POSITION_LIMIT:
            raise ValueError(f"cache_tokens must be below 2**30, got {cache_tokens}.")
        if cache_format not in (None, "int8", "fp8"):
            raise ValueError(f"cache_format must be None, 'int8' or 'fp8'; got {cache_format!r}.")
        processors, self._penalty = read_generation(model, generation_config)
        self._config, self._cache_tokens = model._config, int(cache_tokens)
        max_requests = min(max_requests, step_tokens, pages_for(cache_tokens))
        self._step_sizes = self._sizes(int(step_tokens), max_requests)
        self._pools = self._pools_for(model, max_requests, step_tokens, speculation)
        self._scheduler = Scheduler(self._pools, self._step_sizes, max_requests, speculation)
        is_invariant = check.as_flag("batch_invariant", batch_invariant)
        self._runner = Runner(model, self._pools, cache_format, is_invariant)
        self._model = self._runner.model
        self._batcher = Batcher(
            self._pools,
            self._step_sizes,
            max_requests + speculation,
            pages_for(min(self._longest_request(max_requests), self._config.context_length)),
            self._config.vocabulary_size,
            processors,
            self._runner.home,
        )
        self._ids, self._requests = itertools.count(), dict[int, Request]()
        self._adapters: dict[str, int] = {}
        self._plan: tuple[list[Part], Batch] | None = None  # kept if its program raises
        self._events: list[Event] = []
        self._errors: list[RequestError] = []

    def _sizes(self, step_tokens: int, max_requests: int) -> list[int]:
        """There is a program for each."""
        return [*(s for s in (1, *(4 << i for i in range(20))) if s < step_tokens), step_tokens]

    def _longest_request(self, max_requests: int) -> int:
        return self._cache_tokens

    def _pools_for(
        self, model: Decoder, requests: int, step_tokens: int, speculation: int
    ) -> Pools:
        states = [x for block in model.layers for x in states_in(jax.tree.structure(block))]
        total, pages = pages_for(self._cache_tokens), {}
        for window in sorted(
            {window_of(x) for x in states if isinstance(x, KeyValues | Latent)} or {0}
        ):
            # A window starts and ends inside a page, and a step's tokens come on top of it.
            each = pages_for(window + max(speculation, MOST_STEPS)) + 2
            most = requests * each + pages_for(step_tokens) if window else total
            pages[window] = Pages(min(total, most), window or None)
        is_recurrent = any(isinstance(state, Recurrent) for state in states)
        return Pools(
            pages, Slots(requests + self._spare_slots) if is_recurrent else None, Seats(requests)
        )

    @property
    def busy(self) -> bool:
        """Whether `step` has more to give."""
        return bool(self._requests or self._events or self._errors)

    @property
    def free_tokens(self) -> int:
        """The part of the cache that no request holds. It may still contain prefixes."""
        shares = (pages.available * 2**30 // pages.size for pages in self._pools.pages.values())
        return self._cache_tokens * min(shares) >> 30

    @property
    def sampling_defaults(self) -> dict[str, float]:
        """The checkpoint's `temperature`, and any `top_k`, `top_p` and `min_p`, for `add`."""
        return sampling_defaults(self._model)

    def precompile(self) -> None:
        """Compiles every program now, but a speech model's encoder. Add any adapters first."""
        for size, adapter in itertools.product(self._step_sizes, {-1, len(self._adapters) - 1}):
            with signals.held():
                results = self._runner.run(
                    self._batcher.batch([], 1, size), is_adapted=adapter >= 0
                )
            list(self._runner.score(np.asarray(results.hidden), [0], adapter))

    def _explained(self) -> Iterable[Any]:
        """What `pk.explain` says of the smallest step."""
        runner = self._runner
        return explain(
            runner.programs.whole, runner.weights, runner.stores, self._batcher.batch([]), {}
        )

    def add_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Reads a LoRA adapter of PEFT's, from a folder or a hub name, for requests to name."""
        if not isinstance(name, str) or name in self._adapters:
            raise ValueError(f"name must be a string that no adapter has yet, got {name!r}.")
        factors = adapters.joined(self._runner.adapters, len(self._adapters), source, self._model)
        with signals.held():
            self._runner.adapters = jax.device_put(factors, self._runner.home)
            self._adapters[name] = len(self._adapters)

    def set_weights(self, model: Decoder) -> None:
        """Takes the weights of a model that is otherwise the same, and compiles nothing.

        Cached prefixes are dropped. Open requests go on, and their tokens are read again.
        """
        _prompts.check_decoder(model)
        with signals.held():
            self._runner.replace_weights(model)
            self._model, self._plan = self._runner.model, None
            self._scheduler.restart()

    def add(
        self,
        tokens: Any,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        key: Any = None,
        stop_tokens: Iterable[int] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        top_log_probabilities: int = 0,
        prompt_log_probabilities: bool = False,
        constraint: Constraint | None = None,
        adapter: str | None = None,
        features: Any = None,
    ) -> int:
        """Queues one prompt and returns its id.

        Args:
          tokens: one row of integers.
          max_new_tokens: None runs to the end of the context or the cache.
          temperature: as in `generate`.
          top_k: likewise.
          top_p: likewise.
          min_p: likewise.
          repetition_penalty: likewise.
          key: likewise.
          stop_tokens: likewise.
          presence_penalty: is taken from the logit of each token that the answer already has.
          frequency_penalty: likewise, once for each time that it came.
          logit_bias: numbers to add to some tokens' logits. -inf bans a token.
          top_log_probabilities: how many of the likeliest tokens each event gives, up to 20.
          prompt_log_probabilities: whether the first event scores the prompt's tokens too.
          constraint: a `Grammar`, or a `Constraint` of your own that no other request has.
          adapter: a name that was given to `add_adapter`.
          features: for a speech model, floats [frames, mels].

        Raises:
          ValueError: for a bad argument, or a request that the context or the cache could never
            hold. The engine is then as it was.
        """
        config = self._config
        prompt = _prompts.integers("tokens", tokens)
        if prompt.ndim != 1 or not prompt.size:
            raise ValueError(f"tokens must be one row of at least one token; got {prompt.shape}.")
        check_vocabulary(prompt, config)
        if max_new_tokens is None:
            max_new_tokens = max(min(config.context_length, self._cache_tokens) - len(prompt), 1)
        _prompts.check_count("max_new_tokens", max_new_tokens, least=1)
        _prompts.check_fit(len(prompt), max_new_tokens, config.context_length)
        _prompts.check_fit(len(prompt), max_new_tokens, self._cache_tokens, "the engine's cache")
        penalty = self._penalty if repetition_penalty is None else repetition_penalty
        sampling = SamplingParams.checked(temperature, top_k, top_p, min_p, penalty, key).adjusted(
            presence_penalty,
            frequency_penalty,
            logit_bias,
            top_log_probabilities,
            config.vocabulary_size,
        )
        if adapter is not None and adapter not in list(self._adapters):
            raise ValueError(
                f"adapter must be None or one of {list(self._adapters)}; got {adapter!r}."
            )
        features = self._model._checked_features(features)
        request = Request(
            next(self._ids),
            prompt.tolist(),
            int(max_new_tokens),
            sampling,
            frozenset(_prompts.stop_tokens(stop_tokens, config).tolist()),
            config.vocabulary_size,
            config.recomputed_past,
            self._own(constraint),
            -1 if adapter is None else self._adapters[adapter],
            None if features is None else np.array(features, np.float32),
            [] if check.as_flag("prompt_log_probabilities", prompt_log_probabilities) else None,
        )
        with signals.held():
            self._requests[request.id] = request
            self._scheduler.waiting.append(request)
        return request.id

    def _own(self, constraint: Constraint | None) -> Constraint | None:
        if constraint is None:
            return None
        if isinstance(constraint, Grammar):
            return constraint._forked()
        if not isinstance(constraint, Constraint):
            raise ValueError(
                "constraint must be a pk.models.Grammar, or have the methods allowed, advance and "
                f"is_complete; got {type(constraint).__name__}."
            )
        if any(request.constraint is constraint for request in self._requests.values()):
            raise ValueError("constraint already follows another request. Make one for each.")
        return constraint

    def cancel(self, request: int) -> bool:
        """Ends a request, with no further event. It returns False if that had already ended."""
        if not check.is_integer(request):
            raise ValueError(f"request must be an id that add returned, got {request!r}.")
        with signals.held():
            self._events = [event for event in self._events if event.request != request]
            self._errors = [error for error in self._errors if error.request != request]
            return self._remove(int(request))

    def _remove(self, request: int) -> bool:
        if (found := self._requests.pop(request, None)) is not None:
            self._scheduler.remove(found)
        return found is not None

    def step(self, steps: int = 1) -> list[Event]:
        """Runs the model once. A request that is still waiting or being read gives no event.

        Args:
          steps: while all the requests are decoding, the most steps to make in one call of the
            device, up to 32. That changes only the speed.

        Raises:
          RequestError: if a request's logits hold NaN or infinity, no token is allowed, or its
            constraint raises. The next step gives the others' events.
        """
        _prompts.check_count("steps", steps, least=1)
        if self._requests and not (self._events or self._errors):
            with signals.held():
                self._advance(min(steps, self._runner.most_steps))
        if self._errors and not any(e.request == self._errors[0].request for e in self._events):
            raise self._errors.pop(0)
        events, self._events = self._events, []
        return events

    def _advance(self, steps: int) -> None:
        if self._plan is None:
            parts = self._scheduler.plan()
            steps = self._scheduler.prolong(parts, steps) if parts and steps > 1 else 1
            self._plan = parts, self._batcher.batch(parts, steps)
        (parts, batch), seats = self._plan, self._pools.seats
        for request in (part.request for part in parts):
            if request.features is not None and request in seats.places.keys() - seats.filled:
                self._runner.encode(request.features, seats.places[request], request.adapter)
                seats.filled.add(request)
        results = self._runner.run(batch, is_adapted=any(p.request.adapter >= 0 for p in parts))
        self._plan = None
        self._take(parts, results)

    def _take(self, parts: list[Part], results: Results) -> None:
        steps = int(results.steps)
        columns = [np.asarray(each)[:steps] for each in results.sampled]
        first_token = first_row = 0
        for part in parts:
            request, rows = part.request, slice(first_row, first_row := first_row + part.samples)
            tokens = slice(first_token, first_token := first_token + len(part.tokens))
            if request.id not in self._requests:
                continue
            own = (column[:, rows].reshape(-1, *column.shape[2:]) for column in columns)
            try:
                if request.prompt_scores is not None and not request.new_tokens:
                    self._score(part, np.asarray(results.hidden)[tokens])
                count = len(self._events)
                for event in accepted(
                    part, map(Sampled._make, zip(*own, strict=True)), self._model
                ):
                    self._events.append(event)
            except RequestError as error:
                self._errors.append(error)
                self._remove(request.id)
                continue
            count = len(self._events) - count
            self._scheduler.advance(request, part.start + len(part.tokens) - part.samples + count)
            if count and self._events[-1].finished:
                self._remove(request.id)

    def _score(self, part: Part, hidden: np.ndarray) -> None:
        request, known = part.request, part.request.first_to_read
        tokens = request.tokens[known + 1 : part.start + len(part.tokens) + 1]
        assert request.prompt_scores is not None
        for found in self._runner.score(hidden[known - part.start :], tokens, request.adapter):
            request.prompt_scores.append(scored(request, found, self._model))
