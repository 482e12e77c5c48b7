"""Evaluates a rewritten function with quantized weights, each handed to an op as it is stored."""
