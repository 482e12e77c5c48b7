"""Refuses to differentiate a quantizer.

Codes are integers and carry no gradient. What reaches a weight through its scales alone looks like
a gradient, but touches about one weight a group.
"""

import functools
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero


def _refuse() -> NoReturn:
    raise TypeError(
        "quantize has no gradient in w, because its codes are integers. To hold the weight fixed, "
        "quantize jax.lax.stop_gradient(w). To train it straight through the rounding, multiply "
        "by w + jax.lax.stop_gradient(packed.dequantize() - w), with packed made in that way."
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def without_gradient(w: jax.Array, has_float_leaves: bool) -> jax.Array:
    """`w`. It raises only if a gradient comes back, so a later `stop_gradient` is enough.

    With no float leaves, none would come back and it would read as zero, so that raises at once.
    """
    return w


def _forward(w: Any, has_float_leaves: bool) -> tuple[jax.Array, None]:
    if w.perturbed and not has_float_leaves:
        _refuse()
    return w.value, None


def _backward(has_float_leaves: bool, saved: None, cotangent: Any) -> tuple[None]:
    if not isinstance(cotangent, SymbolicZero):
        _refuse()
    return (None,)


without_gradient.defvjp(_forward, _backward, symbolic_zeros=True)
