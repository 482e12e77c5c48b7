"""Generates tokens from prompts."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from portakern.models import _prompts
from portakern.models._blocks.decoder import Decoder
from portakern.models._blocks.tokens import check_vocabulary
from portakern.models._generation_config import read_generation
from portakern.models._processors import History, Processors
from portakern.models._sampling import NO_TOKEN, Picker, Sampling, checked_penalty, checked_sampling
from portakern.models._session import LONGEST_BURST, Session, capacity_for, home_of

# A stream makes as many steps at a time as read about this much, so that it still flows evenly.
_STREAMED_BYTES = 2 << 30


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
      key: a random key.
      stop_tokens: a row ends at any of these. None is the model's own, and `()` never stops early.
      features: for a speech model, floats [B, frames, mels].
      generation_config: keys that take the place of that file's, such as `{"num_beams": 1}`.

    Returns:
      The new tokens, int32 [B, max_new_tokens], on the model's device; -1 after a row's stop token.

    Raises:
      ValueError: if the logits hold NaN or infinity, naming any weight that does; or if
        generation_config.json asks for something that is not supported, such as beam search.
    """
    picking = temperature, top_k, top_p, key, min_p, repetition_penalty
    request = _Request.of(
        model,
        tokens,
        max_new_tokens,
        prompt_lengths,
        picking,
        stop_tokens,
        features,
        generation_config,
    )
    new = np.full((len(request.lengths), max_new_tokens), -1, np.int32)
    for index, step in enumerate(request.run(LONGEST_BURST)):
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
    picking = temperature, top_k, top_p, key, min_p, repetition_penalty
    request = _Request.of(
        model,
        tokens,
        max_new_tokens,
        prompt_lengths,
        picking,
        stop_tokens,
        features,
        generation_config,
    )
    step_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model)) * len(request.lengths)
    burst = int(np.clip(_STREAMED_BYTES // max(step_bytes, 1), 1, LONGEST_BURST // 4))
    home = home_of(model)
    return (jax.device_put(step, home) for step in request.run(burst))


@dataclasses.dataclass(frozen=True)
class _Request:
    model: Decoder
    tokens: np.ndarray
    lengths: np.ndarray
    steps: int
    sampling: Sampling | None
    penalty: float
    is_stop: np.ndarray
    processors: Processors | None

    @classmethod
    def of(
        cls,
        model: Any,
        tokens: Any,
        steps: Any,
        lengths: Any,
        picking: tuple[Any, ...],
        stops: Any,
        features: Any,
        generation_config: Mapping[str, Any] | None,
    ) -> "_Request":
        _prompts.check_decoder(model)
        config = model._config
        _prompts.check_count("max_new_tokens", steps, least=0)
        tokens = _prompts.integers("tokens", tokens)
        if tokens.ndim != 2 or tokens.shape[1] == 0:
            raise ValueError(
                f"tokens must be [batch, length] with at least one token a row; got {tokens.shape}."
            )
        batch, width = tokens.shape
        lengths = (
            np.full(batch, width)
            if lengths is None
            else _prompts.integers("prompt_lengths", lengths)
        )
        if lengths.shape != (batch,) or ((lengths < 1) | (lengths > width)).any():
            raise ValueError(
                f"prompt_lengths must be {batch} lengths from 1 to {width}; got {lengths.tolist()}."
            )
        tokens = np.where(np.arange(width) < lengths[:, None], tokens, 0)
        check_vocabulary(tokens, config)
        _prompts.check_fit(int(lengths.max(initial=0)), steps, config.context_length)
        processors, penalty = read_generation(model, generation_config)
        return cls(
            model._given(features, batch),
            tokens.astype(np.int32),
            lengths.astype(np.int32),
            int(steps),
            checked_sampling(*picking[:-1]),
            checked_penalty(picking[-1], penalty),
            np.isin(np.arange(config.vocabulary_size), _prompts.stop_tokens(stops, config)),
            processors,
        )

    def run(self, burst: int) -> Iterator[np.ndarray]:
        for index, step in enumerate(self._steps(burst)):
            if (step == NO_TOKEN).any():
                raise ValueError(
                    f"The logits for new token {index} of row {np.argmax(step == NO_TOKEN)} hold "
                    f"NaN or infinity. {_prompts.cause_of_nan(self.model)}"
                )
            yield step

    def _steps(self, burst: int) -> Iterator[np.ndarray]:
        if self.steps == 0 or self.lengths.size == 0:
            return
        batch, positions = len(self.lengths), int(self.lengths.max()) + self.steps
        session = Session(self.model, batch, positions)
        picker = Picker.start(self.sampling, self.is_stop, batch)
        picker = picker.penalising(self.penalty, self.tokens, self.lengths)
        picker = picker._replace(history=self._history(capacity_for(positions)))
        picker = jax.device_put(picker, session.home)
        picker, first = picker.advance(session.prefill(self.tokens, self.lengths))
        new = [np.asarray(first)]
        yield new[0]
        while (step := len(new)) < self.steps and not np.asarray(picker.stopped).all():
            if (cached := self._steps_on_the_cache(step)) == 0:
                picker, latest = picker.advance(session.prefill(*self._with(new)))
                shown = np.asarray(latest)[None]
            else:
                # The second token waits for a program to compile, so no other waits with it.
                count = 1 if step == 1 else min(burst, cached)
                picker, shown = session.decode(picker, self.lengths + (step - 1), count)
            new.extend(shown)
            yield from shown

    def _history(self, capacity: int) -> History | None:
        if self.processors is None:
            return None
        history = History.empty(self.processors, len(self.lengths), capacity, len(self.is_stop))
        stops = np.flatnonzero(self.is_stop)
        for row, length in enumerate(self.lengths):
            history.fill(row, self.tokens[row, :length].tolist(), length, self.steps, stops)
        return history

    def _steps_on_the_cache(self, step: int) -> int:
        """How many are left before a row passes the length at which its cache goes stale."""
        left, limit = self.steps - step, self.model._config.recomputed_past
        if limit is None:
            return left
        room = limit + 1 - step - self.lengths.astype(np.int64)
        return int(room.min(initial=left, where=room >= 0))

    def _with(self, new: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The prompts and their lengths, with the new tokens added."""
        tokens = np.pad(self.tokens, ((0, 0), (0, len(new))))
        places = self.lengths[:, None] + np.arange(len(new))
        np.put_along_axis(tokens, places, np.stack(new, 1).clip(min=0), 1)
        return tokens, self.lengths + len(new)
