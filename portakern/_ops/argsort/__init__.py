"""A stable sort of integers, to which `pk.accelerate` reduces the others. It is not exported."""

from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch, leading_axes
from portakern._ops.define import op


def argsort(keys: jax.Array, *, implementation: str | None = None) -> jax.Array:
    """The int32 indices that sort int32 `keys` [..., N] along their last axis. Ties keep order."""
    return dispatch(ARGSORT, implementation, keys=jnp.asarray(keys))[0]


def _portable(keys: jax.Array) -> jax.Array:
    indices = jax.lax.broadcasted_iota("int32", keys.shape, keys.ndim - 1)
    return jax.lax.sort_key_val(keys, indices)[1]


def _axes(keys: Any) -> Any:
    axes = (*leading_axes(keys.ndim - 1), None)
    return {"keys": axes}, [axes]


ARGSORT = op(
    _portable,
    name="argsort",
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=argsort,
    result_types=lambda keys: [jax.ShapeDtypeStruct(keys.shape, jnp.int32)],
)
