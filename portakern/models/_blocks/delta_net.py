"""Gated DeltaNet: a short convolution and then the gated delta rule, in place of attention."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern._dispatch.sharding.shards import per_shard
from portakern._ops.arguments import accumulator
from portakern._ops.delta_rule import gated_delta_rule
from portakern._ops.depthwise_conv import depthwise_conv
from portakern._ops.gated_mlp import ACTIVATIONS
from portakern._ops.norms import rms_norm
from portakern.models._blocks.fused import branch, project
from portakern.models._blocks.settings import DecoderSettings
from portakern.models._model import Parts
from portakern.models._state import Cache, Held, Recurrent

HEADS = "linear_key_heads"  # the setting that a mesh must divide to split the layer
_UNIT_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetSettings(DecoderSettings):
    linear_key_heads: int
    linear_heads: int
    linear_key_dim: int
    linear_value_dim: int
    convolution_width: int

    @property
    def channels(self) -> tuple[int, int, int]:
        """Of the query, the key and the value."""
        keys = self.linear_key_heads * self.linear_key_dim
        return keys, keys, self.linear_heads * self.linear_value_dim


class GatedDeltaNet(nnx.Module):
    """Each projection is a layer of its own, so that a mesh can split it by heads."""

    def __init__(self, settings: DeltaNetSettings, make: Parts) -> None:
        features, heads, width = (
            settings.features,
            settings.linear_heads,
            settings.convolution_width,
        )
        key_dim, value_dim = settings.linear_key_dim, settings.linear_value_dim
        keys, _, values = settings.channels
        self.activation = settings.activation
        self.head_shapes = (*[(settings.linear_key_heads, key_dim)] * 2, (heads, value_dim))
        self.to_query, self.to_key = make.linear(features, keys), make.linear(features, keys)
        self.to_value, self.to_gate = make.linear(features, values), make.linear(features, values)
        self.to_beta, self.to_decay = make.linear(features, heads), make.linear(features, heads)
        self.convolution = make.parameter(width, 2 * keys + values)
        self.log_rate, self.decay_bias = make.parameter(heads), make.parameter(heads)
        self.norm = make.rms_norm(value_dim, settings.epsilon)
        self.to_out = make.linear(values, features)
        # The convolution's latest inputs, and then the rule's matrices.
        tails = (Held((count, width - 1, size), axis=HEADS) for count, size in self.head_shapes)
        wide = np.dtype(np.float64 if make.dtype == np.float64 else np.float32)
        self.state = Recurrent((*tails, Held((heads, key_dim, value_dim), wide, HEADS)))

    def __call__(
        self, x: jax.Array, positions: Any, cache: Cache | None = None, *, residual: Any = None
    ) -> tuple[jax.Array, Cache | None]:
        projected = project((self.to_query, self.to_key, self.to_value), x)
        pairs = zip(projected, self.head_shapes, strict=True)
        parts = [y.reshape(*x.shape[:2], *shape) for y, shape in pairs]
        rate = self.log_rate.get_value(), self.decay_bias.get_value()
        gates = _gates(self.to_decay(x), self.to_beta(x), *rate, positions)
        advance = functools.partial(_advance, self.convolution.get_value(), self.activation)
        out, cache = self.state(advance, (*parts, *gates), cache)
        return branch(
            self.to_out, _gated(self.norm(out), self.to_gate(x)), residual=residual
        ), cache


@functools.partial(jax.jit, inline=True)
def _gates(decay: Any, beta: Any, log_rate: Any, bias: Any, positions: Any) -> Any:
    """The rule's `log_decay` and `beta`, and a position for each token."""
    wide = accumulator(decay)
    steps = jax.nn.softplus(decay.astype(wide) + bias.astype(wide)[None, None])
    log_decay = -jnp.exp(log_rate.astype(wide))[None, None] * steps
    positions = jnp.broadcast_to(positions, decay.shape[:2])
    # A row may hold several documents, each of which starts at position 0.
    log_decay = jnp.where(positions[..., None] == 0, -jnp.inf, log_decay)
    return log_decay, jax.nn.sigmoid(beta.astype(wide)), positions


