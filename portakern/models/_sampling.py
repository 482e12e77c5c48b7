"""Picks each row's next token from its logits."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops import arguments as check

# Shown in place of a token, for logits that hold NaN or infinity.
NO_TOKEN = -2
_BISECTIONS = 31  # one for each bit of a positive float32


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["temperature", "top_p", "key"],
    meta_fields=["top_k"],
)
@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: Any
    top_k: int | None
    top_p: Any
    key: Any


def checked_sampling(temperature: Any, top_k: Any, top_p: Any, key: Any) -> Sampling | None:
    """None stands for greedy."""
    temperature = check.as_number("temperature", temperature, minimum=0)
    if top_k is not None and not (check.is_integer(top_k) and top_k >= 1):
        raise ValueError(f"top_k must be a positive integer or None, got {top_k!r}.")
    if top_p is not None and check.as_number("top_p", top_p, minimum=0, strict=True) > 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p!r}.")
    if temperature == 0:
        return None
    if isinstance(key, jax.Array | np.ndarray):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if typed else (key.ndim == 1 and key.dtype == jnp.uint32):
            limits = np.finfo(np.float32)
            return Sampling(
                np.float32(np.clip(temperature, limits.tiny, 1 / limits.tiny)),
                None if top_k is None else int(top_k),
                None if top_p in (None, 1) else np.float32(top_p),
                key,
            )
    raise ValueError(
        f"Sampling at temperature {temperature:g} needs key, one random key such as "
        f"jax.random.key(0); got {key!r}."
    )


class Picker(NamedTuple):
    """Where generation stands between two steps."""

    sampling: Sampling | None
    is_stop: Any  # [vocabulary]
    step: Any
    tokens: Any  # [batch], the latest
    stopped: Any  # [batch]

    @classmethod
    def start(cls, sampling: Sampling | None, is_stop: np.ndarray, batch: int) -> "Picker":
        return cls(sampling, is_stop, np.int32(0), np.zeros(batch, np.int32), np.zeros(batch, bool))

    @jax.jit
    def advance(self, logits: jax.Array) -> tuple["Picker", jax.Array]:
        """Also gives the tokens to show, which are -1 in the rows that had stopped."""
        tokens = pick(logits, self.sampling, self.step)
        is_sound = (logits < jnp.inf).all(-1)
        stopped = self.stopped | self.is_stop[tokens] | ~is_sound
        shown = jnp.where(self.stopped, -1, jnp.where(is_sound, tokens, NO_TOKEN))
        return self._replace(step=self.step + 1, tokens=tokens, stopped=stopped), shown


def pick(logits: jax.Array, sampling: Sampling | None, step: Any) -> jax.Array:
    """Applies the temperature, then top-k, then top-p, as Transformers does."""
    if sampling is None:
        return logits.argmax(-1).astype(jnp.int32)
    logits = logits.astype(jnp.float32)
    candidates = None
    if sampling.top_k is not None and sampling.top_k < logits.shape[-1]:
        logits, candidates = jax.lax.top_k(logits, sampling.top_k)
    logits = (logits - logits.max(-1, keepdims=True)) / sampling.temperature
    if sampling.top_p is not None:
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), sampling.top_p), logits, -jnp.inf)
    chosen = jax.random.categorical(jax.random.fold_in(sampling.key, step), logits)
    if candidates is not None:
        chosen = jnp.take_along_axis(candidates, chosen[:, None], axis=-1)[:, 0]
    return chosen.astype(jnp.int32)


def _nucleus(probabilities: jax.Array, mass: Any) -> jax.Array:
    """The likeliest tokens that together hold `mass`.

    Sorting a vocabulary takes longer than a small model's step, so this finds the least kept
    probability bit by bit: positive floats are ordered as their bits are.
    """
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)
    mass = jnp.maximum(mass, probabilities.max(-1, keepdims=True))

    def refine(index: Any, least: jax.Array) -> jax.Array:
        trial = least | jnp.int32(1 << (_BISECTIONS - 1)) >> index.astype(jnp.int32)
        held = jnp.where(bits >= trial, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where(held >= mass, trial, least)

    return bits >= jax.lax.fori_loop(0, _BISECTIONS, refine, jnp.zeros_like(bits[:, :1]))
