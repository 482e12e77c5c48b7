"""A language model that predicts each next token, and its usual block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern._ops.compute_formats import format_for
from portakern._ops.cross_entropy import wide_loss
from portakern._quant import QuantizedArray
from portakern.models._blocks.attention import Attention
from portakern.models._blocks.fused import branch
from portakern.models._blocks.settings import DecoderSettings, Layer
from portakern.models._blocks.tokens import beside_tokens, checked_tokens, look_up
from portakern.models._model import Model, Parts
from portakern.models._state import Cache, NoCache
from portakern.nnx import Linear
from portakern.nnx._lora import is_adapted

_Maker = Callable[[Any, Any, Parts], Any]  # from the settings and one of their layers


def feed_forward(settings: DecoderSettings, layer: Layer, make: Parts) -> Any:
    """A block's gated MLP, or its experts."""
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

    def __call__(
        self, x: jax.Array, positions: Any, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        x, cache = branch(self.attention, x, positions, cache, norm=self.attention_norm, residual=x)
        return branch(self.mlp, x, norm=self.mlp_norm, residual=x), cache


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

    def __call__(self, tokens: Any, *, features: Any = None) -> jax.Array:
        """The logits [B, T, V] for integer tokens [B, T]. A speech model needs `features`."""
        tokens = self._checked(tokens)
        return self._logits(self._given(features, len(tokens))._features(tokens))

    def loss(
        self,
        tokens: Any,
        mask: Any = None,
        segment_ids: Any = None,
        *,
        attention_mask: Any = None,
        features: Any = None,
    ) -> jax.Array:
        """The mean next-token loss in float32, with no [B, T, V] array.

        Args:
          tokens: integers [B, T].
          mask: [B, T], or None. Predicting a token counts only where this is nonzero. The other
            tokens are still read, as a prompt must be.
          segment_ids: integers [B, T], or None. Each run of equal ids is then a text of its own: it
            sees no other, its positions start at 0, and its first token is not predicted.
          attention_mask: [B, T], or None. Tokens where it is zero are padding, on either side. The
            loss is then that of the rows without them.
          features: for a speech model, floats [B, frames, mels].
        """
        tokens = self._checked(tokens, mask=mask, attention_mask=attention_mask)
        model, mask = self._given(features, len(tokens)), beside_tokens("mask", mask, tokens)
        ids = beside_tokens("segment_ids", segment_ids, tokens)
        if ids is not None and not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"segment_ids must be integers, got {ids.dtype}.")
        positions = cache = is_real = None
        if (shown := beside_tokens("attention_mask", attention_mask, tokens)) is not None:
            tokens, ids, mask, is_real = _padded_on_the_right(tokens, ids, mask, shown)
            cache = NoCache(sequence_lengths=is_real.sum(1, keepdims=True))
        if ids is not None:
            positions, cache, mask = _packed(ids, mask, is_real)
        return self._losses(model._features(tokens, positions, cache), tokens, mask, "mean")

    def before_layers(self, embedded: jax.Array, positions: Any) -> jax.Array:
        """The first block's input. A family overrides this to scale it, or to add positions."""
        return embedded

    def after_layers(self, x: jax.Array) -> jax.Array:
        """The head's input, from the last block's result for any of the tokens."""
        return self.norm(x)

    def _checked(self, tokens: Any, **masks: Any) -> Any:
        return checked_tokens(tokens, self._config, **masks)

    def _given(self, features: Any, batch: int) -> "Decoder":
        """The model that continues a batch of texts about these features."""
        self._checked_features(features, batch)
        return self

    def _checked_features(self, features: Any, *batch: int) -> Any:
        if features is not None:
            raise ValueError(f"features is for speech, and {self._origin.model_type} takes none.")

    def _encoded(self, features: Any) -> list[tuple[jax.Array, jax.Array]]:
        """The keys and values for each block's `Encoded` state."""
        return []

    def _embedded(self, tokens: Any, positions: Any) -> jax.Array:
        """The first block's input for tokens [B, T] at positions [B, T] or [T]."""
        return self.before_layers(look_up(self.embed, tokens), positions)

    def _features(self, tokens: Any, positions: Any = None, cache: Any = None) -> jax.Array:
        positions = np.arange(tokens.shape[1], dtype=np.int32) if positions is None else positions
        if self._compute_format:
            cache = dataclasses.replace(cache or NoCache(), compute_format=self._compute_format)
        x = self._embedded(tokens, positions)
        for block in self.layers:
            x, cache = block(x, positions, cache)
        return self.after_layers(x)

    def _losses(self, x: jax.Array, tokens: Any, mask: Any, reduction: str) -> jax.Array:
        """Of predicting each next token from the head's input `x`."""
        if is_adapted(self.head):
            return _loss_of_logits(self._logits(x), tokens, mask, reduction)
        if self.head is not None and type(self.head) is not Linear:
            raise ValueError(
                f"loss reads the head's kernel, so it cannot use a {type(self.head).__name__}. "
                "Leave `head` as it is, or take the loss of model(tokens)."
            )
        weight = (self.embed.embedding if self.head is None else self.head.kernel).get_value()
        transposed = self.head is None and not isinstance(weight, QuantizedArray)
        cap = self._config.logits_soft_cap
        options = transposed, cap, reduction, self._compute_format
        return _next_token_loss(x, weight, tokens, mask, *options)

    def _logits(self, features: jax.Array) -> jax.Array:
        logits = self.embed.attend(features) if self.head is None else self.head(features)
        cap = self._config.logits_soft_cap
        return logits if cap is None else _capped(logits, cap)


