"""Group normalisation, and for `pk.accelerate` batch norm, which is not exported."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._ops import arguments as check
from portakern._ops.define import op

_EPSILON = 1e-6
_ACTIVATIONS = {None: lambda y: y, "relu": jax.nn.relu, "relu6": jax.nn.relu6}


def group_norm(
    x: ArrayLike,
    groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = _EPSILON,
    implementation: str | None = None,
) -> jax.Array:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, for each example's groups of channels.

    >>> x = jnp.array([[[0.0, 10.0], [4.0, 30.0]]])
    >>> pk.group_norm(x, 2, epsilon=0.0).round(3).tolist()
    [[[-1.0, -1.0], [1.0, 1.0]]]

    Args:
      x: floats [B, *space, C]. The result has its shape and dtype.
      groups: how many runs of neighbouring channels there are. The mean and the variance are those
        of one such run over all of `space`. C groups give instance norm.
      scale: floats [C], or None.
      bias: floats [C], or None.
      epsilon: added to the variance, which is taken about the mean.
      implementation: the kernel that must run, or None for the best one.
    """
    if not check.is_integer(groups) or groups < 1:
        raise ValueError(f"groups must be a positive Python integer, got {groups!r}.")
    return _checked(
        check.as_name("implementation", implementation),
        int(groups),
        check.as_number("epsilon", epsilon, minimum=0),
        check.as_array("x", x),
        scale=check.as_optional_array("scale", scale),
        bias=check.as_optional_array("bias", bias),
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _checked(
    implementation: str | None, groups: int, epsilon: float, x: jax.Array, **weights: Any
) -> jax.Array:
    check.check_float("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape [B, *space, C], got {x.shape}.")
    if x.shape[-1] % groups != 0:
        raise ValueError(
            f"groups is {groups}, which does not divide the {x.shape[-1]} channels of x {x.shape}, "
            "laid out as [B, *space, C]."
        )
    check.check_feature_weights(x, weights)
    return dispatch(GROUP_NORM, implementation, x=x, groups=groups, epsilon=epsilon, **weights)[0]


@functools.partial(
    jax.jit, static_argnames=("epsilon", "activation", "implementation"), inline=True
)
def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = _EPSILON,
    activation: str | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Normalises each channel of `x` [..., C] over all other axes, then takes "relu" or "relu6".

    It also returns [2, C]: the means, then the variances.
    """
    options = {"scale": scale, "bias": bias, "epsilon": epsilon, "activation": activation}
    y, statistics = dispatch(BATCH_NORM, implementation, x=x, **options)
    return y, statistics


def _group_norm(
    x: jax.Array, *, groups: int = 1, scale: Any = None, bias: Any = None, epsilon: float = _EPSILON
) -> jax.Array:
    if 0 in x.shape:
        return x
    space, size = tuple(range(1, x.ndim - 1)), x.shape[-1] // groups

    def by_group(channels: jax.Array) -> jax.Array:
        means = channels.reshape(x.shape[0], groups, size).mean(-1)
        return jnp.expand_dims(jnp.repeat(means, size, -1), space)

    y = x.astype(check.accumulator(x))
    # The first pixel is a cheap estimate of the mean. Without it, the rounding of a large mean
    # swamps a small spread.
    y -= jax.lax.stop_gradient(by_group(y[:, *[0] * len(space)]))
    # Space comes first: a sum whose innermost axis is a short group is several times as slow.
    y -= by_group(y.mean(space))
    return _scaled(y, by_group(jnp.square(y).mean(space)), scale, bias, epsilon).astype(x.dtype)


def _batch_norm(
    x: jax.Array,
    *,
    scale: Any = None,
    bias: Any = None,
    epsilon: float = _EPSILON,
    activation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Both moments come from one pass, as in the Flax layer that this most often replaces."""
    y, over = x.astype(check.accumulator(x)), tuple(range(x.ndim - 1))
    estimate = jax.lax.stop_gradient(y[(0,) * len(over)])
    y -= estimate
    rest = y.mean(over)
    variance = jnp.maximum(jnp.square(y).mean(over) - jnp.square(rest), 0)
    y = _ACTIVATIONS[activation](_scaled(y - rest, variance, scale, bias, epsilon))
    return y.astype(x.dtype), jnp.stack([estimate + rest, variance])


def _scaled(y: jax.Array, variance: jax.Array, scale: Any, bias: Any, epsilon: float) -> jax.Array:
    gain = jax.lax.rsqrt(variance + epsilon)
    y *= gain if scale is None else gain * scale.astype(y.dtype)
    return y if bias is None else y + bias.astype(y.dtype)


def _group_axes(x: jax.Array, **_: Any) -> Any:
    names = (BATCH, *[None] * (x.ndim - 1))
    return {"x": names}, [names]


def _batch_axes(x: jax.Array, **_: Any) -> Any:
    names = (*[None] * (x.ndim - 1), "channels")
    return {"x": names, "scale": names[-1:], "bias": names[-1:]}, [names, names[-2:]]


def _batch_types(x: jax.Array, **_: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    statistics = jax.ShapeDtypeStruct((2, x.shape[-1]), check.accumulator(x))
    return jax.ShapeDtypeStruct(x.shape, x.dtype), statistics


_SHARED: dict[str, Any] = {
    "cases": f"{__name__}.cases:CASES",
    "probes": f"{__name__}.probes:probes",
    "differentiable_options": ("scale", "bias"),
}
GROUP_NORM = op(
    _group_norm,
    name="group_norm",
    interface=group_norm,
    axes=_group_axes,
    result_types=lambda x, **_: [jax.ShapeDtypeStruct(x.shape, x.dtype)],
    **_SHARED,
)
BATCH_NORM = op(
    _batch_norm,
    name="batch_norm",
    interface=batch_norm,
    axes=_batch_axes,
    result_types=_batch_types,
    auto_sharding_objection="XLA can sum the statistics over a sharded batch",
    **_SHARED,
)
