"""A decoder's attention."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from portakern._ops.rope import rope
from portakern._ops.rope_scaling import Scaling
from portakern.models._blocks.settings import DecoderSettings, Layer
from portakern.models._model import Parts
from portakern.models._state import KeyValues


@dataclasses.dataclass(frozen=True)
class Rotary:
    """`pk.rope` with its options."""

    scaling: Scaling
    interleaved: bool = False

    def __call__(self, x: jax.Array, positions: Any) -> jax.Array:
        return rope(x, positions, scaling=self.scaling, interleaved=self.interleaved)


class Attention(nnx.Module):
    """Causal attention with grouped keys, and whichever options the settings turn on."""

    def __init__(self, settings: DecoderSettings, layer: Layer, make: Parts) -> None:
        self.key_heads, self.head_dim = settings.key_heads, settings.head_dim
        self.rope = layer.rope or settings.rope
        self.window = None if layer.window is None else (layer.window - 1, 0)
        self.scale, self.soft_cap = layer.scale, settings.attention_soft_cap
        wide, narrow = settings.heads * self.head_dim, self.key_heads * self.head_dim
        self.query = make.linear(settings.features, wide, settings.query_key_value_bias)
        self.key = make.linear(settings.features, narrow, settings.query_key_value_bias)
        self.value = make.linear(settings.features, narrow, settings.query_key_value_bias)
        self.out = make.linear(wide, settings.features, settings.out_bias)
        self.query_norm, self.key_norm = (
            settings.norm(make, self.head_dim) if settings.query_key_norm else nnx.data(None)
            for _ in range(2)
        )
        self.sinks = make.parameter(settings.heads) if settings.sinks else None

    @property
    def state(self) -> KeyValues:
        return KeyValues(
            self.key_heads,
            self.head_dim,
            window=None if self.window is None else self.window[0] + 1,
            rotate=self.rotary(),
            scale=self.scale,
            soft_cap=self.soft_cap,
        )

    def rotary(self) -> Any:
        return None if self.rope is None else Rotary(self.rope)

    def __call__(self, x: jax.Array, positions: Any, cache: Any = None) -> tuple[jax.Array, Any]:
        out, cache = self.attend(x, positions, cache)
        return self.out(out), cache

    def attend(self, x: jax.Array, positions: Any, cache: Any) -> tuple[jax.Array, Any]:
        """All but the last projection: the heads' results side by side, and the cache."""
        query, key, value = (
            y.reshape(*y.shape[:2], y.shape[2] // self.head_dim, self.head_dim)
            for y in (self.query(x), self.key(x), self.value(x))
        )
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        sinks = None if self.sinks is None else self.sinks.get_value()
        out, cache = self.state(query, key, value, positions, cache, sinks)
        return out.reshape(*x.shape[:2], query.shape[2] * self.head_dim), cache
