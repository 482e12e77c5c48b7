"""Operations on blocks, for use inside kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.tpu.chips import LANES


def dot(left: jax.Array, right: jax.Array, axes: tuple[int, int] = (1, 0)) -> jax.Array:
    """Sums over one axis of each, in float32."""
    dtype = jnp.promote_types(left.dtype, right.dtype)
    return jax.lax.dot_general(
        left.astype(dtype),
        right.astype(dtype),
        ((axes[:1], axes[1:]), ((), ())),
        # bfloat16 products are exact in one pass, and Mosaic refuses to be asked for more.
        precision=jax.lax.Precision.DEFAULT if dtype == jnp.bfloat16 else None,
        preferred_element_type=jnp.float32,
    )


def positions(shape: tuple[int, ...], axis: int, start: Any = 0) -> jax.Array:
    return start + jax.lax.broadcasted_iota(jnp.int32, shape, axis)


def select(mask: jax.Array, block: jax.Array, other: Any) -> jax.Array:
    """In float32, because Mosaic cannot pack a mask for bfloat16 in every shape."""
    chosen = jnp.where(mask, block.astype(jnp.float32), jnp.asarray(other, jnp.float32))
    return chosen.astype(block.dtype)


def trimmed(block: jax.Array, axis: int, start: Any, size: int, step: int, fill: Any = 0) -> Any:
    """Fills the part of a block that lies past `size`, where memory holds anything, even NaN.

    The block begins at `start`, and the grid covers the axis in whole `step`s.
    """
    if size % step == 0:
        return block
    inside = positions(block.shape, axis) < size - start
    return select(inside, block, fill)


def rolled(block: jax.Array, shift: int) -> jax.Array:
    """Along the lanes, towards the higher ones."""
    return pltpu.roll(block, shift % block.shape[1], 1)


def lanes_from(block: jax.Array, start: int, size: int) -> jax.Array:
    """A slice that begins at a vector's first lane, as most of Mosaic's operations need."""
    if start % LANES:
        return rolled(block, -start)[:, :size]
    return block[:, start : start + size]


def finite(peak: jax.Array) -> jax.Array:
    """A row that has seen nothing has a peak of -inf, and -inf less that is NaN."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def chunk_at(index: Any, size: int) -> Any:
    return pl.ds(
        index * size if isinstance(index, int) else pl.multiple_of(index * size, size), size
    )


def for_each(count: int, step: Callable[[Any], None]) -> None:
    if count == 1:
        step(0)
    else:
        pl.loop(0, count)(step)


def accumulate(
    sums: Any, where: Any, part: jax.Array, step: Any, steps: int, finish: Callable[[Any], None]
) -> None:
    """Adds up the `part` of each of `steps` grid steps in `sums[:, where]`, for `finish`."""
    if steps == 1:
        finish(part)
        return
    sums[:, where] = part + jnp.where(step == 0, 0, sums[:, where])
    pl.when(step == steps - 1)(lambda: finish(sums[:, where]))
