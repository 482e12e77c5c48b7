"""Rounds activations as `input_format` asks."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

# The largest level of each format, and how a value rounds to one.
_INPUT_FORMATS = {
    "int8": (127.0, jnp.round),
    "fp8": (448.0, lambda x: round_to_e4m3(x)),
}


def check_input_format(name: Any) -> None:
    if name is not None and (not isinstance(name, str) or name not in _INPUT_FORMATS):
        raise ValueError(
            f"input_format must be None or one of {', '.join(_INPUT_FORMATS)}; got {name!r}."
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def round_input(x: jax.Array, name: str, group_size: int) -> jax.Array:
    """Rounds each group along the last axis to the levels that its largest magnitude spans."""
    largest, round_to_level = _INPUT_FORMATS[name]
    size = x.shape[-1]
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -size % group_size)])
    groups = padded.reshape(*x.shape[:-1], -(-size // group_size), group_size)
    extreme = jnp.abs(groups).max(-1, keepdims=True)
    levels = round_to_level(groups / jnp.where(extreme == 0, 1, extreme) * largest)
    return (levels * (extreme / largest)).reshape(padded.shape)[..., :size]


@round_input.defjvp
def _straight_through(name: str, group_size: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    return round_input(primals[0], name, group_size), tangents[0]


def round_to_e4m3(x: jax.Array) -> jax.Array:
    # By arithmetic: XLA may drop a cast down and up again, and not every device has the type.
    smallest_normal, smallest_step = 2.0**-6, 2.0**-9
    subnormal = jnp.round(x / smallest_step) * smallest_step
    return jnp.where(jnp.abs(x) < smallest_normal, subnormal, jax.lax.reduce_precision(x, 8, 3))
