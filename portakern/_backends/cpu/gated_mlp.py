"""`gated_mlp` on the CPU."""

import functools
from typing import Any

import jax

from portakern._backends.cpu import library, weights
from portakern.extend import ACTIVATIONS, Kernel, gated_mlp_backward


def _forward(
    x: Any, gate: Any, up: Any, down: Any, *, activation: str, input_format: str | None
) -> Any:
    as_int8 = weights.rounds_inside(input_format, gate, up, down)
    if input_format is not None and not as_int8:
        gates, ups = (weights.product(x, w, input_format) for w in (gate, up))
        hidden = ACTIVATIONS[activation](gates) * ups
        return weights.product(hidden, down, input_format, dtype=x.dtype)
    operands, numbers = weights.pack([gate, up, down])
    out = jax.ShapeDtypeStruct((*x.shape[:-1], down.shape[1]), x.dtype)
    return library.call(
        "gated_mlp", out, x, *operands, weights=numbers, as_int8=as_int8, activation=activation
    )


def _backward(cotangent: Any, saved: Any, *arrays: Any, **options: Any) -> Any:
    # Without `after`, XLA would recompute every layer's hidden values during the forward pass.
    multiply = functools.partial(weights.product, after=[cotangent])
    multiply_back = functools.partial(weights.product, input_format=None, transposed=True)
    return gated_mlp_backward(
        multiply,
        multiply_back,
        cotangent,
        *arrays,
        multiply_rows=weights.weight_gradient,
        **options,
    )


KERNEL = Kernel(
    "gated_mlp",
    name="native",
    forward=_forward,
    backward=_backward,
    options=("activation", "input_format"),
    supports=lambda call: weights.objection(call, call.arrays[0], call.arrays[1:]),
)
