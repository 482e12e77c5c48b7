"""The names that a family is written with. docs/families.md shows how."""

from portakern.models._blocks.attention import Attention
from portakern.models._blocks.decoder import Block, Decoder
from portakern.models._blocks.encoder import EncoderBlock, EncoderSettings, block_rows, read_encoder
from portakern.models._blocks.experts import RoutedExperts
from portakern.models._blocks.gguf import config_from_gguf
from portakern.models._blocks.settings import (
    DecoderSettings,
    Layer,
    read_decoder,
    read_layers,
    read_rope,
)
from portakern.models._blocks.weights import decoder_weights, in_layer
from portakern.models._family import Config, Family, GgufFile, Stored, Weight
from portakern.models._model import Model, Parts
from portakern.models._state import Held, KeyValues, Latent, Recurrent

__all__ = [
    "Attention",
    "Block",
    "Config",
    "Decoder",
    "DecoderSettings",
    "EncoderBlock",
    "EncoderSettings",
    "Family",
    "GgufFile",
    "Held",
    "KeyValues",
    "Latent",
    "Layer",
    "Model",
    "Parts",
    "Recurrent",
    "RoutedExperts",
    "Stored",
    "Weight",
    "block_rows",
    "config_from_gguf",
    "decoder_weights",
    "in_layer",
    "read_decoder",
    "read_encoder",
    "read_layers",
    "read_rope",
]
