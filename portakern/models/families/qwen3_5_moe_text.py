"""Qwen3.5-MoE's language model: Qwen3.5 with Qwen3-Next's experts in every layer."""

import dataclasses

from portakern.models.extend import Config
from portakern.models.families import qwen3_5_text, qwen3_next

_DEFAULTS = {"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}
_FIXED = {"norm_topk_prob": True, "mlp_only_layers": None, "decoder_sparse_step": 1}


def read(config: Config) -> qwen3_next.Settings:
    return qwen3_5_text.read_text(config.under(_DEFAULTS, _FIXED))


FAMILY = dataclasses.replace(
    qwen3_5_text.FAMILY,
    model_type="qwen3_5_moe_text",
    architectures=["Qwen3_5MoeForCausalLM"],
    settings=read,
    gguf={"qwen35moe": qwen3_next.from_gguf},
)
