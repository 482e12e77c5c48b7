"""A model of BERT's shape, with any of its heads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern._ops.gated_mlp import ACTIVATIONS
from portakern.models._blocks.encoder import EncoderBlock, EncoderSettings
from portakern.models._blocks.sentence import PREFIX, SentenceSettings, weighted_modules
from portakern.models._blocks.tokens import beside_tokens, checked_ids, checked_tokens, look_up
from portakern.models._model import Model, Parts

MASKED_WORDS = "MaskedLM"
CLASSES = "SequenceClassification"
TAGS = "TokenClassification"
SPANS = "QuestionAnswering"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextEncoderSettings(EncoderSettings):
    vocabulary_size: int
    positions: int
    token_types: int
    head: str | None
    labels: int
    has_pooler: bool
    tied_embeddings: bool
    sentence: SentenceSettings
    head_activation: str
    # If there is one, positions count the other tokens, from the place after its own.
    padding_token: int | None = None

    @property
    def context_length(self) -> int:
        return self.positions - (0 if self.padding_token is None else self.padding_token + 1)


class SentenceHead(nnx.Module):
    """A classifier that does the pooler's work itself."""

    def __init__(self, settings: TextEncoderSettings, make: Parts) -> None:
        self.dense = make.linear(settings.features, settings.features, use_bias=True)
        self.out = make.linear(settings.features, settings.labels, use_bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(jnp.tanh(self.dense(x)))


class TextEncoder(Model):
    """An encoder of BERT's shape, with the head that its settings name."""

    def __init__(self, settings: TextEncoderSettings, make: Parts) -> None:
        super().__init__(settings, make)
        features, head = settings.features, settings.head
        self.embed = make.embed(settings.vocabulary_size, features)
        self.positions = make.embed(settings.positions, features)
        self.token_types = make.embed(settings.token_types, features)
        self.embed_norm = make.layer_norm(features, settings.epsilon)
        self.layers = nnx.List([EncoderBlock(settings, make) for _ in range(settings.layers)])
        if modules := weighted_modules(settings.sentence, make):
            self.sentence_modules = nnx.List(modules)
        if settings.has_pooler:
            self.pooler = make.linear(features, features, use_bias=True)
        if head == MASKED_WORDS:
            self.transform = make.linear(features, features, use_bias=True)
            self.transform_norm = make.layer_norm(features, settings.epsilon)
            if settings.tied_embeddings:
                self.head_bias = make.parameter(settings.vocabulary_size)
            else:
                self.head = make.linear(features, settings.vocabulary_size, use_bias=True)
        elif head == SPANS:
            self.spans = make.linear(features, settings.labels, use_bias=True)
        elif head == CLASSES and not settings.has_pooler:
            self.sentence_head = SentenceHead(settings, make)
        elif head is not None:
            self.classifier = make.linear(features, settings.labels, use_bias=True)

    def __call__(self, tokens: Any, mask: Any = None, token_type_ids: Any = None) -> jax.Array:
        """The head's logits, or else the last hidden states [B, T, D].

        Args:
          tokens: integers [B, T].
          mask: [B, T], or None. Tokens where it is zero are padding, which no other token sees.
          token_type_ids: integers [B, T]: which text of a pair each token is in. None is zeros.
        """
        tokens, is_real = self._checked(tokens, mask)
        if (types := beside_tokens("token_type_ids", token_type_ids, tokens)) is not None:
            count = self._config.token_types
            types = checked_ids("token_type_ids", types, count, "the model's types", is_real)
        head = self._config.head
        # A classifier of texts reads only the first token, so the last layer computes no other.
        places = 1 if head == CLASSES else None
        x = self._hidden(self._embedded(tokens, is_real, types), is_real, last_places=places)
        if head == MASKED_WORDS:
            activation = jax.jit(ACTIVATIONS[self._config.head_activation])
            x = self.transform_norm(activation(self.transform(x)))
            if not self._config.tied_embeddings:
                return self.head(x)
            return self.embed.attend(x) + self.head_bias.get_value().astype(x.dtype)[None, None]
        if head == CLASSES and not self._config.has_pooler:
            return self.sentence_head(x[:, 0])
        if head == CLASSES:
            return self.classifier(jnp.tanh(self.pooler(x[:, 0])))
        return x if head is None else (self.spans if head == SPANS else self.classifier)(x)

    @property
    def _unadapted(self) -> tuple[str, ...]:  # type: ignore[override]
        """PEFT knows nothing of sentence-transformers' modules."""
        places = range(len(self._config.sentence.steps))
        return "head", *(f"{PREFIX}.{i}.{name}" for i in places for name in ("linear", "residual"))

    def _checked(self, tokens: Any, mask: Any) -> tuple[Any, Any]:
        tokens = checked_tokens(tokens, self._config, self.context_length, mask=mask)
        if not tokens.shape[1]:
            raise ValueError(f"tokens must have at least one token a row; got {tokens.shape}.")
        mask = beside_tokens("mask", mask, tokens)
        return tokens, None if mask is None else mask != 0

    def _embedded(self, tokens: Any, is_real: Any, types: Any = None) -> jax.Array:
        positions: Any = np.arange(tokens.shape[1], dtype=np.int32)[None]
        if (padding := self._config.padding_token) is not None:
            # Whatever the padding on the left holds, it moves no text.
            counts = (tokens != padding) & (is_real is None or is_real.cumsum(1) > 0)
            positions = counts.cumsum(1) * counts + padding
        types = np.zeros((1, 1), np.int32) if types is None else types
        x = look_up(self.embed, tokens) + look_up(self.token_types, types)
        return x + look_up(self.positions, positions)

    def _hidden(
        self, x: jax.Array, is_real: Any = None, segment_ids: Any = None, last_places: Any = None
    ) -> jax.Array:
        x, mask = self.embed_norm(x), None if is_real is None else is_real[:, None, None]
        for block in self.layers:
            places = last_places if block is self.layers[-1] else None
            x = block(x, places, mask=mask, segment_ids=segment_ids)
        return x
