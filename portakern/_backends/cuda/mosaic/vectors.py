"""A warpgroup's arrays in registers. `wgmma` and `mma` lay their sums out alike."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.cuda.tiling import ROWS

LOG2_E = math.log2(math.e)
MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)


def zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), MATRIX)


def for_each_row(value: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), PER_ROW)


def indices(shape: tuple[int, ...], axis: int, layout: Any = MATRIX) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def per_row(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=PER_ROW, optimized=False)


def per_column(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=PER_COLUMN, optimized=False)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int = 0) -> jax.Array:
    return lax.broadcast_in_dim(vector, shape, [axis])


def finite(peak: jax.Array) -> jax.Array:
    """A row that has seen nothing has a peak of -inf, and -inf less that is NaN."""
    return jnp.where(peak == -jnp.inf, 0.0, peak)


def from_e4m3(top: jax.Array) -> jax.Array:
    """The FP8 value in the top byte of each int32, which Ampere has no instruction for."""
    # These bits as a float16 are the value over 256, subnormals included.
    bits = ((top >> 17) & ~0x407F).astype(jnp.int16)
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 256
