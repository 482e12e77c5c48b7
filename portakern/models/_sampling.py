"""Picks each row's next token from its logits."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops import arguments as check
from portakern.models._processors import History, processed

# Shown in place of a token, for logits that hold NaN or infinity.
NO_TOKEN = -2
_LARGEST_PENALTY = 1e20  # A penalised logit stays finite.
_BISECTIONS = 31  # one for each bit of a positive float32


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["temperature", "top_p", "key", "min_p"],
    meta_fields=["top_k"],
)
@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: Any
    top_k: int | None
    top_p: Any
    key: Any
    min_p: Any


def checked_sampling(
    temperature: Any, top_k: Any, top_p: Any, key: Any, min_p: Any = None
) -> Sampling | None:
    """None stands for greedy."""
    temperature = check.as_number("temperature", temperature, minimum=0)
    if top_k is not None and not (check.is_integer(top_k) and top_k >= 1):
        raise ValueError(f"top_k must be a positive integer or None, got {top_k!r}.")
    if top_p is not None and check.as_number("top_p", top_p, minimum=0, strict=True) > 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p!r}.")
    if min_p is not None and check.as_number("min_p", min_p, minimum=0) > 1:
        raise ValueError(f"min_p must be from 0 to 1, got {min_p!r}.")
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
                np.float32(min_p) if min_p else None,
            )
    raise ValueError(
        f"Sampling at temperature {temperature:g} needs key, one random key such as "
        f"jax.random.key(0); got {key!r}."
    )


def checked_penalty(repetition_penalty: Any, default: float = 1) -> float:
    repetition_penalty = default if repetition_penalty is None else repetition_penalty
    penalty = check.as_number("repetition_penalty", repetition_penalty, minimum=0, strict=True)
    return float(np.clip(penalty, 1 / _LARGEST_PENALTY, _LARGEST_PENALTY))


class Picker(NamedTuple):
    """Where generation stands between two steps."""

    sampling: Sampling | None
    is_stop: Any  # [vocabulary]
    step: Any
    tokens: Any  # [batch], the latest
    stopped: Any  # [batch]
    seen: Any = None  # [batch, vocabulary], under a repetition penalty
    penalty: Any = None
    history: History | None = None  # if the model has logits processors

    @classmethod
    def start(cls, sampling: Sampling | None, is_stop: np.ndarray, batch: int) -> "Picker":
        return cls(sampling, is_stop, np.int32(0), np.zeros(batch, np.int32), np.zeros(batch, bool))

    def penalising(self, penalty: float, prompts: np.ndarray, lengths: np.ndarray) -> "Picker":
        if penalty == 1:
            return self
        seen = np.zeros((len(prompts), len(self.is_stop)), bool)
        rows, places = np.nonzero(np.arange(prompts.shape[1]) < lengths[:, None])
        seen[rows, prompts[rows, places]] = True
        return self._replace(seen=seen, penalty=np.float32(penalty))

    @jax.jit
    def advance(self, logits: jax.Array) -> tuple["Picker", jax.Array]:
        """Also gives the tokens to show, which are -1 in the rows that had stopped."""
        is_sound, seen, history = (logits < jnp.inf).all(-1), self.seen, self.history
        if seen is not None or history is not None:
            each = jax.vmap(processed, (0, None, 0, 0, None))
            logits = each(logits.astype(jnp.float32), self.step, history, seen, self.penalty)
        tokens = pick(logits, self.sampling, self.step)
        if seen is not None:
            seen |= tokens[:, None] == jnp.arange(seen.shape[1])
        if history is not None:
            history = history.extended(self.step, tokens)
        stopped = self.stopped | self.is_stop[tokens] | ~is_sound
        shown = jnp.where(self.stopped, -1, jnp.where(is_sound, tokens, NO_TOKEN))
        advanced = self._replace(step=self.step + 1, tokens=tokens, stopped=stopped)
        return advanced._replace(seen=seen, history=history), shown


def pick(logits: jax.Array, sampling: Sampling | None, step: Any) -> jax.Array:
    """Applies the temperature, then top-k, top-p and min-p, as Transformers does."""
    if sampling is None:
        return likeliest(logits)
    logits = logits.astype(jnp.float32)
    candidates = None
    if sampling.top_k is not None and sampling.top_k < logits.shape[-1]:
        logits, candidates = jax.lax.top_k(logits, sampling.top_k)
    logits = (logits - logits.max(-1, keepdims=True)) / sampling.temperature
    if sampling.top_p is not None:
        logits = keep_top_p(logits, sampling.top_p)
    if sampling.min_p is not None:
        logits = keep_min_p(logits, sampling.min_p)
    chosen = jax.random.categorical(jax.random.fold_in(sampling.key, step), logits)
    if candidates is not None:
        chosen = jnp.take_along_axis(candidates, chosen[:, None], axis=-1)[:, 0]
    return chosen.astype(jnp.int32)


def likeliest(logits: jax.Array) -> jax.Array:
    """`argmax`, as two plain reductions, which XLA runs five times as fast on a CPU."""
    places = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    is_peak = logits == logits.max(-1, keepdims=True)
    return jnp.where(is_peak, places, logits.shape[-1] - 1).min(-1)


def keep_top_k(logits: jax.Array, count: Any) -> jax.Array:
    """For a count that is data. Any that tie with the last are kept too."""
    shortfall = jnp.abs(logits.max(-1, keepdims=True) - logits)
    ranks = _bits(jnp.float32(jnp.inf)) - _bits(shortfall)
    return jnp.where(_leading(ranks, 1.0, count), logits, -jnp.inf)


def keep_top_p(logits: jax.Array, mass: Any) -> jax.Array:
    probabilities = jax.nn.softmax(logits)
    mass = jnp.maximum(mass, probabilities.max(-1, keepdims=True))
    return jnp.where(_leading(_bits(probabilities), probabilities, mass), logits, -jnp.inf)


def keep_min_p(logits: jax.Array, share: Any) -> jax.Array:
    """`logits` have their largest at 0."""
    return jnp.where(logits >= jnp.log(share), logits, -jnp.inf)


def _bits(positive: jax.Array) -> jax.Array:
    """Positive floats are ordered as these are."""
    return jax.lax.bitcast_convert_type(positive, jnp.int32)


def _leading(ranks: jax.Array, weights: Any, mass: Any) -> jax.Array:
    """The tokens of the highest ranks that together weigh `mass`.

    Sorting a vocabulary takes longer than a small model's step, so this finds the least kept rank
    bit by bit.
    """

    def refine(index: Any, least: jax.Array) -> jax.Array:
        trial = least | jnp.int32(1 << (_BISECTIONS - 1)) >> index.astype(jnp.int32)
        held = jnp.where(ranks >= trial, weights, 0).sum(-1, keepdims=True)
        return jnp.where(held >= mass, trial, least)

    return ranks >= jax.lax.fori_loop(0, _BISECTIONS, refine, jnp.zeros_like(ranks[..., :1]))
