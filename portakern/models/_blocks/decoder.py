"""A language model that predicts each next token, and its usual block."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec

from portakern._ops import arguments as check
from portakern._ops.cross_entropy import wide_loss
from portakern._quant import QuantizedArray
from portakern.models._blocks.attention import Attention
from portakern.models._blocks.settings import DecoderSettings, Layer
from portakern.models._model import Model, Parts
from portakern.models._state import NoCache, State, states_in
from portakern.nnx import Linear, _fused

_Maker = Callable[[Any, Any, Parts], Any]  # from the settings and one of their layers


def feed_forward(settings: DecoderSettings, layer: Layer, make: Parts) -> Any:
    features, activation, experts = settings.features, settings.activation, layer.experts
    if experts is None:
        return make.gated_mlp(features, settings.hidden_features, activation, settings.mlp_bias)
    sizes = features, experts.hidden_features, experts.count, experts.top_k
    return make.experts(*sizes, activation=activation, normalize_weights=experts.normalize_weights)


class Block(nnx.Module):
    """Attention and then an MLP, each of which reads a norm of the stream and adds to it."""

    def __init__(
        self,
        settings: DecoderSettings,
        layer: Layer,
        make: Parts,
        attention: _Maker = Attention,
        mlp: _Maker = feed_forward,
    ) -> None:
        self.attention_norm = settings.norm(make, settings.features)
        self.attention = attention(settings, layer, make)
        self.mlp_norm = settings.norm(make, settings.features)
        self.mlp = mlp(settings, layer, make)

    def __call__(self, x: jax.Array, positions: Any, cache: Any = None) -> tuple[jax.Array, Any]:
        # Training and calibration want the separate ops, with their own gradients and inputs.
        if type(self.attention) is Attention and not isinstance(cache, NoCache | None):
            x, cache = self.attention._added(self.attention_norm, x, positions, cache)
            return _fused.residual_mlp(self.mlp_norm, self.mlp, x), cache
        attended, cache = self.attention(self.attention_norm(x), positions, cache)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x)), cache


class Decoder(Model):
    """An embedding, a `block` for each of the settings' layers, a norm and a head."""

    def __init__(self, settings: DecoderSettings, make: Parts, block: _Maker = Block) -> None:
        super().__init__(settings, make)
        self.embed = make.embed(settings.vocabulary_size, settings.features)
        self.layers = nnx.List([block(settings, layer, make) for layer in settings.layers])
        self.norm = settings.norm(make, settings.features)
        self.head = (
            nnx.data(None)
            if settings.tied_embeddings
            else make.linear(settings.features, settings.vocabulary_size)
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
        cap = self._config.logits_soft_cap
        return _next_token_loss(self._features(tokens), weight, tokens, mask, transposed, cap)

    def before_layers(self, embedded: jax.Array, positions: Any) -> jax.Array:
        """The first block's input. A family overrides this to scale it, or to add positions."""
        return embedded

    def after_layers(self, x: jax.Array) -> jax.Array:
        """The head's input, from the last block's result for any of the tokens."""
        return self.norm(x)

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

    def _states(self) -> tuple[State, ...]:
        return states_in(self.layers)

    def _hidden(self, tokens: Any, positions: Any, cache: Any) -> tuple[jax.Array, Any]:
        """The last block's result for tokens [B, T] at positions [B, T] or [T], and the cache."""
        x = self.before_layers(look_up(self.embed, tokens), positions)
        for block in self.layers:
            x, cache = block(x, positions, cache)
        return x, cache

    def _features(self, tokens: Any) -> jax.Array:
        x, _ = self._hidden(tokens, np.arange(tokens.shape[1], dtype=np.int32), None)
        return self.after_layers(x)

    def _logits(self, features: jax.Array) -> jax.Array:
        logits = self.embed.attend(features) if self.head is None else self.head(features)
        cap = self._config.logits_soft_cap
        return logits if cap is None else _capped(logits, cap)


def look_up(table: Any, ids: Any) -> jax.Array:
    """The rows of an embedding that may be split over a mesh."""
    mesh = jax.typeof(jax.tree.leaves(table)[0]).sharding.mesh
    if not mesh.explicit_axes:
        return table(ids)
    spec = PartitionSpec(*jax.typeof(ids).sharding.spec)
    return table(ids, out_sharding=jax.NamedSharding(mesh, spec))


def check_vocabulary(tokens: np.ndarray, settings: Any) -> None:
    if (outside := tokens[(tokens < 0) | (tokens >= settings.vocabulary_size)]).size:
        raise ValueError(
            f"tokens must be from 0 to {settings.vocabulary_size - 1}, the model's vocabulary; "
            f"got {outside[0]}."
        )


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _capped(logits: jax.Array, cap: float) -> jax.Array:
    return cap * jnp.tanh(logits / cap)


@functools.partial(jax.jit, static_argnums=(4, 5), inline=True)
def _next_token_loss(
    x: Any, weight: Any, tokens: Any, mask: Any, transposed: bool, cap: float | None
) -> jax.Array:
    labels = tokens.astype(jnp.int32)
    labels = labels if mask is None else jnp.where(mask != 0, labels, -100)
    # The last position is kept and ignored, which spares a copy of the features.
    labels = jnp.pad(labels, ((0, 0), (0, 1)), constant_values=-100)[:, 1:]
    capping = {} if cap is None else {"logits_soft_cap": cap}
    return wide_loss(x, weight, labels, "mean", transposed=transposed, **capping)
