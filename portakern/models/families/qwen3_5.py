"""Qwen3.5 as it is published, with a vision tower. Only its language model is loaded."""

import dataclasses
from typing import Any

from portakern.models.extend import Config, Family
from portakern.models.families import qwen3_5_text


def around(text: Family) -> Family:
    """The family whose checkpoints hold a model of the family `text`."""

    def unwrap(config: Config) -> dict[str, Any]:
        inner = config.section("text_config")
        tied = config.flag("tie_word_embeddings") or inner.flag("tie_word_embeddings")
        return inner.values | {
            "model_type": text.model_type,
            "tie_word_embeddings": tied,
            "eos_token_id": config.get("eos_token_id", inner.get("eos_token_id")),
        }

    (causal,) = text.architectures
    return dataclasses.replace(
        text,
        model_type=text.model_type.removesuffix("_text"),
        architectures=[causal.replace("CausalLM", "ConditionalGeneration"), causal],
        gguf={},
        unwrap=unwrap,
    )


FAMILY = around(qwen3_5_text.FAMILY)
