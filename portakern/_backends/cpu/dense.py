"""`conv` and `mlp` on the CPU, in float32."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cpu import library, weights
from portakern._backends.cpu.windows import _Windows
from portakern.extend import Call, Kernel


def _as_rows(array: jax.Array) -> jax.Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def weight_gradient(x: jax.Array, cotangent: jax.Array) -> jax.Array:
    """`x.T @ cotangent` over all the rows. XLA would first copy one of them, transposed."""
    out = _floats(x.shape[-1], cotangent.shape[-1])
    return library.call("weight_gradient", out, _as_rows(x), _as_rows(cotangent))


def _convolve(x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
    windows = _Windows(w.shape[:-2], **options)
    out = _floats(*windows.result(x).shape[:-1], w.shape[-1])
    return windows.call("conv", out, x, _as_rows(w))


def _convolve_backward(
    cotangent: jax.Array, saved: Any, x: jax.Array, w: jax.Array, **options: Any
) -> tuple[jax.Array, jax.Array]:
    windows, taps = _Windows(w.shape[:-2], **options), _as_rows(w)
    d_w = windows.call("conv_weight_gradient", taps, x, cotangent)
    return windows.call("conv_input_gradient", x, taps, cotangent), d_w.reshape(w.shape)


def _mlp(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    down: jax.Array,
    *,
    activation: str,
    return_hidden: bool,
) -> Any:
    rows = _as_rows(x)
    kept = _floats(rows.shape[0] if return_hidden else 0, len(bias))
    types = _floats(rows.shape[0], down.shape[1]), kept
    results = library.call("mlp", types, rows, up, bias, down, activation=activation)
    out, *hidden = (r.reshape(*x.shape[:-1], r.shape[1]) for r in results[: 1 + return_hidden])
    return (out, *hidden) if return_hidden else out


def _mlp_backward(
    cotangent: jax.Array,
    saved: tuple[jax.Array, jax.Array],
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    down: jax.Array,
    *,
    activation: str,
    return_hidden: bool,
) -> tuple[jax.Array, ...]:
    """In separate calls, so that XLA drops those that are not needed."""
    known = hidden, _ = _as_rows(saved[1]), _as_rows(cotangent)
    d_down = library.call("mlp_down_gradient", _floats(*down.shape), *known, activation=activation)
    d_hidden = library.call(
        "mlp_hidden_gradient", _floats(*hidden.shape), *known, down, activation=activation
    )
    d_x = weights.product(d_hidden, up, None, transposed=True).reshape(x.shape)
    return d_x, weight_gradient(x, d_hidden), d_hidden.sum(0), d_down


def _objection(call: Call) -> str | None:
    if others := [array.dtype for array in call.arrays if array.dtype != jnp.float32]:
        return f"it takes float32, not {others[0]}"
    return weights.objection(call, call.arrays[0], call.arrays[1:])


def _convolution_objection(call: Call) -> str | None:
    return _objection(call) or _Windows(call.arrays[1].shape[:-2], **call.options).objection()


KERNELS = [
    Kernel(
        "conv",
        name="native",
        forward=_convolve,
        backward=_convolve_backward,
        options=("strides", "padding", "dilation"),
        supports=_convolution_objection,
    ),
    Kernel(
        "mlp",
        name="native",
        forward=_mlp,
        backward=_mlp_backward,
        options=("activation", "return_hidden"),
        supports=_objection,
    ),
]
