"""A dense layer, and an MLP that is not gated, for `pk.accelerate`. They are not exported.

The portable forms call `matmul`, so a platform with no kernel for them loses nothing.
"""

import functools
from collections.abc import Collection
from typing import Any

import jax

from portakern._dispatch import dispatch, leading_axes
from portakern._ops import gated_mlp
from portakern._ops.define import op
from portakern._ops.matmul import matmul, matmul_transposed, multiply_adds
from portakern._ops.matmul.inner import InnerProduct
from portakern._ops.matmul.kept import keeping_bfloat16

ACTIVATIONS = gated_mlp.ACTIVATIONS | {"identity": lambda x: x}
_jit = functools.partial(
    jax.jit, static_argnames=("activation", "transposed", "implementation"), inline=True
)


@_jit
def dense(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    *,
    activation: str = "identity",
    transposed: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`activation(x @ up + bias)`, all of one dtype. A `transposed` weight is [outputs, inputs]."""
    options = {"activation": activation, "transposed": transposed}
    return dispatch(DENSE, implementation, x=x, up=up, bias=bias, **options)[0]


@_jit
def mlp(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    down: jax.Array,
    *,
    activation: str = "gelu",
    transposed: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`dense(x, up, bias) @ down`. `transposed` is said of both weights."""
    options = {"activation": activation, "transposed": transposed}
    return dispatch(MLP, implementation, x=x, up=up, bias=bias, down=down, **options)[0]


def rounded_dense(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    *,
    activation: str,
    transposed: bool,
    compute_format: str,
) -> jax.Array:
    """As `dense`. Autodiff would keep several float32 arrays for the activation's slope."""
    multiply = matmul_transposed if transposed else matmul
    hidden = multiply(x, up, compute_format=compute_format) + bias
    return hidden if activation == "identity" else keeping_bfloat16(ACTIVATIONS[activation], hidden)


def _dense(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    *,
    activation: str = "identity",
    transposed: bool = False,
    return_hidden: bool = False,
) -> Any:
    """The residual is the activation's input, from which a kernel gets its value and its slope."""
    hidden = (matmul_transposed if transposed else matmul)(x, up) + bias
    out = ACTIVATIONS[activation](hidden)
    return (out, hidden) if _keeps_hidden(activation, return_hidden) else out


def _mlp(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    down: jax.Array,
    *,
    activation: str = "gelu",
    transposed: bool = False,
    return_hidden: bool = False,
) -> Any:
    hidden = _dense(x, up, bias, transposed=transposed)
    out = (matmul_transposed if transposed else matmul)(ACTIVATIONS[activation](hidden), down)
    return (out, hidden) if return_hidden else out


def _backward(
    cotangent: jax.Array,
    saved: tuple[jax.Array, ...],
    wanted: Collection[str],
    x: jax.Array,
    up: jax.Array,
    activation: str,
    transposed: bool,
    down: jax.Array | None = None,
    **_: Any,
) -> dict[str, jax.Array]:
    """From the residual, where autodiff would compute the first product again."""
    found, (values, pull_back) = {}, jax.vjp(ACTIVATIONS[activation], saved[-1])
    if down is not None:
        second = InnerProduct(values, down, x.dtype, transposed=transposed)
        last = second.gradients(cotangent, saved[0], ("x", "w"))
        cotangent, found["down"] = last["x"].astype(x.dtype), last["w"]
    (d_hidden,) = pull_back(cotangent)
    first = InnerProduct(x, up, x.dtype, transposed=transposed)
    both = first.gradients(d_hidden, saved[-1], ("x", "w"))
    d_bias = d_hidden.sum(tuple(range(x.ndim - 1)))
    return found | {"x": both["x"].astype(x.dtype), "up": both["w"], "bias": d_bias}


def _keeps_hidden(activation: str, return_hidden: bool, **_: Any) -> bool:
    return return_hidden and activation != "identity"


def _result_types(
    x: jax.Array, bias: jax.Array, transposed: bool, down: jax.Array | None = None, **options: Any
) -> list[jax.ShapeDtypeStruct]:
    widths = [len(bias) if down is None else down.shape[not transposed]]
    widths += [len(bias)] * _keeps_hidden(**options)
    return [jax.ShapeDtypeStruct((*x.shape[:-1], width), x.dtype) for width in widths]


def _axes(x: jax.Array, transposed: bool, down: jax.Array | None = None, **options: Any) -> Any:
    leading, order = leading_axes(x.ndim - 1), -1 if transposed else 1
    weights = {"up": (None, "hidden")[::order], "down": ("hidden", None)[::order]}
    results = [(*leading, "hidden" if down is None else None)]
    results += [(*leading, "hidden")] * _keeps_hidden(**options)
    return {"x": (*leading, None), "bias": ("hidden",), **weights}, results


_FIELDS: dict[str, Any] = {
    "axes": _axes,
    "cases": f"{__name__}.cases:CASES",
    "probes": f"{__name__}.probes:probes",
    "result_types": _result_types,
    "residual_option": "return_hidden",
    "backward": _backward,
    "work": lambda x, up, down=None, **_: multiply_adds(x, up, down),
    "composite": True,
    "saves_products": True,
}
DENSE = op(_dense, name="dense_layer", interface=dense, **_FIELDS)
MLP = op(_mlp, name="ungated_mlp", interface=mlp, **_FIELDS)
