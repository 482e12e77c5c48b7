"""Quantized weights in any function: how each is folded, calibrated, and handed to the ops."""
