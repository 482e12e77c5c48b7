"""A Llama in plain JAX, with no portakern op. Its head is tied to its embedding."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Weights = dict[str, Any]


def weights_of(model: Any) -> Weights:
    """The arrays of a loaded model, as a plain tree."""
    layers = [
        {
            "attention_norm": block.attention_norm.scale[...],
            "mlp_norm": block.mlp_norm.scale[...],
            **{
                n: getattr(block.attention, n).kernel[...] for n in ("query", "key", "value", "out")
            },
            **{n: getattr(block.mlp, n).kernel[...] for n in ("gate", "up", "down")},
        }
        for block in model.layers
    ]
    return {"embed": model.embed.embedding[...], "layers": layers, "norm": model.norm.scale[...]}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The defaults are SmolLM2-135M's."""

    head_dim: int = 64
    rope_theta: float = 1e5
    epsilon: float = 1e-5

    def loss(self, weights: Weights, tokens: Any) -> Any:
        caches = [None] * len(weights["layers"])
        x, _ = self._features(weights, tokens, np.arange(tokens.shape[1]), caches)
        logits = x[:, :-1] @ weights["embed"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def generate(self, weights: Weights, first: Any, count: int) -> Any:
        """The `count` likeliest tokens after the one in `first` [1, 1], each in its turn."""

        def step(state: Any, position: Any) -> Any:
            x, caches = self._features(weights, state[0], position[None], state[1])
            token = (x @ weights["embed"].T).argmax(-1)
            return (token, caches), token[0, 0]

        heads = weights["layers"][0]["key"].shape[1] // self.head_dim
        empty = jnp.zeros((1, count, heads, self.head_dim))
        caches = [(empty, empty) for _ in weights["layers"]]
        return jax.lax.scan(step, (first, caches), jnp.arange(count))[1]

    def _features(self, weights: Weights, tokens: Any, positions: Any, caches: list[Any]) -> Any:
        half = self.head_dim // 2
        angles = positions[:, None, None] * self.rope_theta ** -(np.arange(half) / half)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def rope(x: Any) -> Any:
            a, b = jnp.split(x, 2, -1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

        x, written = weights["embed"][tokens], []
        for w, cache in zip(weights["layers"], caches, strict=True):
            y = self._norm(x, w["attention_norm"])
            query, key, value = (
                (y @ w[name]).reshape(*tokens.shape, -1, self.head_dim)
                for name in ("query", "key", "value")
            )
            if cache is None:
                y = jax.nn.dot_product_attention(rope(query), rope(key), value, is_causal=True)
            else:
                key, value = (
                    jax.lax.dynamic_update_slice_in_dim(old, new, positions[0], 1)
                    for old, new in zip(cache, (rope(key), value), strict=True)
                )
                seen = jnp.arange(key.shape[1]) <= positions[:, None]
                y = jax.nn.dot_product_attention(rope(query), key, value, mask=seen)
                written.append((key, value))
            x += y.reshape(x.shape) @ w["out"]
            y = self._norm(x, w["mlp_norm"])
            x += jax.nn.silu(y @ w["gate"]) * (y @ w["up"]) @ w["down"]
        return self._norm(x, weights["norm"]), written

    def _norm(self, x: Any, scale: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * scale