@functools.partial(jax.jit, inline=True)
def _padded_on_the_right(tokens: Any, ids: Any, mask: Any, attention_mask: Any) -> tuple[Any, ...]:
    """The first three, and where the real tokens are, with the padding moved to each row's end.

    No real token sees it there, so neither attention nor a recurrent layer needs a mask.
    """
    is_real = attention_mask != 0
    rows = tokens, ids, is_real if mask is None else is_real & (mask != 0), is_real
    leaves, tree = jax.tree.flatten(rows)
    _, *moved = jax.lax.sort((~is_real, *leaves), dimension=1, is_stable=True)
    return jax.tree.unflatten(tree, moved)


@functools.partial(jax.jit, inline=True)
def _packed(ids: Any, mask: Any, is_real: Any) -> tuple[jax.Array, NoCache, jax.Array]:
    """The positions, the cache and the mask for rows of several texts."""
    places, changes = jnp.arange(ids.shape[1], dtype=jnp.int32)[None], ids[:, 1:] != ids[:, :-1]
    if is_real is not None:
        changes |= is_real[:, 1:] != is_real[:, :-1]
    is_first, is_last = (
        jnp.pad(changes, ((0, 0), edge), constant_values=True) for edge in ((1, 0), (0, 1))
    )
    starts = jax.lax.cummax(jnp.where(is_first, places, 0), 1)
    ends = jax.lax.cummin(jnp.where(is_last, places + 1, ids.shape[1]), 1, reverse=True)
    counted = ~is_first if mask is None else ~is_first & (mask != 0)
    return places - starts, NoCache(starts, ends - starts), counted


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _capped(logits: jax.Array, cap: float) -> jax.Array:
    return cap * jnp.tanh(logits / cap)


def _next_tokens(tokens: Any, mask: Any, vocabulary: int) -> jax.Array:
    """The labels: -100 where none counts, and -1, which gives NaN, outside the vocabulary."""
    labels = tokens.astype(jnp.int32)
    labels = jnp.where(labels < vocabulary, labels, -1)
    labels = labels if mask is None else jnp.where(mask != 0, labels, -100)
    # The last position is kept and ignored, which spares a copy of the features.
    return jnp.pad(labels, ((0, 0), (0, 1)), constant_values=-100)[:, 1:]


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7), inline=True)
def _next_token_loss(
    x: Any,
    weight: Any,
    tokens: Any,
    mask: Any,
    transposed: bool,
    cap: float | None,
    reduction: str,
    compute_format: str | None,
) -> jax.Array:
    chosen = format_for(compute_format, "linear_cross_entropy", x, weight)
    options: dict[str, Any] = {"logits_soft_cap": cap, "compute_format": chosen}
    labels = _next_tokens(tokens, mask, weight.shape[not transposed])
    return wide_loss(x, weight, labels, reduction, transposed=transposed, **options)


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _loss_of_logits(logits: Any, tokens: Any, mask: Any, reduction: str) -> jax.Array:
    labels = _next_tokens(tokens, mask, logits.shape[2])
    is_next = labels[..., None] == jnp.arange(logits.shape[2])[None, None]
    losses = -jnp.where(is_next, jax.nn.log_softmax(logits.astype(jnp.float32)), 0).sum(2)
    losses = jnp.where(labels == -1, jnp.nan, losses)
    return losses if reduction == "none" else losses.sum() / (labels >= 0).sum().clip(min=1)
