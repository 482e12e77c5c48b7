"""Rotary position embedding."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._ops import arguments as check
from portakern._ops.define import op
from portakern._ops.rope_scaling import Scaling, frequencies

_BASE = 10_000.0


def rope(
    x: Any,
    positions: Any,
    *,
    base: float = _BASE,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    scaling: Mapping[str, Any] | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Rotates pairs of features by angles that grow with the position.

    >>> pk.rope(jnp.ones((2, 5, 4, 8)), jnp.arange(5)).shape
    (2, 5, 4, 8)

    Args:
      x: floats [B, T, N, H]. The result has its shape and dtype.
      positions: [T] or [B, T]. For integers, the angles stay accurate at any position.
      base: pair `i` turns by `base ** (-2 * i / rotary_dim)` radians a position.
      interleaved: pair neighbours, instead of feature `i` with `i + rotary_dim / 2`.
      rotary_dim: rotate only this many leading features. None is all of them.
      scaling: a mapping with the keys of Transformers' `rope_parameters`, whose `rope_type` is
        "default", "linear", "llama3" or "yarn". Its `rope_theta` and `partial_rotary_factor` stand
        in for `base` and `rotary_dim`.
      implementation: the kernel that must run, or None for the best one.
    """
    base = check.as_number("base", base, minimum=1, strict=True)
    checked = None if scaling is None else Scaling(scaling)
    if checked is not None and "rope_theta" in checked:
        if base not in (_BASE, checked["rope_theta"]):
            raise ValueError(
                f"base is {base:g} but scaling['rope_theta'] is {checked['rope_theta']:g}; "
                "give only one of them."
            )
        base = check.as_number(
            "scaling['rope_theta']", checked["rope_theta"], minimum=1, strict=True
        )
    if rotary_dim is not None and not check.is_integer(rotary_dim):
        raise ValueError(f"rotary_dim must be an even integer or None, got {rotary_dim!r}.")
    positions = check.as_array("positions", positions)
    if check.would_wrap(positions):
        raise ValueError(
            f"positions must fit in 32 bits unless jax_enable_x64 is on, got {positions.min()} to "
            f"{positions.max()}."
        )
    return _checked(
        check.as_array("x", x),
        positions,
        base,
        check.as_flag("interleaved", interleaved),
        None if rotary_dim is None else int(rotary_dim),
        checked,
        check.as_name("implementation", implementation),
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6), inline=True)
def _checked(
    x: Any,
    positions: Any,
    base: float,
    interleaved: bool,
    rotary_dim: int | None,
    scaling: Scaling | None,
    implementation: str | None,
) -> jax.Array:
    check.check_float("x", x)
    if x.ndim != 4:
        raise ValueError(f"x must be (batch, length, heads, head_dim), got shape {x.shape}.")
    batch, length, _, head_dim = x.shape
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        check.check_float("positions", positions)
    if positions.shape not in ((length,), (1, length), (batch, length)):
        raise ValueError(
            f"positions must have shape ({length},) or ({batch}, {length}) to match x {x.shape}, "
            f"got {positions.shape}."
        )
    if rotary_dim is None:
        rotary_dim = int(head_dim * dict(scaling or ()).get("partial_rotary_factor", 1))
    if rotary_dim % 2 or not 0 <= rotary_dim <= head_dim:
        raise ValueError(
            f"rotary_dim must be even and at most the head size, {head_dim}; got {rotary_dim}. "
            "It defaults to the head size."
        )
    if scaling is not None and scaling["rope_type"] == "default":
        scaling = None
    return dispatch(
        ROPE,
        implementation,
        {"rotary_dim": head_dim},
        x=x,
        positions=positions,
        base=base,
        interleaved=interleaved,
        rotary_dim=rotary_dim,
        scaling=scaling,
    )[0]


def _portable(
    x: jax.Array,
    positions: jax.Array,
    *,
    base: float = _BASE,
    interleaved: bool = False,
    rotary_dim: Any = None,
    scaling: Scaling | None = None,
) -> jax.Array:
    return rotate_pairs(x, positions, *frequencies(base, rotary_dim, scaling), interleaved)


def rotate_pairs(
    x: jax.Array, positions: Any, radians: np.ndarray, magnitude: float, interleaved: bool = False
) -> jax.Array:
    """Turns each of the leading pairs by its `radians` a position, and scales it."""
    dtype, rotary_dim = check.accumulator(x), 2 * len(radians)
    angles = _angles(positions[..., None, None], radians, dtype)
    # XLA takes sines for cheap, and would compute them again for each head and layer. It keeps a
    # quotient, provided that it cannot see that the divisor is 1.
    one = angles * 0 + 1
    cos, sin = magnitude * jnp.cos(angles) / one, magnitude * jnp.sin(angles) / one

    rotated = x[..., :rotary_dim].astype(dtype)
    if interleaved:
        first, second = rotated[..., 0::2], rotated[..., 1::2]
    else:
        first, second = jnp.split(rotated, 2, axis=-1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    rotated = jnp.stack(halves, axis=-1 if interleaved else -2).reshape(rotated.shape)
    return jnp.concatenate([rotated.astype(x.dtype), x[..., rotary_dim:]], axis=-1)


def _angles(positions: jax.Array, radians: np.ndarray, dtype: Any) -> jax.Array:
    if dtype == jnp.float64 or not jnp.issubdtype(positions.dtype, jnp.integer):
        return positions.astype(dtype) * radians.astype(dtype)
    # A float32 product is off by 0.004 radians at position 100,000. In units of 2^-32 of a turn,
    # an integer product wraps at whole turns and loses nothing.
    fraction, whole = np.modf(radians / math.tau % 1 * 2.0**32)
    wrapped = positions.astype(jnp.int32) * whole.astype(np.uint32).view(np.int32)
    units = wrapped.astype(dtype) + positions.astype(dtype) * fraction.astype(dtype)
    return units * (math.tau / 2.0**32)


def _axes(x: Any, positions: Any, **_: Any) -> Any:
    names = (BATCH, "length", "heads", None)
    leading = (BATCH if positions.shape[0] == x.shape[0] else None,) * (positions.ndim - 1)
    return {"x": names, "positions": (*leading, "length")}, [names]


ROPE = op(
    _portable,
    name="rope",
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=rope,
    result_types=lambda x, **_: [jax.ShapeDtypeStruct(x.shape, x.dtype)],
    kind=lambda call: {"rows": call.arrays[0].shape[1]},
)
