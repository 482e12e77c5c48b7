"""Flax NNX layers on portakern's kernels, and tools that move an existing model onto them."""

from portakern.nnx._embed import Embed
from portakern.nnx._linear import Linear
from portakern.nnx._mlp import GatedMLP
from portakern.nnx._norms import LayerNorm, RMSNorm

__all__ = ["Embed", "GatedMLP", "LayerNorm", "Linear", "RMSNorm"]
