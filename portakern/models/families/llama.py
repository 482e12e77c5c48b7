"""Llama 1 to 3, and the many models of its shape."""

from portakern.models._blocks.weights import PAIRED_IN_GGUF
from portakern.models.extend import (
    Config,
    Decoder,
    DecoderSettings,
    Family,
    decoder_weights,
    read_decoder,
)
from portakern.models.families._version_1 import from_gguf


def read(config: Config) -> DecoderSettings:
    return read_decoder(config.under({"max_position_embeddings": 2048, "eos_token_id": 2}))


FAMILY = Family(
    "llama",
    ["LlamaForCausalLM"],
    read,
    Decoder,
    decoder_weights(*PAIRED_IN_GGUF),
    gguf={"llama": from_gguf},  # llama.cpp calls Mistral and Mixtral that too
)
