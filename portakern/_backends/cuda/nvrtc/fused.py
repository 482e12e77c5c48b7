"""A decoder layer's products, with the norm before them and the residual after them."""

from typing import Any

import jax

from portakern._backends.cuda import limits
from portakern._backends.cuda.nvrtc.matmul import as_rows, kernel, objection, shaped_like
from portakern._backends.cuda.nvrtc.product import Norm, Product
from portakern.extend import Call


def _objection(call: Call, weights: Any, norm_scale: Any = None) -> str | None:
    if reason := objection(call, weights):
        return reason
    if any(w.rotation is not None or w.row_order is not None for w in weights):
        return "it fuses no rotation or row order"
    if norm_scale is not None and norm_scale.dtype.name not in (*limits.HALVES, "float32"):
        return f"it takes no norm of {norm_scale.dtype}"
    return None


def _qkv_projection(
    x: jax.Array, *weights: Any, norm_scale: Any, epsilon: float, biases: Any, **settings: Any
) -> list[jax.Array]:
    norm = None if norm_scale is None else Norm(norm_scale, epsilon)
    results = Product(**settings).launch(as_rows(x), weights, norm=norm, biases=biases or ())
    return [shaped_like(x, result) for result in results]


def _residual_matmul(x: Any, w: Any, residual: Any, *, bias: Any, **settings: Any) -> jax.Array:
    (out,) = Product(**settings).launch(as_rows(x), [w], biases=[bias], residual=as_rows(residual))
    return shaped_like(x, out)


def _residual_gated_mlp(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    scale: Any,
    *,
    epsilon: float,
    activation: str,
    **rest: Any,
) -> jax.Array:
    rows, norm = as_rows(x), Norm(scale, epsilon)
    out = Product(**rest).gated(rows, gate, up, down, activation, norm=norm, residual=rows)
    return shaped_like(x, out)


KERNELS = (
    kernel(
        "qkv_projection",
        forward=_qkv_projection,
        options=("norm_scale", "epsilon", "biases"),
        supports=lambda call: _objection(call, call.arrays[1:], call.options["norm_scale"]),
    ),
    kernel(
        "residual_matmul",
        forward=_residual_matmul,
        options=("bias",),
        supports=lambda call: _objection(call, call.arrays[1:2]),
    ),
    kernel(
        "residual_gated_mlp",
        forward=_residual_gated_mlp,
        options=("epsilon", "activation"),
        supports=lambda call: _objection(call, call.arrays[1:4], call.arrays[4]),
    ),
)
