"""Quantized weights: their formats, their one layout, and the quantizers."""

from portakern._quant.array import QuantizedArray
from portakern._quant.quantize import quantize
from portakern._quant.unlabelled import restore_unlabelled

__all__ = ["QuantizedArray", "quantize", "restore_unlabelled"]
