"""A decoder of GPT-2's shape: learned positions, layer norms and an MLP with no gate."""

import dataclasses
from typing import Any

import jax

from portakern.models._blocks.decoder import Decoder
from portakern.models._blocks.mlp import MLP
from portakern.models._blocks.settings import DecoderSettings, Layer
from portakern.models._blocks.tokens import checked_tokens, look_up
from portakern.models._model import Parts


@dataclasses.dataclass(frozen=True)
class LayerNormSettings(DecoderSettings):
    def norm(self, make: Parts, features: int) -> Any:
        return make.layer_norm(features, self.epsilon)


def plain_mlp(settings: DecoderSettings, layer: Layer, make: Parts) -> MLP:
    """A block's MLP with no gate."""
    return MLP(settings.features, settings.hidden_features, settings.activation, make)


class PositionedDecoder(Decoder):
    """A decoder that adds a learned vector for each position."""

    def __init__(self, settings: DecoderSettings, make: Parts, block: Any) -> None:
        super().__init__(settings, make, block)
        self.positions = make.embed(settings.context_length, settings.features)

    def before_layers(self, embedded: jax.Array, positions: Any) -> jax.Array:
        # A chunk's padding may reach past the table.
        inside = positions.clip(max=self._config.context_length - 1)
        return embedded + look_up(self.positions, inside.reshape(-1, inside.shape[-1]))

    def _checked(self, tokens: Any, **masks: Any) -> Any:
        return checked_tokens(tokens, self._config, self.context_length, **masks)
