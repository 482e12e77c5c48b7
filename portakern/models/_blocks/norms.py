"""A norm whose stored scale is the difference from one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from portakern.models._family import Stored
from portakern.nnx import RMSNorm
from portakern.nnx._functional import value_of


@functools.partial(jax.jit, inline=True)
def _plus_one(scale: jax.Array) -> jax.Array:
    return 1 + scale.astype(jnp.promote_types(scale.dtype, jnp.float32))


class OffsetRMSNorm(RMSNorm):
    """It scales by `1 + scale`, summed in float32, since 16 bits would lose most of `scale`."""

    def _gain(self) -> jax.Array:
        return _plus_one(value_of(self.scale))


def with_the_one(name: str) -> Stored:
    """Such a norm in a GGUF file, which has its whole scale."""
    return Stored(name, read=lambda scale, _: scale.astype(np.float32) - 1)
