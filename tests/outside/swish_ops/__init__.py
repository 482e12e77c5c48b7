"""An example of a package that brings an op of its own, and a kernel for it."""

import jax
import jax.numpy as jnp

import portakern as pk
from swish_ops import kernel


def _call(*shape, columns, **options):
    x, w = (jax.ShapeDtypeStruct(each, jnp.float32) for each in (shape, (shape[-1], columns)))
    return {"x": x, "w": w, **options}


@pk.op(
    axes="(*k),(*k,*n)->(*n)",
    cases=[_call(2, 5, 19, columns=7), _call(33, columns=1, beta=1.702)],
    probes=[_call(1, 64, columns=64), _call(256, 64, columns=64)],
)
def swish_linear(x, w, *, beta=1.0):
    """`swish(x) @ w`, for x [..., K] and w [K, N]."""
    return (x * jax.nn.sigmoid(beta * x)) @ w


pk.register(
    swish_linear,
    platform="cpu",
    name="native",
    forward=kernel.forward,
    backward=kernel.backward,
    options=("beta",),
    supports=kernel.supports,
)
