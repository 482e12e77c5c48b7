"""Ministral: Transformers' name for a Mistral whose config has `layer_types`."""

import dataclasses

from portakern.models.families import mistral

FAMILY = dataclasses.replace(
    mistral.FAMILY, model_type="ministral", architectures=["MinistralForCausalLM"]
)
