"""Finds the weights of any function, and how each is folded, calibrated and quantized."""

from portakern._quantize_weights.quantize import quantize_weights

__all__ = ["quantize_weights"]
