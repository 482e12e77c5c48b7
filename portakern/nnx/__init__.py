"""Flax NNX layers on portakern's kernels, and tools that move an existing model onto them."""

from portakern import _flax  # noqa: F401
from portakern.nnx._accelerate import accelerate
from portakern.nnx._attention import MultiHeadAttention, attention_fn
from portakern.nnx._embed import Embed
from portakern.nnx._linear import Linear
from portakern.nnx._lora import add_lora, merge_lora
from portakern.nnx._mlp import GatedMLP
from portakern.nnx._moe import MoE
from portakern.nnx._norms import LayerNorm, RMSNorm
from portakern.nnx._quantize import quantize

__all__ = [
    "Embed",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "MoE",
    "MultiHeadAttention",
    "RMSNorm",
    "accelerate",
    "add_lora",
    "attention_fn",
    "merge_lora",
    "quantize",
]
