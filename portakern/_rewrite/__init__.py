"""Rewrites any JAX function onto the ops, by way of its jaxpr."""

from portakern._rewrite.accelerate import accelerate

__all__ = ["accelerate"]
