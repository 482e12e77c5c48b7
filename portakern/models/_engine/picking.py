"""Picks tokens for many requests at once, each by a rule that arrives as data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from portakern.models import _sampling
from portakern.models._processors import History, processed


class Rule(NamedTuple):
    """A request's settings, with a number that changes nothing in place of each None."""

    temperature: float = 0
    top_k: float = np.inf
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    key: Sequence[int] = (0, 0)

    @classmethod
    def of(cls, sampling: _sampling.Sampling | None, repetition_penalty: float) -> "Rule":
        if sampling is None:
            return cls(repetition_penalty=repetition_penalty)
        key = np.asarray(jax.random.key_data(sampling.key))[-2:]
        numbers = sampling.top_k or np.inf, sampling.top_p or 1, sampling.min_p or 0
        return cls(sampling.temperature, *numbers, repetition_penalty, key.tolist())


class Picks(NamedTuple):
    """Each array has a row for each token to pick."""

    numbers: Any  # a Rule's, before its key
    keys: Any
    steps: Any  # how many tokens of the answer come before
    seen: Any  # a bit for each token of the vocabulary, set only under a repetition penalty
    history: History | None = None  # if the model has logits processors

    @classmethod
    def empty(cls, rows: int, vocabulary: int) -> "Picks":
        return cls(
            np.tile(np.array(Rule()[:-1], np.float32), (rows, 1)),
            np.zeros((rows, 2), np.uint32),
            np.zeros(rows, np.int32),
            np.zeros((rows, -(-vocabulary // 8)), np.uint8),
        )

    def fill(self, row: int, rule: Rule, step: int, *earlier: Sequence[int]) -> None:
        self.numbers[row], self.keys[row], self.steps[row] = rule[:-1], rule.key, step
        if rule.repetition_penalty != 1:
            is_seen = np.zeros(8 * self.seen.shape[1], bool)
            for tokens in earlier:
                is_seen[tokens] = True
            self.seen[row] = np.packbits(is_seen)


def pick(logits: jax.Array, picks: Picks, count: Any) -> tuple[jax.Array, jax.Array]:
    """The tokens of the first `count` rows, and the log probabilities that the model gave them."""

    def in_turn(logits: jax.Array, picks: Picks) -> tuple[jax.Array, jax.Array]:
        """So a row's sums are the same in any batch, and a greedy one skips the sampling."""

        def add_row(row: Any, results: Any) -> Any:
            picked = _pick_one(*jax.tree.map(lambda x: x[row], (logits, picks)))
            return jax.tree.map(lambda x, new: x.at[row].set(new), results, picked)

        empty = jnp.zeros(len(logits), jnp.int32), jnp.zeros(len(logits), jnp.float32)
        return jax.lax.fori_loop(0, count, add_row, empty)

    return jax.lax.platform_dependent(logits, picks, cpu=in_turn, default=jax.vmap(_pick_one))


def _pick_one(logits: jax.Array, row: Picks) -> tuple[jax.Array, jax.Array]:
    temperature, top_k, top_p, min_p, penalty = row.numbers
    logits = logits.astype(jnp.float32)

    def adjusted() -> jax.Array:
        seen = jnp.unpackbits(row.seen, count=len(logits)).astype(bool)
        return processed(logits, row.steps, row.history, seen, penalty)

    def sampled() -> jax.Array:
        kept = adjusted()
        kept = jax.lax.cond(top_k < len(logits), _sampling.keep_top_k, _as_it_is, kept, top_k)
        kept = (kept - kept.max()) / temperature
        kept = jax.lax.cond(top_p < 1, _sampling.keep_top_p, _as_it_is, kept, top_p)
        key = jax.random.fold_in(jax.random.wrap_key_data(row.keys, impl="threefry2x32"), row.steps)
        return jax.random.categorical(key, _sampling.keep_min_p(kept, min_p)).astype(jnp.int32)

    ways = lambda: _sampling.likeliest(logits), lambda: _sampling.likeliest(adjusted()), sampled
    is_adjusted = (penalty != 1) | (row.history is not None)
    token = jax.lax.switch(jnp.where(temperature > 0, 2, is_adjusted.astype(jnp.int32)), ways)
    total = jax.nn.logsumexp(logits)
    return jnp.where(jnp.isfinite(total), token, _sampling.NO_TOKEN), logits[token] - total


def _as_it_is(logits: jax.Array, _: Any) -> jax.Array:
    return logits
