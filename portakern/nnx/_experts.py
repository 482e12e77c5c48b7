"""Routes tokens to experts, for NNX and Linen alike."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.arguments import accumulator
from portakern._ops.gated_mlp import ACTIVATIONS, check_activation
from portakern._ops.ragged_dot import ragged_dot
from portakern._precompile.mixing import ROWS_APART
from portakern.nnx import _arguments
from portakern.nnx._expert_shards import Place, over_shards
from portakern.nnx._functional import Numerics, narrowed

# Without the batch axis, the experts would count towards each one's fan-in.
default_expert_init = jax.nn.initializers.lecun_normal(batch_axis=(0,))


def check_routing(num_experts: Any, top_k: Any, activation: Any) -> None:
    _arguments.check_sizes(num_experts=num_experts, top_k=top_k)
    if top_k > num_experts:
        raise ValueError(f"top_k must be at most num_experts, {num_experts}; got {top_k}.")
    check_activation(activation)


@functools.partial(
    jax.jit, static_argnums=(0, 1, 2, 3), static_argnames=("route", "gating"), inline=True
)
def mix(
    numerics: Numerics,
    activation: str,
    top_k: int,
    normalize: bool,
    x: Any,
    logits: jax.Array,
    experts: tuple[Any, Any, Any],
    *,
    biases: Any = None,
    route: Any = None,
    for_routing: tuple[jax.Array, ...] = (),
    gating: Any = None,
) -> jax.Array:
    """The weighted sum of each token's `top_k` experts. `experts` is gate, up and down.

    `biases` are theirs, [experts, outputs]. `route(logits, *for_routing)` gives each token's
    weights and experts, and `gating(gate, up)` an expert's hidden features.
    """
    check_routing(logits.shape[-1], top_k, activation)
    _check_experts(experts, logits.shape[-1], x.shape[-1])
    dtype = numerics.result_dtype(x, *experts)
    narrow = [narrowed(weight, dtype) for weight in experts]

    route = route or functools.partial(_largest, top_k, normalize)
    gating = gating or (lambda gate, up: ACTIVATIONS[activation](gate) * up)

    def on_shard(place: Place, x: jax.Array, logits: jax.Array, own: Any, whole: Any) -> jax.Array:
        (biases, for_routing), count = whole, logits.shape[-1]
        tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        logits = logits.astype(accumulator(logits)).reshape(len(tokens), count)
        weights, chosen = route(logits, *for_routing)
        inner = None
        if biases is not None:
            size = own[0].shape[-1]
            parts = (jax.lax.dynamic_slice_in_dim(b, place.hidden, size, 1) for b in biases[:2])
            inner = [part[chosen.ravel()] for part in parts]
        # Counted from this shard's first expert, those of other shards sort last and give zeros.
        outputs = _run(tokens, (chosen - place.expert) % count, own, inner, gating, numerics)
        if biases is not None:  # The shards' results are summed, so only one adds it.
            outputs += jnp.where((place.expert == 0) & (place.hidden == 0), biases[2][chosen], 0)
        return (outputs * weights[..., None]).sum(1).reshape(x.shape)

    with _arguments.precision_scope(numerics.precision):
        return over_shards(
            on_shard,
            [x.astype(dtype), logits],
            narrow,
            (biases, for_routing),
            numerics.input_format,
        ).astype(dtype)


def _largest(top_k: int, normalize: bool, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With no reduction of XLA's, whose last bit follows the number of rows."""
    largest, chosen = jax.lax.top_k(logits, top_k)
    peak = jax.lax.stop_gradient(largest[:, :1])
    weights = jnp.exp(largest - peak)
    return weights / _sum_by_halves(weights if normalize else jnp.exp(logits - peak)), chosen


def _sum_by_halves(x: jax.Array) -> jax.Array:
    while (size := x.shape[1]) > 1:
        x = jnp.add(*jnp.split(jnp.pad(x, ((0, 0), (0, size % 2))), 2, 1))
    return x


def _check_experts(experts: tuple[Any, Any, Any], count: int, features: int) -> None:
    gate, up, down = (weight.shape for weight in experts)
    if not gate == up == (count, features, gate[-1]) or down != (count, gate[-1], features):
        raise ValueError(
            f"gate and up must have shape ({count}, {features}, hidden) and down ({count}, hidden, "
            f"{features}); got {gate}, {up} and {down}."
        )


@jax.named_scope(ROWS_APART)
def _run(
    tokens: jax.Array, chosen: jax.Array, experts: Any, biases: Any, gating: Any, numerics: Numerics
) -> jax.Array:
    """Each chosen expert's output for its token, [tokens, top_k, features].

    `biases` are None, or those of gate and up for each choice.
    """
    gate, up, down = experts
    order = jnp.argsort(chosen.ravel())
    sizes = jax.nn.one_hot(chosen.ravel(), gate.shape[0], dtype=jnp.int32).sum(0, dtype=jnp.int32)

    def product(rows: jax.Array, weight: Any) -> jax.Array:
        return ragged_dot(rows, weight, sizes, **numerics.formats("ragged_dot", rows, weight))

    rows, wide = tokens[order // chosen.shape[1]], accumulator(tokens)
    inner = [product(rows, weight).astype(wide) for weight in (gate, up)]
    if biases is not None:
        inner = [y + bias[order].astype(wide) for y, bias in zip(inner, biases, strict=True)]
    outputs = product(gating(*inner).astype(tokens.dtype), down)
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
