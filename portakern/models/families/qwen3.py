"""Qwen3: Llama with a norm on each head's query and key."""

from typing import Any

from portakern.models.extend import (
    Config,
    Decoder,
    DecoderSettings,
    Family,
    GgufFile,
    biases_in,
    config_from_gguf,
    decoder_weights,
    read_decoder,
)
from portakern.models.families import qwen2


def from_gguf(file: GgufFile) -> dict[str, Any]:
    return config_from_gguf(file) | biases_in(file)


def read(config: Config) -> DecoderSettings:
    config = config.under(qwen2.DEFAULTS | {"head_dim": 128}, {"mlp_bias": False})
    return read_decoder(config, layers=qwen2.layers(config), query_key_norm=True)


FAMILY = Family(
    "qwen3", ["Qwen3ForCausalLM"], read, Decoder, decoder_weights(), gguf={"qwen3": from_gguf}
)
