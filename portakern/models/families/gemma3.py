"""Gemma 3 with vision, of which only the language model is loaded."""

import dataclasses
from typing import Any

from portakern.models.extend import Config
from portakern.models.families import gemma3_text


def _text_config(config: Config) -> dict[str, Any]:
    text = config.section("text_config")
    return text.values | {
        "model_type": gemma3_text.FAMILY.model_type,
        "eos_token_id": config.get("eos_token_id", text.get("eos_token_id", 1)),
        "tie_word_embeddings": config.flag("tie_word_embeddings", True),
        "final_logit_softcapping": None,  # Transformers applies it only to a model without vision.
    }


FAMILY = dataclasses.replace(
    gemma3_text.FAMILY,
    model_type="gemma3",
    architectures=["Gemma3ForConditionalGeneration", "Gemma3ForCausalLM"],
    gguf={},
    prefixes=("model", "language_model"),
    ignored=r"(^|\.)(vision_tower|multi_modal_projector)\.",
    unwrap=_text_config,
)
