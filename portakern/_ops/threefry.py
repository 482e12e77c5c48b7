"""JAX's default random generator, in elementwise steps that fuse with whatever uses its bits."""

import jax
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
