"""Generates tokens from prompts."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from portakern.models import _prompts
from portakern.models._blocks.decoder import Decoder
from portakern.models._blocks.tokens import check_vocabulary
from portakern.models._engine import Engine
from portakern.models._engine.events import RequestError
from portakern.models._engine.placement import home_of
from portakern.models._engine.programs import MOST_STEPS
from portakern.models._engine.sampling_params import SamplingParams

# Prompts go through in chunks of these lengths, so few programs are ever compiled.
_CHUNKS = (32, 128, 512)
# A stream makes as many steps at a time as read about this much, so that it still flows evenly.
_STREAMED_BYTES = 2 << 30
_GOLDEN_RATIO = 0x9E3779B9


def generate(
    model: Decoder,
    tokens: Any,
    *,
    max_new_tokens: int,
    prompt_lengths: Any = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    key: Any = None,
    stop_tokens: Iterable[int] | None = None,
    features: Any = None,
    generation_config: Mapping[str, Any] | None = None,
) -> jax.Array:
    """Continues each prompt, under the logits processors of the model's generation_config.json.

    Args:
      model: from `load`.
      tokens: integers [B, T], padded on the right with anything.
      max_new_tokens: with the longest prompt, it must fit the model's context.
      prompt_lengths: integers [B], or None if no row is padded.
      temperature: 0 picks the likeliest token. Above that, tokens are sampled, which needs `key`.
      top_k: sample among only this many of the likeliest tokens.
      top_p: then, among only the likeliest that together hold this probability.
      min_p: then, among only those with at least this share of the likeliest one's probability.
      repetition_penalty: first divides the positive logits of the tokens in the prompt and the
        answer so far, and multiplies their negative ones. 1 changes nothing, and None is the
        model's own.
      key: a random key. The first row samples as `Engine.add` does with it.
      stop_tokens: a row ends at any of these. None is the model's own, and `()` never stops early.
      features: for a speech model, floats [B, frames, mels].
      generation_config: keys that take the place of that file's, such as `{"num_beams": 1}`.

    Returns:
      The new tokens, int32 [B, max_new_tokens], on the model's device; -1 after a row's stop token.

    Raises:
      ValueError: if the logits hold NaN or infinity, naming any weight that does; or if
        generation_config.json asks for something that is not supported, such as beam search.
    """
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling |= {"repetition_penalty": repetition_penalty, "key": key}
    given = prompt_lengths, max_new_tokens, stop_tokens, features, generation_config
    engine, rows = engine_for(model, tokens, *given, sampling)
    new = np.full((rows, max_new_tokens), -1, np.int32)
    for index, step in enumerate(in_step(engine, rows, MOST_STEPS)):
        new[:, index] = step
    return jax.device_put(new, home_of(model))


def stream(
    model: Decoder,
    tokens: Any,
    *,
    max_new_tokens: int,
    prompt_lengths: Any = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    key: Any = None,
    stop_tokens: Iterable[int] | None = None,
    features: Any = None,
    generation_config: Mapping[str, Any] | None = None,
) -> Iterator[jax.Array]:
    """As `generate`, but yields each step's tokens [B], and ends when every row has stopped."""
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling |= {"repetition_penalty": repetition_penalty, "key": key}
    given = prompt_lengths, max_new_tokens, stop_tokens, features, generation_config
    engine, rows = engine_for(model, tokens, *given, sampling)
    home = home_of(model)
    return (
        jax.device_put(step, home) for step in in_step(engine, rows, steps_at_once(model, rows))
    )


def steps_at_once(model: Decoder, rows: int) -> int:
    step_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model)) * rows
    return int(np.clip(_STREAMED_BYTES // max(step_bytes, 1), 1, MOST_STEPS // 4))


class _OneBatch(Engine):
    """An engine that has just the room, and the programs, for one batch."""

    _spare_slots = 1

    def _sizes(self, step_tokens: int, max_requests: int) -> list[int]:
        return sorted({max_requests, *(size for size in _CHUNKS if size > max_requests)})

    def _longest_request(self, max_requests: int) -> int:
        return self._cache_tokens // max_requests


def engine_for(
    model: Decoder,
    tokens: Any,
    lengths: Any,
    steps: int,
    stop_tokens: Iterable[int] | None,
    features: Any,
    generation_config: Mapping[str, Any] | None,
    sampling: Mapping[str, Any],
) -> tuple[Engine, int]:
    """An engine whose requests are the rows, and their number."""
    _prompts.check_decoder(model)
    _prompts.check_count("max_new_tokens", steps, least=0)
    prompts = _rows(tokens, lengths)
    for prompt in prompts:
        check_vocabulary(prompt, model._config)
    longest, rows = max(map(len, prompts), default=0), max(len(prompts), 1)
    _prompts.check_fit(longest, steps, model._config.context_length)
    first, second = SamplingParams.checked(**sampling).key
    features = model._checked_features(features, len(prompts))
    stops = _prompts.stop_tokens(stop_tokens, model._config)
    # A power of two, so that few capacities are ever compiled for.
    capacity = max(1 << (longest + int(steps) - 1).bit_length(), _CHUNKS[-1])
    engine = _OneBatch(
        model,
        cache_tokens=rows * capacity,
        max_requests=rows,
        step_tokens=max(rows, _CHUNKS[-1]),
        generation_config=generation_config,
        batch_invariant=False,
    )
    for row, prompt in enumerate(prompts if steps else ()):
        key = np.array([(first + row * _GOLDEN_RATIO) % 2**32, second], np.uint32)
        own = {**sampling, "key": key, "features": None if features is None else features[row]}
        engine.add(prompt, max_new_tokens=steps, stop_tokens=stops, **own)
    return engine, len(prompts)


def _rows(tokens: Any, lengths: Any) -> list[np.ndarray]:
    tokens = _prompts.integers("tokens", tokens)
    if tokens.ndim != 2 or tokens.shape[1] == 0:
        raise ValueError(
            f"tokens must be [batch, length] with at least one token a row; got {tokens.shape}."
        )
    batch, width = tokens.shape
    lengths = _prompts.integers("prompt_lengths", [width] * batch if lengths is None else lengths)
    if lengths.shape != (batch,) or ((lengths < 1) | (lengths > width)).any():
        raise ValueError(
            f"prompt_lengths must be {batch} lengths from 1 to {width}; got {lengths.tolist()}."
        )
    return [row[:length] for row, length in zip(tokens, lengths, strict=True)]


def in_step(engine: Engine, rows: int, steps: int) -> Iterator[np.ndarray]:
    """Each row's first token, then its second, and so on. A row that has stopped gives -1."""
    queues, running = [collections.deque[int]() for _ in range(rows)], set(range(rows))
    made = 0
    while engine.busy:
        try:  # The second token waits for a program to compile, so no other waits with it.
            events = engine.step(steps if made > 1 else 1)
        except RequestError as error:
            raise ValueError(str(error).replace("of request", "of row", 1)) from None
        for event in events:
            queues[event.request].append(event.token)
            if event.finished:
                running.remove(event.request)
        while any(queues) and all(queues[row] for row in running):
            made += 1
            yield np.array([queue.popleft() if queue else -1 for queue in queues], np.int32)