@functools.partial(jax.jit, inline=True)
def _gated(heads: jax.Array, gate: jax.Array) -> jax.Array:
    gated = heads.reshape(gate.shape) * jax.nn.silu(gate.astype(accumulator(gate)))
    return gated.astype(gate.dtype)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _advance(kernel: jax.Array, activation: str, held: Any, inputs: Any, lengths: Any) -> Any:
    (*tails, state), (*parts, log_decay, beta, positions) = held, inputs
    batch, tokens = positions.shape
    counts = jnp.full(batch, tokens) if lengths is None else lengths
    kernels = jnp.split(kernel, np.cumsum([x.shape[2] * x.shape[3] for x in parts[:2]]), 1)
    per_token, per_tail = ("batch", None, "heads", None), ("batch", "heads", None, None)
    axes = [per_token, per_tail, per_token[1:], per_token[:2], ("batch",)], [per_token, per_tail]
    (query, key, value), tails = zip(
        *(
            per_shard(
                functools.partial(_convolve, activation),
                [x, tail, taps.reshape(len(taps), *x.shape[2:]), positions, counts],
                lambda: axes,
            )
            for x, tail, taps in zip(parts, tails, kernels, strict=True)
        ),
        strict=True,
    )
    arrays = _unit(query), _unit(key), value, log_decay, beta
    out, state = gated_delta_rule(*arrays, state=state, lengths=lengths)
    return out, (*tails, state)


def _convolve(
    activation: str, x: Any, tail: Any, taps: Any, positions: Any, lengths: Any
) -> list[jax.Array]:
    """Each channel by its own taps, over `tail` [B, N, taps - 1, H] and then `x` [B, T, N, H]."""
    (batch, tokens, *heads), reach = x.shape, len(taps) - 1
    # How many tokens come before the first. The rest of the tail is another text's.
    earlier = jnp.maximum(positions[:, :1], 0)
    is_own = earlier >= np.arange(reach, 0, -1, dtype=np.int32)[None]
    joined = jnp.concatenate([jnp.where(is_own[..., None, None], tail.swapaxes(1, 2), 0), x], 1)
    rows = joined.reshape(batch, reach + tokens, -1).astype(accumulator(x))
    taps = taps.reshape(len(taps), -1).astype(rows.dtype)
    convolve = functools.partial(depthwise_conv, padding="VALID")
    if tokens == 1:
        total = convolve(rows, taps)
    else:
        # Where a text starts inside the row, its first windows would reach into the one before.
        index = np.arange(tokens, dtype=np.int32)[None]
        is_cut = (positions < jnp.minimum(earlier + index, reach)) & (index < lengths[:, None])
        masked = jax.checkpoint(functools.partial(_within_texts, positions))
        total = jax.lax.cond(is_cut.any(), masked, convolve, rows, taps)
    out = ACTIVATIONS[activation](total).astype(x.dtype).reshape(batch, tokens, *heads)
    latest = jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, reach))
    return [out, latest(joined, lengths).swapaxes(1, 2)]


def _within_texts(positions: jax.Array, rows: jax.Array, taps: jax.Array) -> jax.Array:
    """The convolution, less the taps that lie before position 0."""
    reach, tokens = len(taps) - 1, positions.shape[1]
    seen = (
        jnp.where(positions[..., None] >= reach - i, rows[:, i : i + tokens], 0) * tap[None, None]
        for i, tap in enumerate(taps)
    )
    return functools.reduce(jnp.add, seen)


def _unit(x: jax.Array) -> jax.Array:
    """`x / sqrt(sum(x ** 2) + epsilon)`."""
    size = x.shape[-1]
    return rms_norm(x, np.full(size, size**-0.5, accumulator(x)), epsilon=_UNIT_EPSILON / size)
