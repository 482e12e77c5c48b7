"""Llama 1 to 3, and the many models of its shape."""

from typing import Any

from portakern.models.extend import (
    PAIRED_IN_GGUF,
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


def read(config: Config) -> DecoderSettings:
    return read_decoder(config.under({"max_position_embeddings": 2048, "eos_token_id": 2}))


def from_gguf(file: GgufFile) -> dict[str, Any]:
    """The tensors show which family the file is of."""
    config = config_from_gguf(file) | biases_in(file)
    if "num_local_experts" in config:
        if not file.settings.flag("expert_weights_norm", True):
            raise file.settings.error("expert_weights_norm must be true, as it is in Mixtral.")
        hidden = config.pop("moe_intermediate_size")
        return config | {"model_type": "mixtral", "intermediate_size": hidden}
    is_qwen2 = "blk.0.attn_q.bias" in file.tensors and not config["attention_bias"]
    return config | {"model_type": "qwen2" if is_qwen2 else "llama"}


FAMILY = Family(
    "llama",
    ["LlamaForCausalLM"],
    read,
    Decoder,
    decoder_weights(*PAIRED_IN_GGUF),
    gguf={"llama": from_gguf},  # llama.cpp calls Mistral and Mixtral that too
)
