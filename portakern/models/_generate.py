"""Generates tokens from prompts."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops import arguments as check
from portakern.models._blocks.decoder import Decoder, check_vocabulary
from portakern.models._model import check_model
from portakern.models._sampling import NO_TOKEN, Picker, Sampling, checked_sampling
from portakern.models._session import LONGEST_BURST, Session, home_of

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
    key: Any = None,
    stop_tokens: Iterable[int] | None = None,
) -> jax.Array:
    """Continues each prompt.

    Args:
      model: from `load`.
      tokens: integers [B, T], padded on the right with anything.
      max_new_tokens: with the longest prompt, it must fit the model's context.
      prompt_lengths: integers [B], or None if no row is padded.
      temperature: 0 picks the likeliest token. Above that, tokens are sampled, which needs `key`.
      top_k: sample among only this many of the likeliest tokens.
      top_p: then, among only the likeliest that together hold this probability.
      key: a random key.
      stop_tokens: a row ends at any of these. None is the model's own, and `()` never stops early.

    Returns:
      The new tokens, int32 [B, max_new_tokens], on the model's device; -1 after a row's stop token.

    Raises:
      ValueError: if the logits hold NaN or infinity, naming any weight that does.
    """
    request = _Request.of(
        model, tokens, max_new_tokens, prompt_lengths, (temperature, top_k, top_p, key), stop_tokens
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
    key: Any = None,
    stop_tokens: Iterable[int] | None = None,
) -> Iterator[jax.Array]:
    """As `generate`, but yields each step's tokens [B], and ends when every row has stopped."""
    request = _Request.of(
        model, tokens, max_new_tokens, prompt_lengths, (temperature, top_k, top_p, key), stop_tokens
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
    is_stop: np.ndarray

    @classmethod
    def of(
        cls,
        model: Any,
        tokens: Any,
        steps: Any,
        lengths: Any,
        sampling: tuple[Any, ...],
        stops: Any,
    ) -> "_Request":
        check_model(model)
        if not isinstance(model, Decoder):
            raise ValueError(f"model must be a decoder, and {model._origin.model_type} is not one.")
        config = model._config
        if not check.is_integer(steps) or steps < 0:
            raise ValueError(f"max_new_tokens must be an integer of at least 0, got {steps!r}.")
        tokens = _integers("tokens", tokens)
        if tokens.ndim != 2 or tokens.shape[1] == 0:
            raise ValueError(
                f"tokens must be [batch, length] with at least one token a row; got {tokens.shape}."
            )
        batch, width = tokens.shape
        lengths = np.full(batch, width) if lengths is None else _integers("prompt_lengths", lengths)
        if lengths.shape != (batch,) or ((lengths < 1) | (lengths > width)).any():
            raise ValueError(
                f"prompt_lengths must be {batch} lengths from 1 to {width}; got {lengths.tolist()}."
            )
        tokens = np.where(np.arange(width) < lengths[:, None], tokens, 0)
        check_vocabulary(tokens, config)
        if (longest := int(lengths.max(initial=0))) + steps > config.context_length:
            raise ValueError(
                f"A prompt of {longest} tokens and max_new_tokens={steps} do not fit the model's "
                f"context of {config.context_length} tokens."
            )
        stops = config.stop_tokens if stops is None else stops
        stops = _integers("stop_tokens", list(stops) if isinstance(stops, Iterable) else [stops])
        return cls(
            model,
            tokens.astype(np.int32),
            lengths.astype(np.int32),
            int(steps),
            checked_sampling(*sampling),
            np.isin(np.arange(config.vocabulary_size), stops),
        )

    def run(self, burst: int) -> Iterator[np.ndarray]:
        for index, step in enumerate(self._steps(burst)):
            if (step == NO_TOKEN).any():
                raise ValueError(
                    f"The logits for new token {index} of row {np.argmax(step == NO_TOKEN)} hold "
                    f"NaN or infinity. {_cause_of_nan(self.model)}"
                )
            yield step

    def _steps(self, burst: int) -> Iterator[np.ndarray]:
        if self.steps == 0 or self.lengths.size == 0:
            return
        batch = len(self.lengths)
        session = Session(self.model, batch, int(self.lengths.max()) + self.steps)
        picker = jax.device_put(Picker.start(self.sampling, self.is_stop, batch), session.home)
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


def _cause_of_nan(model: Decoder) -> str:
    for path, leaf in jax.tree.leaves_with_path(model):
        if not jnp.isfinite(leaf).all():
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return f"So does the weight {name.removesuffix('.value')}."
    return f"The weights are finite, so a value overflowed {jnp.dtype(model.dtype).name}."


def _integers(name: str, value: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} is traced. Generation compiles itself; call it outside jax.jit.")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(
            f"{name} has rows of unequal lengths. Pad them on the right, and pass prompt_lengths."
        ) from None
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, got {check.describe(array)}.")
    return array.astype(np.int64)
