"""An MLP that is not gated, for `pk.accelerate`. It is not exported."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch, leading_axes
from portakern._ops.define import op
from portakern._ops.gated_mlp import ACTIVATIONS


@functools.partial(jax.jit, static_argnames=("activation", "implementation"), inline=True)
def mlp(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    down: jax.Array,
    *,
    activation: str = "gelu",
    implementation: str | None = None,
) -> jax.Array:
    """`activation(x @ up + bias) @ down`, all of one dtype. `x` has rows, along any axes."""
    return dispatch(MLP, implementation, x=x, up=up, bias=bias, down=down, activation=activation)[0]


def _mlp(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    down: jax.Array,
    *,
    activation: str = "gelu",
    return_hidden: bool = False,
) -> Any:
    """The residual is the activation's input, from which a kernel gets its value and its slope."""
    hidden = x @ up + jnp.broadcast_to(bias, (*x.shape[:-1], len(bias)))
    out = ACTIVATIONS[activation](hidden) @ down
    return (out, hidden) if return_hidden else out


def _result_types(
    x: jax.Array, down: jax.Array, return_hidden: bool, **_: Any
) -> list[jax.ShapeDtypeStruct]:
    widths = down.shape[::-1][: 1 + return_hidden]
    return [jax.ShapeDtypeStruct((*x.shape[:-1], width), x.dtype) for width in widths]


def _axes(x: jax.Array, return_hidden: bool, **_: Any) -> Any:
    leading = leading_axes(x.ndim - 1)
    weights = {"up": (None, "hidden"), "bias": ("hidden",), "down": ("hidden", None)}
    results = [(*leading, None), (*leading, "hidden")]
    return {"x": (*leading, None), **weights}, results[: 1 + return_hidden]


MLP = op(
    _mlp,
    name="mlp",
    interface=mlp,
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    result_types=_result_types,
    residual_option="return_hidden",
)
