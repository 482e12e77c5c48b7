"""A decoder's attention."""

from typing import Any

import jax
from flax import nnx

from portakern.models._blocks.fused import branch, project
from portakern.models._blocks.settings import DecoderSettings, Layer
from portakern.models._model import Parts
from portakern.models._state import Cache, KeyValues, Rotary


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

    def __call__(
        self,
        x: jax.Array,
        positions: Any,
        cache: Cache | None = None,
        *,
        norm: Any = None,
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        out, cache = branch(self.attend, x, positions, cache, norm=norm)
        return branch(self.out, out, residual=residual), cache

    def attend(
        self, x: jax.Array, positions: Any, cache: Cache | None, *, norm: Any = None
    ) -> tuple[jax.Array, Cache | None]:
        """All but the last projection: the heads' results side by side, and the cache."""
        projected = project((self.query, self.key, self.value), x, norm=norm)
        query, key, value = (
            y.reshape(*y.shape[:2], y.shape[2] // self.head_dim, self.head_dim) for y in projected
        )
        is_normed = self.query_norm is not None and self.key_norm is not None
        norms: Any = (self.query_norm, self.key_norm) if is_normed else ()
        sinks = None if self.sinks is None else self.sinks.get_value()
        out, cache = self.state(query, key, value, positions, cache, sinks, norms)
        return out.reshape(*query.shape[:2], query.shape[2] * self.head_dim), cache
