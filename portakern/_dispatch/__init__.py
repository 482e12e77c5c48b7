"""Chooses each op's kernel when the program is lowered, under every JAX transformation."""

from portakern._dispatch.explain import explain
from portakern._dispatch.op import Axes, Call, Op, leading_axes
from portakern._dispatch.primitives import dispatch
from portakern._dispatch.registry import register, use
from portakern._dispatch.site import assume_chips
from portakern._dispatch.sizes import BlockSize

__all__ = [
    "Axes",
    "BlockSize",
    "Call",
    "Op",
    "assume_chips",
    "dispatch",
    "explain",
    "leading_axes",
    "register",
    "use",
]
