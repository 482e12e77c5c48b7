"""The logits processors: rules that change one sequence's logits before a token is picked."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_Tokens = tuple[int, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Processors:
    """In the order in which they apply. The repetition penalty follows the second."""

    sequence_bias: tuple[tuple[_Tokens, float], ...] = ()
    prompt_penalty: float = 1
    ngram_size: int = 0
    prompt_ngram_size: int = 0
    bad_words: tuple[_Tokens, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    forced_second: _Tokens = ()
    forced_last: _Tokens = ()
    remove_invalid: bool = False
    stop_decay: tuple[float, float] | None = None  # the step where it starts, and its factor
    suppressed: _Tokens = ()
    suppressed_at_first: _Tokens = ()

    def width(self, capacity: int) -> int:
        """How many of a sequence's tokens a `History` must hold."""
        sequences = *self.bad_words, *(tokens for tokens, _ in self.sequence_bias)
        has_ngrams = self.ngram_size or self.prompt_ngram_size or any(x[1:] for x in sequences)
        return capacity if has_ngrams or self.prompt_penalty != 1 else 1


class History(NamedTuple):
    """What the processors know of a sequence. For several, each array has a leading axis."""

    processors: Processors
    tokens: np.ndarray | jax.Array  # the prompt's and then the answer's, if they are read
    prompt_length: np.ndarray | jax.Array
    max_new_tokens: np.ndarray | jax.Array

    @classmethod
    def empty(cls, processors: Processors, rows: int, capacity: int) -> "History":
        tokens = np.zeros((rows, processors.width(capacity)), np.int32)
        return cls(processors, tokens, np.zeros(rows, np.int32), np.zeros(rows, np.int32))

    def fill(self, row: int, tokens: list[int], prompt_length: int, new: int) -> None:
        """On the host. `new` is the most tokens that the answer may have."""
        held, prompt_lengths, max_new_tokens = map(np.asarray, self[1:])
        held[row, : len(tokens)] = tokens[: held.shape[1]]
        prompt_lengths[row], max_new_tokens[row] = prompt_length, new

    def extended(self, step: jax.Array, latest: jax.Array) -> "History":
        """Each row with its answer's token number `step`."""
        is_place = jnp.arange(self.tokens.shape[1])[None] == (self.prompt_length + step)[:, None]
        return self._replace(tokens=jnp.where(is_place, latest[:, None], self.tokens))


def processed(
    logits: jax.Array,
    step: jax.Array,
    history: History | None,
    is_stop: jax.Array,
    seen: jax.Array,
    penalty: jax.Array,
) -> jax.Array:
    """One sequence's logits [V] after `step` new tokens, as Transformers would process them.

    `seen` marks the tokens that the repetition `penalty` applies to.
    """
    logits = logits if history is None else _before_the_penalty(logits, step, history)
    logits = _penalised(logits, seen, penalty)
    return logits if history is None else _after_the_penalty(logits, step, history, is_stop)


def _before_the_penalty(logits: jax.Array, step: jax.Array, history: History) -> jax.Array:
    rules, size = history.processors, len(logits)
    if rules.sequence_bias:
        logits += _bias(rules.sequence_bias, history, history.prompt_length + step, size)
    if rules.prompt_penalty != 1:
        is_prompt = jnp.arange(len(history.tokens)) < history.prompt_length
        logits = _penalised(logits, _marked(history.tokens, is_prompt, size), rules.prompt_penalty)
    return logits


def _after_the_penalty(
    logits: jax.Array, step: jax.Array, history: History, is_stop: jax.Array
) -> jax.Array:
    rules, size, length = history.processors, len(logits), history.prompt_length + step

    def among(tokens: Iterable[int]) -> np.ndarray:
        return np.isin(np.arange(size), list(tokens))

    def without(is_banned: jax.Array | np.ndarray) -> jax.Array:
        return jnp.where(is_banned, -jnp.inf, logits)

    for n, end in (rules.ngram_size, length), (rules.prompt_ngram_size, history.prompt_length):
        if 0 < n <= len(history.tokens):
            logits = without(_repeats(history, n, length, end, size))
    if single := [tokens[0] for tokens in rules.bad_words if len(tokens) == 1]:
        logits = without(among(single) & ~is_stop)
    if longer := [(tokens, -math.inf) for tokens in rules.bad_words if len(tokens) > 1]:
        logits += _bias(longer, history, length, size)
    if rules.min_length or rules.min_new_tokens:
        logits = without(is_stop & ((length < rules.min_length) | (step < rules.min_new_tokens)))
    is_last = step == history.max_new_tokens - 1
    for tokens, is_now in (rules.forced_second, length == 1), (rules.forced_last, is_last):
        if tokens:
            logits = jnp.where(is_now, jnp.where(among(tokens), 0, -jnp.inf), logits)
    if rules.remove_invalid:
        logits = jnp.nan_to_num(logits)
    if rules.stop_decay is not None:
        start, factor = rules.stop_decay
        growth = jnp.float32(factor) ** jnp.maximum(step - start, 0).astype(jnp.float32) - 1
        raised = jnp.nan_to_num(logits + jnp.abs(logits) * growth)
        logits = jnp.where(is_stop & jnp.isfinite(logits), raised, logits)
    if rules.suppressed:
        logits = without(among(rules.suppressed))
    if rules.suppressed_at_first:
        # A forced token does not count as the first.
        first = (history.prompt_length == 1).astype(jnp.int32) if rules.forced_second else 0
        logits = without(jnp.logical_and(among(rules.suppressed_at_first), step == first))
    return logits


def _penalised(logits: jax.Array, seen: jax.Array, penalty: jax.Array | float) -> jax.Array:
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def _marked(tokens: jax.Array | np.ndarray, counts: jax.Array, size: int) -> jax.Array:
    """For each token of the vocabulary, whether it is among the `tokens` that count."""
    return jnp.zeros(size, bool).at[jnp.where(counts, tokens, size)].set(True, mode="drop")


def _latest(history: History, count: int, length: jax.Array) -> jax.Array:
    """The last `count` tokens, after -1s if there are fewer."""
    padded = jnp.pad(history.tokens, (count, 0), constant_values=-1)
    return jax.lax.dynamic_slice_in_dim(padded, length, count)


def _repeats(
    history: History, n: int, length: jax.Array, end: jax.Array | np.ndarray, size: int
) -> jax.Array:
    """The tokens that would repeat an n-gram of the first `end` tokens."""
    starts = np.arange(len(history.tokens) - n + 1, dtype=np.int32)
    ngrams = jnp.asarray(history.tokens)[starts[:, None] + jnp.arange(n)[None]]
    matches = (ngrams[:, :-1] == _latest(history, n - 1, length)[None]).all(1)
    return _marked(ngrams[:, -1], matches & (end >= starts + n), size)


def _bias(
    biases: Iterable[tuple[_Tokens, float]], history: History, length: jax.Array, size: int
) -> jax.Array:
    """The sum, for each token, of the biases of the sequences that it would complete."""
    by_length = collections.defaultdict(list)
    for tokens, bias in biases:
        by_length[len(tokens)].append((tokens, bias))
    total = jnp.zeros(size, jnp.float32)
    for count, group in by_length.items():
        sequences = np.array([tokens for tokens, _ in group], np.int32)
        amounts = np.array([bias for _, bias in group], np.float32)
        matches = (_latest(history, count - 1, length)[None] == sequences[:, :-1]).all(1)
        total = total.at[sequences[:, -1]].add(jnp.where(matches, amounts, 0))
    return total
