"""Mistral: Llama with a sliding window and no biases."""

from portakern.models.extend import (
    Config,
    Decoder,
    DecoderSettings,
    Family,
    decoder_weights,
    read_decoder,
    read_layers,
)

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "eos_token_id": 2}
NO_BIAS = {"attention_bias": False, "mlp_bias": False}


def read(config: Config) -> DecoderSettings:
    config = config.under(DEFAULTS | {"sliding_window": 4096}, NO_BIAS)
    return read_decoder(config, layers=read_layers(config, slides=lambda index: True))


FAMILY = Family("mistral", ["MistralForCausalLM"], read, Decoder, decoder_weights())
