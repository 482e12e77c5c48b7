"""Qwen3-MoE: Qwen3 with experts in most layers."""

from collections.abc import Callable
from typing import Any

from portakern.models.extend import (
    Config,
    Decoder,
    DecoderSettings,
    Experts,
    Family,
    GgufFile,
    decoder_weights,
    read_decoder,
    read_experts,
    read_layers,
)
from portakern.models.families import qwen2, qwen3

_DEFAULTS = qwen2.DEFAULTS | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def experts_by_layer(config: Config) -> Callable[[int], Experts | None]:
    hidden = config.count("moe_intermediate_size", config.count("intermediate_size"))
    keys, normalize = ["num_local_experts", "num_experts"], config.flag("norm_topk_prob")
    experts = read_experts(config, keys, hidden, normalize)
    dense, step = set(config.integers("mlp_only_layers")), config.count("decoder_sparse_step", 1)
    return lambda index: None if index in dense or (index + 1) % step else experts


def read(config: Config) -> DecoderSettings:
    config = config.under(_DEFAULTS, {"mlp_bias": False, "layer_types": None})
    slides = (lambda index: True) if config.flag("use_sliding_window") else None
    layers = read_layers(config, slides=slides, experts=experts_by_layer(config))
    return read_decoder(config, layers=layers, query_key_norm=True)


def from_gguf(file: GgufFile) -> dict[str, Any]:
    config = {"num_local_experts": 0} | qwen3.from_gguf(file)
    layers = range(config["num_hidden_layers"])
    return config | {
        "norm_topk_prob": file.settings.flag("expert_weights_norm", True),
        "mlp_only_layers": [i for i in layers if f"blk.{i}.ffn_up.weight" in file.tensors],
    }


FAMILY = Family(
    "qwen3_moe",
    ["Qwen3MoeForCausalLM"],
    read,
    Decoder,
    decoder_weights(),
    gguf={"qwen3moe": from_gguf},
)
