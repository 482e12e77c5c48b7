"""The names that a family is written with. docs/families.md shows how."""

from portakern._checkpoints.gguf.rope import read_rope as rope_from_gguf
from portakern._checkpoints.sentence import MODULES as SENTENCE_MODULES
from portakern._ops.arguments import as_array, as_optional_array, describe
from portakern._ops.rope import rotate_pairs
from portakern._ops.rope_scaling import Scaling
from portakern._ops.rope_scaling import frequencies as rope_frequencies
from portakern.models._blocks.attention import Attention
from portakern.models._blocks.decoder import Block, Decoder, feed_forward
from portakern.models._blocks.delta_net import HEADS as LINEAR_HEADS
from portakern.models._blocks.delta_net import (
    DeltaNetSettings,
    GatedDeltaNet,
)
from portakern.models._blocks.encoder import (
    EncoderBlock,
    EncoderSettings,
    FullAttention,
    block_rows,
    count_labels,
    head_named,
    read_encoder,
)
from portakern.models._blocks.experts import RoutedExperts
from portakern.models._blocks.fused import branch, project
from portakern.models._blocks.gguf import biases_in, config_from_gguf
from portakern.models._blocks.latent import LATENT_WEIGHTS, LatentAttention, LatentSizes
from portakern.models._blocks.learned_positions import (
    LayerNormSettings,
    PositionedDecoder,
    plain_mlp,
)
from portakern.models._blocks.norms import OffsetRMSNorm, with_the_one
from portakern.models._blocks.sentence import PREFIX as SENTENCE_PREFIX
from portakern.models._blocks.sentence import WEIGHTS as SENTENCE_WEIGHTS
from portakern.models._blocks.sentence import read_sentence
from portakern.models._blocks.settings import ORIGINAL as ORIGINAL_CONTEXT
from portakern.models._blocks.settings import (
    DecoderSettings,
    Experts,
    Layer,
    count_layers,
    read_activation,
    read_decoder,
    read_experts,
    read_layers,
    read_rope,
)
from portakern.models._blocks.text_encoder import CLASSES as ENCODER_CLASSES
from portakern.models._blocks.text_encoder import (
    MASKED_WORDS,
    SPANS,
    TAGS,
    TextEncoder,
    TextEncoderSettings,
)
from portakern.models._blocks.tokens import is_at_hand, look_up
from portakern.models._blocks.weights import (
    FROM_HEADS,
    FROM_HIDDEN,
    INTO_HEADS,
    INTO_HIDDEN,
    PAIRED_IN_GGUF,
    decoder_weights,
    expert_rows,
    in_layer,
    part,
)
from portakern.models._family import Config, Family, GgufFile, Stored, Weight
from portakern.models._model import Model, Parts
from portakern.models._state import Cache, Encoded, Held, KeyValues, Latent, Recurrent

__all__ = [
    "ENCODER_CLASSES",
    "FROM_HEADS",
    "FROM_HIDDEN",
    "INTO_HEADS",
    "INTO_HIDDEN",
    "LATENT_WEIGHTS",
    "LINEAR_HEADS",
    "MASKED_WORDS",
    "ORIGINAL_CONTEXT",
    "PAIRED_IN_GGUF",
    "SENTENCE_MODULES",
    "SENTENCE_PREFIX",
    "SENTENCE_WEIGHTS",
    "SPANS",
    "TAGS",
    "Attention",
    "Block",
    "Cache",
    "Config",
    "Decoder",
    "DecoderSettings",
    "DeltaNetSettings",
    "Encoded",
    "EncoderBlock",
    "EncoderSettings",
    "Experts",
    "Family",
    "FullAttention",
    "GatedDeltaNet",
    "GgufFile",
    "Held",
    "KeyValues",
    "Latent",
    "LatentAttention",
    "LatentSizes",
    "Layer",
    "LayerNormSettings",
    "Model",
    "OffsetRMSNorm",
    "Parts",
    "PositionedDecoder",
    "Recurrent",
    "RoutedExperts",
    "Scaling",
    "Stored",
    "TextEncoder",
    "TextEncoderSettings",
    "Weight",
    "as_array",
    "as_optional_array",
    "biases_in",
    "block_rows",
    "branch",
    "config_from_gguf",
    "count_labels",
    "count_layers",
    "decoder_weights",
    "describe",
    "expert_rows",
    "feed_forward",
    "head_named",
    "in_layer",
    "is_at_hand",
    "look_up",
    "part",
    "plain_mlp",
    "project",
    "read_activation",
    "read_decoder",
    "read_encoder",
    "read_experts",
    "read_layers",
    "read_rope",
    "read_sentence",
    "rope_frequencies",
    "rope_from_gguf",
    "rotate_pairs",
    "with_the_one",
]
