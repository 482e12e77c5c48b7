"""One element of an array that `jax.random` would draw, from the key and its flat index."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

_MANY_SHARERS, _SMALL_MASK = 8, 1 << 22


def is_shared(size: Any, logits: Sequence[Any]) -> bool:
    """Whether a mask is small, and serves so many logits that it is better drawn ahead."""
    count = math.prod(logits)
    is_known = isinstance(size, int) and isinstance(count, int)
    return is_known and size <= min(count // _MANY_SHARERS, _SMALL_MASK)


def is_counted(key_dtype: Any, size: Any, width: int) -> bool:
    """Whether `bits_at` can give the elements, of `width` bits, of an array of `size`."""
    widths = (8, 16, 32) if jax.config.jax_threefry_partitionable else (32,)
    fits = isinstance(size, int) and size < 2**32 - 1 and width in widths
    return fits and key_dtype == jax.random.key_dtype("threefry2x32")


def bits_at(size: int, first: jax.Array, second: jax.Array, index: jax.Array) -> jax.Array:
    """`first` and `second` are the key's words. All are uint32, and so is the result."""
    from jax.extend.random import threefry2x32_p  # Importing it imports part of Pallas.

    if jax.config.jax_threefry_partitionable:
        words = threefry2x32_p.bind(first, second, jnp.zeros_like(index), index)
        return words[0] ^ words[1]
    # Each hash gives one word to the array's first half, and one to its second.
    half = jnp.uint32((size + 1) // 2)
    low = jnp.where(index < half, index, index - half)
    high = jnp.where(low + half < jnp.uint32(size), low + half, jnp.uint32(0))
    words = threefry2x32_p.bind(first, second, low, high)
    return jnp.where(index < half, words[0], words[1])
