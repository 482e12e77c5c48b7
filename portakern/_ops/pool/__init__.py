"""Max and sum pooling, for `pk.accelerate`. It is not exported.

The portable form is the very `reduce_window` that the op replaces, so a platform with no kernel
loses nothing.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._ops.define import op

Steps = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


@functools.partial(
    jax.jit,
    static_argnames=("reduction", "window", "strides", "padding", "implementation"),
    inline=True,
)
def pool(
    x: ArrayLike,
    *,
    reduction: str,
    window: Steps,
    strides: Steps,
    padding: Padding,
    implementation: str | None = None,
) -> jax.Array:
    """The "max" or the "sum" of each window. The other options have an entry for each axis."""
    options = {"reduction": reduction, "window": window, "strides": strides, "padding": padding}
    return dispatch(POOL, implementation, x=x, **options)[0]


def _pool(
    x: jax.Array,
    *,
    reduction: str = "max",
    window: Steps = (),
    strides: Steps = (),
    padding: Padding = (),
) -> jax.Array:
    start, combine = (-np.inf, jax.lax.max) if reduction == "max" else (0, jax.lax.add)
    return jax.lax.reduce_window(x, np.array(start, x.dtype), combine, window, strides, padding)


def _result_types(x: jax.Array, *, reduction: str, **geometry: Any) -> list[jax.ShapeDtypeStruct]:
    sizes = geometry["window"], geometry["strides"], geometry["padding"]
    return [jax.ShapeDtypeStruct(jax.lax.reduce_window_shape_tuple(x.shape, *sizes), x.dtype)]


def _axes(x: jax.Array, *, reduction: str, window: Steps, strides: Steps, padding: Padding) -> Any:
    are_kept = (each == (1, 1, (0, 0)) for each in zip(window, strides, padding, strict=True))
    names = tuple(f"{BATCH}{axis or ''}" if kept else None for axis, kept in enumerate(are_kept))
    return {"x": names}, [names]


POOL = op(
    _pool,
    name="pool",
    interface=pool,
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    result_types=_result_types,
)
