"""Clears the rows that a call ignores, so that no kernel need care what they hold.

A weight of 0 does not remove a NaN from a sum. A select does, from the gradient as well.
"""

import jax
import jax.numpy as jnp

from portakern._dispatch.op import Axes
from portakern._dispatch.sharding.shards import per_shard


def cleared(array: jax.Array, axes: Axes, kept: jax.Array) -> jax.Array:
    """`array`, with zeros where `kept`, which has its leading dimensions, is False."""

    def select(array: jax.Array, kept: jax.Array) -> list[jax.Array]:
        return [jnp.where(jnp.expand_dims(kept, range(kept.ndim, array.ndim)), array, 0)]

    return per_shard(select, [array, kept], lambda: ([axes, axes[: kept.ndim]], [axes]))[0]
