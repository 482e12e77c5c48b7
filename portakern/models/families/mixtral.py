"""Mixtral: Mistral with experts in every layer."""

from portakern.models.extend import (
    Config,
    Decoder,
    DecoderSettings,
    Family,
    decoder_weights,
    expert_rows,
    read_decoder,
    read_experts,
    read_layers,
)
from portakern.models.families import mistral

_DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def read(config: Config) -> DecoderSettings:
    config = config.under(_DEFAULTS, mistral.NO_BIAS | {"layer_types": None})
    hidden = config.count("intermediate_size")
    experts = read_experts(config, ["num_experts", "num_local_experts"], hidden, True)
    layers = read_layers(config, slides=lambda index: True, experts=lambda index: experts)
    return read_decoder(config, layers=layers)


FAMILY = Family(
    "mixtral",
    ["MixtralForCausalLM"],
    read,
    Decoder,
    decoder_weights(*expert_rows("block_sparse_moe", "w1", "w3", "w2")),
)
