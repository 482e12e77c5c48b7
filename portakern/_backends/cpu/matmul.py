"""`matmul` on the CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cpu import weights
from portakern.extend import Call, Kernel, QuantizedArray, Rounding, Slower

_MANY_ROWS, _TINY_WEIGHT, _WIDE = 4096, 4096, 16


def _forward(
    x: Any, w: Any, *, input_format: str | None, transposed: bool, compute_format: str | None
) -> Any:
    own, _, _ = weights.roundings(compute_format, w, transposed)
    return weights.product(x, w, input_format, dtype=x.dtype, transposed=transposed, rounding=own)


def _backward(
    cotangent: Any,
    saved: Any,
    x: Any,
    w: Any,
    *,
    input_format: str | None,
    transposed: bool,
    compute_format: str | None,
) -> Any:
    _, of_x, of_w = weights.roundings(compute_format, w, transposed)
    d_x = weights.product(
        cotangent, w, None, dtype=x.dtype, transposed=not transposed, rounding=of_x
    )
    if isinstance(w, QuantizedArray):
        return d_x, None
    if of_w:
        sides = (cotangent, x) if transposed else (x, cotangent)
        return d_x, weights.sum_over_rows(*sides, w.dtype, of_w)
    return d_x, weights.weight_gradient(x, cotangent, w, input_format, transposed)


def _objection(call: Call) -> str | None:
    x, w = call.arrays
    if reason := weights.objection(call, x, [w]):
        return reason
    rows = math.prod(x.shape[:-1])
    if not isinstance(w, QuantizedArray) and x.dtype == "float32" and min(w.shape) >= _WIDE:
        return None
    # The kernel passes other rows through a scratch buffer, which is then most of the work.
    many = isinstance(rows, int) and rows >= _MANY_ROWS
    rounds = call.options["input_format"] or call.options["compute_format"]
    if many and math.prod(w.shape) <= _TINY_WEIGHT and not rounds:
        return Slower("XLA is faster for thousands of rows by a tiny weight")
    return None


def _kept_forward(
    levels: jax.Array,
    w: jax.Array,
    *,
    scales: jax.Array | None,
    transposed: bool,
    dtype: str,
    **_: str,
) -> jax.Array:
    x = levels if scales is None else levels * scales
    return weights.product(x, w, None, dtype=dtype, transposed=transposed)


def _kept_backward(
    cotangent: jax.Array,
    saved: tuple[jax.Array, ...],
    levels: jax.Array,
    w: jax.Array,
    *,
    scales: jax.Array | None,
    compute_format: str,
    transposed: bool,
    dtype: str,
) -> tuple[None, jax.Array]:
    rounding = Rounding.of_weight_gradient(compute_format)
    d_w = weights.sum_over_rows(levels, cotangent, jnp.float32, rounding)
    d_w = d_w if scales is None else d_w * scales[:, None]
    return None, (d_w.T if transposed else d_w).astype(w.dtype)


def _kept_objection(call: Call) -> str | None:
    result = jax.ShapeDtypeStruct((), call.options["dtype"])
    return weights.objection(call, result, call.arrays[1:])


KERNELS = [
    Kernel(
        "matmul",
        name="native",
        forward=_forward,
        backward=_backward,
        options=("input_format", "transposed", "compute_format"),
        supports=_objection,
    ),
    Kernel(
        "kept_matmul",
        name="native",
        forward=_kept_forward,
        backward=_kept_backward,
        options=("scales", "compute_format", "transposed", "dtype"),
        supports=_kept_objection,
    ),
]
