"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from portakern.models.extend import (
    Config,
    Decoder,
    DecoderSettings,
    Family,
    Layer,
    decoder_weights,
    read_decoder,
    read_layers,
)
from portakern.models.families.llama import from_gguf

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def layers(config: Config) -> tuple[Layer, ...]:
    """If the window is in use, it starts at layer `max_window_layers`."""
    if not config.flag("use_sliding_window"):
        config = config.under({}, {"sliding_window": None})
    return read_layers(
        config, slides=lambda index: index >= config.count("max_window_layers", 28, least=0)
    )


def read(config: Config) -> DecoderSettings:
    config = config.under(DEFAULTS, {"attention_bias": False, "mlp_bias": False})
    return read_decoder(config, layers=layers(config), query_key_value_bias=True)


FAMILY = Family(
    "qwen2", ["Qwen2ForCausalLM"], read, Decoder, decoder_weights(), gguf={"qwen2": from_gguf}
)
