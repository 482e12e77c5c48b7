"""The one decoder that serves the Llama, Mistral, Mixtral and Qwen families."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec

from portakern._checkpoints.config import Config, Layer
from portakern._checkpoints.tokenizer.files import Kept
from portakern._dispatch.sharding import per_shard
from portakern._ops import arguments as check
from portakern._ops.attention import dot_product_attention
from portakern._ops.cross_entropy import mean_loss
from portakern._ops.rope import rope
from portakern._quant import QuantizedArray
from portakern.nnx import Embed, GatedMLP, Linear, MoE, RMSNorm


class LayerCache(NamedTuple):
    keys: jax.Array  # [batch, capacity, key heads, head_dim]
    values: jax.Array


class _NoKeys:
    def params(self) -> None:
        return None


def _type_only(key: None, shape: Sequence[int], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


class _Parts:
    """Makes layers whose parameters are only types, for the loader to fill."""

    def __init__(self, config: Config, dtype: Any, input_format: str | None) -> None:
        self.config = config
        self._common: dict[str, Any] = {"dtype": dtype, "rngs": _NoKeys()}
        self._weighted: dict[str, Any] = self._common | {"input_format": input_format}
        initializers = {"kernel_init": _type_only, "bias_init": _type_only}
        self._dense: dict[str, Any] = self._weighted | initializers

    def embed(self) -> Embed:
        sizes = self.config.vocabulary_size, self.config.features
        return Embed(*sizes, embedding_init=_type_only, **self._weighted)

    def linear(self, in_features: int, out_features: int, use_bias: bool) -> Linear:
        return Linear(in_features, out_features, use_bias=use_bias, **self._dense)

    def norm(self, features: int) -> RMSNorm:
        return RMSNorm(features, epsilon=self.config.epsilon, scale_init=_type_only, **self._common)

    def mlp(self, layer: Layer) -> GatedMLP | MoE:
        config, experts = self.config, layer.experts
        if experts is None:
            sizes = config.features, config.hidden_features
            return GatedMLP(
                *sizes, activation=config.activation, use_bias=config.mlp_bias, **self._dense
            )
        return MoE(
            config.features,
            experts.hidden_features,
            experts.count,
            experts.top_k,
            activation=config.activation,
            normalize_weights=experts.normalize_weights,
            router_init=_type_only,
            expert_init=_type_only,
            **self._weighted,
        )


class Attention(nnx.Module):
    def __init__(self, parts: _Parts, layer: Layer) -> None:
        config = parts.config
        self.head_dim, self.rope = config.head_dim, config.rope
        self.window = None if layer.window is None else (layer.window - 1, 0)
        wide, narrow = config.heads * config.head_dim, config.key_heads * config.head_dim
        self.query = parts.linear(config.features, wide, config.query_key_value_bias)
        self.key = parts.linear(config.features, narrow, config.query_key_value_bias)
        self.value = parts.linear(config.features, narrow, config.query_key_value_bias)
        self.out = parts.linear(wide, config.features, config.out_bias)
        self.query_norm, self.key_norm = (
            parts.norm(config.head_dim) if config.query_key_norm else nnx.data(None)
            for _ in range(2)
        )

    def __call__(
        self, x: jax.Array, positions: Any, cache: LayerCache | None
    ) -> tuple[jax.Array, LayerCache | None]:
        query, key, value = (
            y.reshape(*y.shape[:2], y.shape[2] // self.head_dim, self.head_dim)
            for y in (self.query(x), self.key(x), self.value(x))
        )
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key = (rope(y, positions, scaling=self.rope) for y in (query, key))
        offset = 0
        if cache is not None:
            offset = positions[:, 0]
            key, value = cache = LayerCache(*map(_write, cache, (key, value), [offset] * 2))
        out = dot_product_attention(
            query, key, value, is_causal=True, local_window_size=self.window, query_offset=offset
        )
        return self.out(out.reshape(*x.shape[:2], query.shape[2] * self.head_dim)), cache


@functools.partial(jax.jit, inline=True)
def _write(cache: jax.Array, new: jax.Array, starts: jax.Array) -> jax.Array:
    def write(cache: jax.Array, new: jax.Array, starts: jax.Array) -> list[jax.Array]:
        if len(starts) == 1:
            return [jax.lax.dynamic_update_slice_in_dim(cache, new, starts[0], 1)]
        per_row = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
        return [jax.vmap(per_row)(cache, new, starts)]

    axes = ("batch", None, "heads", None)
    return per_shard(write, [cache, new, starts], lambda: ([axes, axes, axes[:1]], [axes]))[0]


class Block(nnx.Module):
    def __init__(self, parts: _Parts, layer: Layer) -> None:
        self.attention_norm = parts.norm(parts.config.features)
        self.attention = Attention(parts, layer)
        self.mlp_norm = parts.norm(parts.config.features)
        self.mlp = parts.mlp(layer)

    def __call__(
        self, x: jax.Array, positions: Any, cache: LayerCache | None = None
    ) -> tuple[jax.Array, LayerCache | None]:
        attended, cache = self.attention(self.attention_norm(x), positions, cache)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x)), cache


class Decoder(nnx.Module):
    """A decoder-only language model. `pk.models.load` makes one."""

    def __init__(self, config: Config, dtype: Any, input_format: str | None) -> None:
        parts = _Parts(config, dtype, input_format)
        self._config, self.dtype = config, dtype
        self._tokenizer = Kept()  # for `save`
        self.embed = parts.embed()
        self.layers = nnx.List([Block(parts, layer) for layer in config.layers])
        self.norm = parts.norm(config.features)
        self.head = (
            nnx.data(None)
            if config.tied_embeddings
            else parts.linear(config.features, config.vocabulary_size, use_bias=False)
        )

    def __call__(self, tokens: Any) -> jax.Array:
        """The logits [B, T, V] for integer tokens [B, T]."""
        return self._logits(self._features(self._checked(tokens)))

    def loss(self, tokens: Any, mask: Any = None) -> jax.Array:
        """The mean next-token loss in float32, with no [B, T, V] array.

        Args:
          tokens: integers [B, T].
          mask: [B, T], or None. Predicting a token counts only where this is nonzero.
        """
        tokens, mask = self._checked(tokens), check.as_optional_array("mask", mask)
        if mask is not None and mask.shape != tokens.shape:
            raise ValueError(f"mask must have tokens' shape, {tokens.shape}; got {mask.shape}.")
        if self.head is not None and type(self.head) is not Linear:
            raise ValueError(
                f"loss reads the head's kernel, so it cannot use a {type(self.head).__name__}. "
                "Leave `head` as it is, or take the loss of model(tokens)."
            )
        weight = (self.embed.embedding if self.head is None else self.head.kernel).get_value()
        transposed = self.head is None and not isinstance(weight, QuantizedArray)
        return _next_token_loss(self._features(tokens), weight, tokens, mask, transposed)

    def _checked(self, tokens: Any) -> Any:
        tokens = check.as_array("tokens", tokens)
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(
                f"tokens must be integers [batch, length], got {check.describe(tokens)}."
            )
        if not isinstance(tokens, jax.core.Tracer) and getattr(
            tokens, "is_fully_addressable", True
        ):
            check_vocabulary(np.asarray(tokens), self._config)
        return tokens

    def _features(self, tokens: Any) -> jax.Array:
        x, positions = self._embedded(tokens), np.arange(tokens.shape[1], dtype=np.int32)
        for block in self.layers:
            x, _ = block(x, positions)
        return self.norm(x)

    def _extend(
        self, caches: Sequence[LayerCache], tokens: jax.Array, starts: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, list[LayerCache]]:
        """Caches each row's tokens from position `starts`, and gives the logits after `last`."""
        x = self._embedded(tokens)
        indices = jnp.arange(tokens.shape[1], dtype=jnp.int32)
        positions, updated = starts[:, None] + indices, []
        for block, cache in zip(self.layers, caches, strict=True):
            x, written = block(x, positions, cache)
            assert written is not None
            updated.append(written)
        x = jnp.where((indices == last[:, None])[..., None], x, 0).sum(1)
        return self._logits(self.norm(x)), updated

    def _embedded(self, tokens: Any) -> jax.Array:
        mesh = jax.typeof(jax.tree.leaves(self.embed)[0]).sharding.mesh
        if not mesh.explicit_axes:
            return self.embed(tokens)
        spec = PartitionSpec(*jax.typeof(tokens).sharding.spec)
        return self.embed(tokens, out_sharding=jax.NamedSharding(mesh, spec))

    def _logits(self, x: jax.Array) -> jax.Array:
        return self.embed.attend(x) if self.head is None else self.head(x)


def check_vocabulary(tokens: np.ndarray, config: Config) -> None:
    if (outside := tokens[(tokens < 0) | (tokens >= config.vocabulary_size)]).size:
        raise ValueError(
            f"tokens must be from 0 to {config.vocabulary_size - 1}, the model's vocabulary; "
            f"got {outside[0]}."
        )


@functools.partial(jax.jit, static_argnums=4, inline=True)
def _next_token_loss(x: Any, weight: Any, tokens: Any, mask: Any, transposed: bool) -> jax.Array:
    labels = tokens.astype(jnp.int32)
    labels = labels if mask is None else jnp.where(mask != 0, labels, -100)
    # The last position is kept and ignored, which spares a copy of the features.
    labels = jnp.pad(labels, ((0, 0), (0, 1)), constant_values=-100)[:, 1:]
    return mean_loss(x, weight, labels, transposed=transposed)
