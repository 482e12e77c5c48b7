"""Routes tokens to experts, for NNX and Linen alike."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.arguments import accumulator
from portakern._ops.gated_mlp import ACTIVATIONS, check_activation
from portakern._ops.ragged_dot import ragged_dot
from portakern.nnx import _arguments
from portakern.nnx._expert_shards import over_shards
from portakern.nnx._functional import Numerics, narrowed

# Without the batch axis, the experts would count towards each one's fan-in.
default_expert_init = jax.nn.initializers.lecun_normal(batch_axis=(0,))


def check_routing(num_experts: Any, top_k: Any, activation: Any) -> None:
    _arguments.check_sizes(num_experts=num_experts, top_k=top_k)
    if top_k > num_experts:
        raise ValueError(f"top_k must be at most num_experts, {num_experts}; got {top_k}.")
    check_activation(activation)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def mix(
    numerics: Numerics,
    activation: str,
    top_k: int,
    normalize: bool,
    x: Any,
    logits: jax.Array,
    experts: tuple[Any, Any, Any],
) -> jax.Array:
    """The weighted sum of each token's `top_k` experts. `experts` is gate, up and down."""
    check_routing(logits.shape[-1], top_k, activation)
    _check_experts(experts, logits.shape[-1], x.shape[-1])
    dtype = numerics.result_dtype(x, *experts)
    narrow = [narrowed(weight, dtype) for weight in experts]

    def on_shard(first: Any, x: jax.Array, logits: jax.Array, own: Any) -> jax.Array:
        tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        scores = _probabilities(logits).reshape(tokens.shape[0], logits.shape[-1])
        weights, chosen = jax.lax.top_k(scores, top_k)
        if normalize:
            weights = weights / weights.sum(-1, keepdims=True)
        # Counted from this shard's first expert, those of other shards sort last and give zeros.
        outputs = _run(tokens, (chosen - first) % logits.shape[-1], own, activation, numerics)
        return (outputs * weights[..., None]).sum(1).reshape(x.shape)

    with _arguments.precision_scope(numerics.precision):
        return over_shards(
            on_shard, [x.astype(dtype), logits], narrow, numerics.input_format
        ).astype(dtype)


def _check_experts(experts: tuple[Any, Any, Any], count: int, features: int) -> None:
    gate, up, down = (weight.shape for weight in experts)
    if not gate == up == (count, features, gate[-1]) or down != (count, gate[-1], features):
        raise ValueError(
            f"gate and up must have shape ({count}, {features}, hidden) and down ({count}, hidden, "
            f"{features}); got {gate}, {up} and {down}."
        )


def _run(
    tokens: jax.Array, chosen: jax.Array, experts: Any, activation: str, numerics: Numerics
) -> jax.Array:
    """Each chosen expert's output for its token, [tokens, top_k, features]."""
    gate, up, down = experts
    order = jnp.argsort(chosen.ravel())
    sizes = jax.nn.one_hot(chosen.ravel(), gate.shape[0], dtype=jnp.int32).sum(0, dtype=jnp.int32)

    def product(rows: jax.Array, weight: Any) -> jax.Array:
        return ragged_dot(rows, weight, sizes, input_format=numerics.input_format)

    rows, wide = tokens[order // chosen.shape[1]], accumulator(tokens)
    hidden = ACTIVATIONS[activation](product(rows, gate).astype(wide)) * product(rows, up)
    outputs = product(hidden.astype(tokens.dtype), down)
    return outputs[jnp.argsort(order)].reshape(*chosen.shape, tokens.shape[1])


@functools.partial(jax.jit, static_argnums=0, inline=True)
def balance_loss(top_k: int, logits: jax.Array, mask: Any) -> jax.Array:
    """E times the sum over experts of (share of tokens sent) x (mean probability)."""
    scores, count = _probabilities(logits), logits.shape[-1]
    if mask is not None and mask.shape != logits.shape[:-1]:
        raise ValueError(
            f"mask must have shape {logits.shape[:-1]}, one for each token; got {mask.shape}."
        )
    sent = jax.nn.one_hot(jax.lax.top_k(scores, top_k)[1], count, dtype=scores.dtype).sum(-2)
    tokens: Any = math.prod(logits.shape[:-1])
    if mask is not None:
        counted = mask.astype(bool)
        sent, scores = (jnp.where(counted[..., None], a, 0) for a in (sent, scores))
        tokens = counted.sum()
    axes, tokens = tuple(range(logits.ndim - 1)), jnp.maximum(tokens, 1)
    return count * (sent.sum(axes) / tokens * (scores.sum(axes) / tokens)).sum()


def _probabilities(logits: jax.Array) -> jax.Array:
    return jax.nn.softmax(logits.astype(accumulator(logits)))
