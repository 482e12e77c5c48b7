"""Qwen3.5-MoE as it is published, with a vision tower. Only its language model is loaded."""

from portakern.models.families import qwen3_5, qwen3_5_moe_text

FAMILY = qwen3_5.around(qwen3_5_moe_text.FAMILY)
