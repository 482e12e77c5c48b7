"""A decoder layer's products, with the norm before them and the residual after them."""

from collections.abc import Sequence
from typing import Any

import jax

from portakern._dispatch import leading_axes
from portakern._ops.decoding.shared import EPSILON, FIELDS, call, check_shape
from portakern._ops.define import op
from portakern._ops.gated_mlp import gated_mlp
from portakern._ops.matmul import check_weight, matmul, multiply_adds, product_kind
from portakern._ops.norms import rms_norm


def _like(x: Any, w: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[1]), x.dtype)


def _check(x: Any, **weights: Any) -> None:
    for name, w in weights.items():
        check_weight(name, w, x.shape[-1], f"the last axis of x {x.shape}")


def _rows(x: Any) -> tuple[str | None, ...]:
    return (*leading_axes(x.ndim - 1), None)


def qkv_projection(
    x: Any, query: Any, key: Any, value: Any, *, implementation: str | None = None, **options: Any
) -> Sequence[jax.Array]:
    """The products of `x` [..., K] and three weights [K, N], whose widths may differ.

    Options:
      norm_scale, epsilon: of an RMS norm of `x`, which comes first. None is no norm.
      biases: one [N] for each weight, in the dtype of `x`, or None.
      input_format: as in `matmul`.
    """
    weights = {"query": query, "key": key, "value": value}
    _check(x, **weights)
    check_shape("norm_scale", options.get("norm_scale"), x.shape[-1:])
    for bias, w in zip(options.get("biases") or (), weights.values(), strict=False):
        check_shape("a bias", bias, w.shape[1:])
    return call(QKV_PROJECTION, implementation, x=x, **weights, **options)


def _qkv_projection(
    x: jax.Array,
    query: Any,
    key: Any,
    value: Any,
    *,
    norm_scale: Any = None,
    epsilon: float = EPSILON,
    biases: Any = None,
    input_format: str | None = None,
) -> list[jax.Array]:
    x = x if norm_scale is None else rms_norm(x, norm_scale, epsilon=epsilon)
    products = [matmul(x, w, input_format=input_format) for w in (query, key, value)]
    return products if biases is None else [y + b for y, b in zip(products, biases, strict=True)]


QKV_PROJECTION = op(
    _qkv_projection,
    name="qkv_projection",
    interface=qkv_projection,
    axes=lambda x, **_: ({"x": _rows(x)}, [_rows(x)] * 3),
    result_types=lambda x, query, key, value, **_: [_like(x, w) for w in (query, key, value)],
    differentiable_options=("norm_scale", "biases"),
    work=lambda x, query, key, value, **_: multiply_adds(x, query, key, value),
    kind=product_kind,
    **FIELDS,
)


def residual_matmul(
    x: Any, w: Any, residual: Any, *, implementation: str | None = None, **options: Any
) -> jax.Array:
    """`residual + (x @ w + bias)`. The residual has the product's shape and dtype.

    Options:
      bias: [N] in the dtype of `x`, or None.
      input_format: as in `matmul`.
    """
    _check(x, w=w)
    check_shape("bias", options.get("bias"), w.shape[1:])
    check_shape("residual", residual, _like(x, w).shape)
    return call(RESIDUAL_MATMUL, implementation, x=x, w=w, residual=residual, **options)[0]


def _residual_matmul(
    x: jax.Array, w: Any, residual: jax.Array, *, bias: Any = None, input_format: str | None = None
) -> jax.Array:
    product = matmul(x, w, input_format=input_format)
    return residual + (product if bias is None else product + bias)


RESIDUAL_MATMUL = op(
    _residual_matmul,
    name="residual_matmul",
    interface=residual_matmul,
    axes=lambda x, **_: ({"x": _rows(x), "residual": _rows(x)}, [_rows(x)]),
    result_types=lambda x, w, **_: [_like(x, w)],
    differentiable_options=("bias",),
    work=lambda x, w, **_: multiply_adds(x, w),
    kind=product_kind,
    **FIELDS,
)


def residual_gated_mlp(
    x: Any,
    gate: Any,
    up: Any,
    down: Any,
    norm_scale: Any,
    *,
    implementation: str | None = None,
    **options: Any,
) -> jax.Array:
    """`x + gated_mlp(rms_norm(x, norm_scale), gate, up, down)`, with those two ops' options."""
    _check(x, gate=gate)
    check_shape("up", up, gate.shape)
    check_shape("down", down, gate.shape[::-1])
    check_shape("norm_scale", norm_scale, x.shape[-1:])
    weights = {"gate": gate, "up": up, "down": down, "norm_scale": norm_scale}
    return call(RESIDUAL_GATED_MLP, implementation, x=x, **weights, **options)[0]


def _residual_gated_mlp(
    x: jax.Array,
    gate: Any,
    up: Any,
    down: Any,
    norm_scale: jax.Array,
    *,
    epsilon: float = EPSILON,
    activation: str = "silu",
    input_format: str | None = None,
) -> jax.Array:
    normed = rms_norm(x, norm_scale, epsilon=epsilon)
    return x + gated_mlp(normed, gate, up, down, activation=activation, input_format=input_format)


RESIDUAL_GATED_MLP = op(
    _residual_gated_mlp,
    name="residual_gated_mlp",
    interface=residual_gated_mlp,
    axes=lambda x, **_: ({"x": _rows(x)}, [_rows(x)]),
    result_types=lambda x, down, **_: [_like(x, down)],
    work=lambda x, gate, up, down, **_: multiply_adds(x, gate, up, down),
    kind=product_kind,
    **FIELDS,
)
