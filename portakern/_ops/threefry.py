"""JAX's default random generator, in elementwise steps that fuse with whatever uses its bits."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def threefry2x32(key0: jax.Array, key1: jax.Array, x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """The primitive of that name, which JAX lowers for the CPU as a loop over whole arrays."""
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    x, y = x + key0, y + key1
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            x += y
            y = (y << np.uint32(bits) | y >> np.uint32(32 - bits)) ^ x
        x, y = x + keys[turn % 3], y + (keys[(turn + 1) % 3] + np.uint32(turn))
    return [x, y]


def bits_at(
    key0: jax.Array,
    key1: jax.Array,
    index: jax.Array,
    size: int,
    width: int = 32,
    generator: Callable[..., Sequence[jax.Array]] = threefry2x32,
) -> jax.Array:
    """What `jax.random.bits` has at each flat index of an array of `size` integers of `width` bits.

    The key's two words and the index are uint32. The array must be under 2 ** 32 - 1 words.
    """
    dtype = jnp.dtype(f"uint{width}")
    is_partitionable = jax.config.jax_threefry_partitionable
    if width == 64:
        counts = (jnp.zeros_like(index), index) if is_partitionable else (index, index + size)
        high, low = generator(key0, key1, *counts)
        return high.astype(dtype) << 32 | low.astype(dtype)
    if is_partitionable:
        return jnp.bitwise_xor(*generator(key0, key1, jnp.zeros_like(index), index)).astype(dtype)
    # Narrow integers share a word. Each hash gives one word to the array's first half, and one to
    # its second.
    per_word = 32 // width
    words = -(-size // per_word)
    half, word = np.uint32((words + 1) // 2), index // per_word
    first = jnp.where(word < half, word, word - half)
    second = jnp.where(first + half < np.uint32(words), first + half, np.uint32(0))
    early, late = generator(key0, key1, first, second)
    whole: jax.Array = jnp.where(word < half, early, late)
    return (whole >> index % per_word * width).astype(dtype)
