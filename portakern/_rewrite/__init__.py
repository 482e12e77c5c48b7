"""Rewrites any JAX function onto the ops, by way of its jaxpr."""

from portakern._rewrite.accelerate import accelerate
from portakern._rewrite.weights.quantize import quantize_weights

__all__ = ["accelerate", "quantize_weights"]
