"""Samples a token for each of many requests at once, by parameters that arrive as data."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern.models._engine.sampling_params import MOST_TOP
from portakern.models._processors import History, processed

# Shown in place of a token.
NOT_FINITE, NONE_ALLOWED = -2, -3
_FEW = 64  # With a top-k up to this, the candidates are picked out first.
_BISECTIONS = 31  # one for each bit of a positive float32


class Rows(NamedTuple):
    """Each array has a row for each token to sample. Bits are packed, one for each token."""

    numbers: Any  # those of `SamplingParams`
    keys: Any
    steps: Any  # how many tokens of the answer come before
    is_stop: Any  # bits
    seen: Any  # bits, set only under a repetition penalty
    has_offsets: Any
    offsets: Any  # [V], added to the logits: the bias, the penalties and any constraint's -inf
    history: History | None  # if the model has logits processors

    def after(self, tokens: jax.Array) -> "Rows":
        is_byte = jnp.arange(self.seen.shape[1])[None] == tokens[:, None] // 8
        seen = self.seen | jnp.where(is_byte, _bit(tokens)[:, None], jnp.uint8(0))
        history = self.history and self.history.extended(self.steps, tokens)
        return self._replace(steps=self.steps + 1, seen=seen, history=history)

    def ends(self, tokens: jax.Array) -> jax.Array:
        byte = jnp.take_along_axis(self.is_stop, tokens[:, None] // 8, 1, mode="clip")[:, 0]
        return (tokens < 0) | (byte & _bit(tokens) != 0)


def _bit(tokens: jax.Array) -> jax.Array:
    return (128 >> tokens % 8).astype(jnp.uint8)


class Sampled(NamedTuple):
    """The probabilities are the model's own. The likeliest tokens are zeros unless asked for."""

    token: Any
    log_probability: Any
    top_tokens: Any
    top_log_probabilities: Any

    @classmethod
    def zeros(cls, vocabulary: int, *shape: int) -> "Sampled":
        shapes = shape, (*shape, min(MOST_TOP, vocabulary))
        return cls(*(jnp.zeros(x, dtype) for x in shapes for dtype in (jnp.int32, jnp.float32)))


def sample(logits: jax.Array, rows: Rows, count: Any) -> Sampled:
    """For the first `count` rows. A step that no row needs is skipped."""

    def in_turn(logits: jax.Array, rows: Rows) -> Sampled:
        """So a row's sums are the same in any batch."""

        def add_row(index: Any, results: Sampled) -> Any:
            own, row = jax.tree.map(lambda x: x[index], (logits, rows._replace(offsets=None)))
            found = _sample_one(_needs(row), own, row, lambda: rows.offsets[index])
            return jax.tree.map(lambda x, new: x.at[index].set(new), results, found)

        return jax.lax.fori_loop(0, count, add_row, Sampled.zeros(logits.shape[1], len(logits)))

    def together(logits: jax.Array, rows: Rows) -> Sampled:
        needs = [each.any() for each in jax.vmap(_needs)(rows)]
        return jax.vmap(lambda x, row: _sample_one(needs, x, row, lambda: row.offsets))(
            logits, rows
        )

    return jax.lax.platform_dependent(logits, rows, cpu=in_turn, default=together)


def scores(logits: jax.Array, tokens: jax.Array) -> Sampled:
    """For given tokens."""
    return jax.vmap(functools.partial(_scored, wants_top=True))(logits.astype(jnp.float32), tokens)


def _needs(row: Rows) -> list[jax.Array]:
    temperature, top_k, top_p, _, penalty, top = row.numbers
    is_adjusted = (penalty != 1) | row.has_offsets | (row.history is not None)
    among = [(temperature > 0) & x for x in (top_k <= _FEW, top_k > _FEW)]
    return [is_adjusted, *among, top_k < jnp.inf, top_p < 1, top > 0]


def _sample_one(needs: list[jax.Array], logits: jax.Array, row: Rows, offsets: Any) -> Sampled:
    """The temperature comes before top-k, top-p and min-p, as in Transformers."""
    is_adjusted, among_few, among_all, has_top_k, has_top_p, wants_top = needs
    temperature, top_k, top_p, min_p, penalty, _ = row.numbers
    logits = logits.astype(jnp.float32)

    def adjusted() -> jax.Array:
        is_stop, seen = (jnp.unpackbits(x, count=len(logits)) != 0 for x in (row.is_stop, row.seen))
        return processed(logits, row.steps, row.history, is_stop, seen, penalty) + offsets()

    def drawn(kept: jax.Array, key: jax.Array) -> jax.Array:
        kept = (kept - kept.max()) / temperature
        kept = _where(has_top_p, top_p < 1, keep_top_p, kept, top_p)
        return jax.random.categorical(key, keep_min_p(kept, min_p)).astype(jnp.int32)

    def drawn_among_all(given: jax.Array, key: jax.Array) -> jax.Array:
        return drawn(_where(has_top_k, top_k < len(given), keep_top_k, given, top_k), key)

    def drawn_among_few(given: jax.Array, key: jax.Array) -> jax.Array:
        values, tokens = jax.lax.top_k(given, min(_FEW, len(given)))
        least = values[jnp.minimum(top_k, len(values)).astype(jnp.int32) - 1]
        return tokens[drawn(jnp.where(values >= least, values, -jnp.inf), key)]

    def chosen() -> jax.Array:
        given = jax.lax.cond(is_adjusted, adjusted, lambda: logits)
        key = jax.random.fold_in(jax.random.wrap_key_data(row.keys, impl="threefry2x32"), row.steps)
        few, many = (
            jax.lax.cond(is_needed, draw, lambda *_: jnp.int32(0), given, key)
            for is_needed, draw in ((among_few, drawn_among_few), (among_all, drawn_among_all))
        )
        token = jnp.where(temperature > 0, jnp.where(top_k <= _FEW, few, many), likeliest(given))
        return jnp.where(given.max() > -jnp.inf, token, NONE_ALLOWED)

    token = jax.lax.cond(is_adjusted | among_few | among_all, chosen, lambda: likeliest(logits))
    return _scored(logits, token, wants_top)


def _where(for_some: Any, for_this: Any, keep: Any, logits: jax.Array, limit: Any) -> jax.Array:
    return jax.lax.cond(
        for_some, lambda: jnp.where(for_this, keep(logits, limit), logits), lambda: logits
    )


def _scored(logits: jax.Array, token: jax.Array, wants_top: Any) -> Sampled:
    total, (*_, no_tokens, no_values) = jax.nn.logsumexp(logits), Sampled.zeros(len(logits))

    def top() -> tuple[jax.Array, jax.Array]:
        values, tokens = jax.lax.top_k(logits, len(no_tokens))
        return tokens, values - total

    found = jax.lax.cond(wants_top, top, lambda: (no_tokens, no_values))
    return Sampled(jnp.where(jnp.isfinite(total), token, NOT_FINITE), logits[token] - total, *found)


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
