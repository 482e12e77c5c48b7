"""Qwen3: Llama with a norm on each head's query and key."""

import functools

from portakern.models.extend import (
    Config,
    Decoder,
    DecoderSettings,
    Family,
    decoder_weights,
    read_decoder,
)
from portakern.models.families import _version_1, qwen2

from_gguf = functools.partial(_version_1.from_gguf, query_key_norm=True)


def read(config: Config) -> DecoderSettings:
    config = config.under(qwen2.DEFAULTS | {"head_dim": 128}, {"mlp_bias": False})
    return read_decoder(config, layers=qwen2.layers(config), query_key_norm=True)


FAMILY = Family(
    "qwen3", ["Qwen3ForCausalLM"], read, Decoder, decoder_weights(), gguf={"qwen3": from_gguf}
)
