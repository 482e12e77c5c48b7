"""The arithmetic and the padding that attention and its gradient share."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cuda.hopper import round_up
from portakern._backends.cuda.mosaic import launch

LOG2_E = math.log2(math.e)
TMA_ROWS = 8  # TMA sees an array as tiles of this many rows


@dataclasses.dataclass(frozen=True)
class Logits:
    """A logit is `squashed(product) * gain`, in base 2, so that the gain folds into one FMA."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Logits":
        return cls(options["scale"], options["logits_soft_cap"])

    @property
    def gain(self) -> float:
        return (self.cap or self.scale) * LOG2_E

    def squashed(self, products: jax.Array) -> jax.Array:
        if self.cap is None:
            return products
        # The hardware's tanh has 11 bits, which a cap of 50 would turn into errors of 2% in the
        # weights. Its exp2 and its reciprocal have 22.
        return 1 - 2 / (1 + jnp.exp2(products * (2 * LOG2_E * self.scale / self.cap)))


def streamable(array: jax.Array, block: int, size: int) -> jax.Array:
    """Pads [B, length, heads, head size] no more than TMA needs: it reads zeros past the end."""
    return launch.padded(array, {1: max(round_up(array.shape[1], TMA_ROWS), block), 3: size})


def cleaned(array: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Zeros past each length, where a NaN would survive a weight of 0."""
    if lengths is None:
        return array
    inside = jnp.arange(array.shape[1], dtype=jnp.int32) < lengths[:, None]
    return jnp.where(inside[:, :, None, None], array, 0)
