"""Where in the user's code an equation came from."""

import functools
import os
import re
from collections.abc import Iterable
from typing import Any

import jax

_JAX = os.path.dirname(jax.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# A line in a library of layers would not tell the user which of their calls is meant.
_LAYER_LIBRARY = re.compile(
    r"[/\\](flax[/\\](core|linen|nnx)|chex|einops|equinox|haiku|jaxtyping|keras[/\\]src|optax"
    r"|penzai)[/\\](?!examples)"
)


def line(equations: Iterable[Any]) -> str:
    """`file:line` of the user's innermost frame, for an equation and those that it is nested in."""
    for equation in outside_jax(equations):
        traceback = equation.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if is_users(frame.file_name):
                return f"{frame.file_name}:{frame.line_num}"
    return "unknown"


def outside_jax(equations: Iterable[Any]) -> list[Any]:
    """JAX traces each of its own functions once, so the frames in them are its first caller's."""
    chain = list(equations)
    while any(_calls_jax_function(caller) for caller in chain[1:]):
        del chain[0]
    return chain


def is_jax_function(jaxpr: Any) -> bool:
    return f" at {_JAX}" in (jaxpr.debug_info.func_src_info or "")


def is_derivative(equations: Iterable[Any]) -> bool:
    """Whether `grad` or `jvp` made the equation, or one that it is nested in."""
    return any("jvp(" in str(equation.source_info.name_stack) for equation in equations)


def _calls_jax_function(equation: Any) -> bool:
    if equation.primitive.name not in ("jit", "custom_jvp_call"):
        return False
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return is_jax_function(body.jaxpr)


@functools.cache
def is_users(file: str) -> bool:
    is_standard = os.path.dirname(file) == _STANDARD_LIBRARY
    return not (is_standard or file.startswith((_JAX, _OURS)) or _LAYER_LIBRARY.search(file))
