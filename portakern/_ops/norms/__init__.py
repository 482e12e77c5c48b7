"""RMS and layer normalisation over the last axis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import Op, dispatch, leading_axes
from portakern._ops import arguments as check
from portakern._ops.define import op

_EPSILON = 1e-6


def rms_norm(
    x: Any, scale: Any = None, *, epsilon: float = _EPSILON, implementation: str | None = None
) -> jax.Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale` over the last axis.

    >>> pk.rms_norm(jnp.full((1, 2), 8000.0, jnp.float16)).tolist()
    [[1.0, 1.0]]

    Args:
      x: floats [..., D]. The result has its shape and dtype.
      scale: floats [D], or None.
      epsilon: added to the mean square.
      implementation: the kernel that must run, or None for the best one.
    """
    return _call(RMS_NORM, implementation, epsilon, x, scale=scale)


def layer_norm(
    x: Any,
    scale: Any = None,
    bias: Any = None,
    *,
    epsilon: float = _EPSILON,
    implementation: str | None = None,
) -> jax.Array:
    """`(x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias` over the last axis.

    >>> pk.layer_norm(jnp.array([100.0, 104.0]), epsilon=0.0).tolist()
    [-1.0, 1.0]

    Args:
      x: floats [..., D]. The result has its shape and dtype.
      scale: floats [D], or None.
      bias: floats [D], or None.
      epsilon: added to the variance, which is taken about the mean.
      implementation: the kernel that must run, or None for the best one.
    """
    return _call(LAYER_NORM, implementation, epsilon, x, scale=scale, bias=bias)


def with_traced_epsilon(norm: Op, epsilon: jax.Array, x: jax.Array, **weights: Any) -> jax.Array:
    """For checked arguments. The scalar has an option of its own, since kernels expect a number."""
    return dispatch(norm, None, x=x, traced_epsilon=epsilon, **weights)[0]


def _call(norm: Op, implementation: Any, epsilon: Any, x: Any, **weights: Any) -> jax.Array:
    return _checked(
        norm,
        check.as_name("implementation", implementation),
        check.as_number("epsilon", epsilon, minimum=0),
        check.as_array("x", x),
        {name: check.as_optional_array(name, weight) for name, weight in weights.items()},
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _checked(
    norm: Op, implementation: str | None, epsilon: float, x: Any, weights: dict[str, Any]
) -> jax.Array:
    check.check_float("x", x)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., D], got a scalar.")
    check.check_feature_weights(x, weights)
    return dispatch(norm, implementation, x=x, epsilon=epsilon, **weights)[0]


def _rms_norm(
    x: jax.Array, *, scale: Any = None, epsilon: float = _EPSILON, traced_epsilon: Any = None
) -> jax.Array:
    return _scaled(x.astype(check.accumulator(x)), scale, None, epsilon, traced_epsilon).astype(
        x.dtype
    )


def _layer_norm(
    x: jax.Array,
    *,
    scale: Any = None,
    bias: Any = None,
    epsilon: float = _EPSILON,
    traced_epsilon: Any = None,
) -> jax.Array:
    y = x.astype(check.accumulator(x))
    # The first element is a cheap estimate of the mean. Without it, the rounding of a large mean
    # swamps a small spread.
    y = y - jax.lax.stop_gradient(y[..., :1])
    return _scaled(y - y.mean(-1, keepdims=True), scale, bias, epsilon, traced_epsilon).astype(
        x.dtype
    )


def _scaled(y: jax.Array, scale: Any, bias: Any, epsilon: float, traced: Any) -> jax.Array:
    added = epsilon if traced is None else traced.astype(y.dtype)
    y = y * jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + added)
    if scale is not None:
        y = y * scale.astype(y.dtype)
    if bias is not None:
        y = y + bias.astype(y.dtype)
    return y


def _axes(x: Any, **_: Any) -> Any:
    names = (*leading_axes(x.ndim - 1), None)
    return {"x": names}, [names]


_SHARED: dict[str, Any] = {
    "axes": _axes,
    "cases": f"{__name__}.cases:CASES",
    "probes": f"{__name__}.probes:probes",
    "result_types": lambda x, **_: [jax.ShapeDtypeStruct(x.shape, x.dtype)],
    "differentiable_options": ("scale", "bias"),
    "stand_in": lambda **_: {"traced_epsilon": _EPSILON},
}
RMS_NORM = op(_rms_norm, name="rms_norm", interface=rms_norm, **_SHARED)
LAYER_NORM = op(_layer_norm, name="layer_norm", interface=layer_norm, **_SHARED)
