"""The orthonormal Hadamard transform, in blocks along the last axis. It is its own inverse."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BLOCK_SIZES = tuple(1 << power for power in range(1, 10))
_FACTOR = 32


def check_block_size(name: str, size: Any, length: Any, axis: str) -> int:
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or size not in BLOCK_SIZES:
        raise ValueError(f"{name} must be a power of two from 2 to 512, got {size!r}.")
    if length % size:
        raise ValueError(f"{name} is {size}, which does not divide {axis}, {length}.")
    return int(size)


def rotate(x: jax.Array, block_size: int) -> jax.Array:
    """The result is float32 or wider."""
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    # Sylvester's matrix is a Kronecker product of smaller ones, which are cheaper to apply in turn.
    inner = block_size if block_size <= 2 * _FACTOR else _FACTOR
    outer = block_size // inner
    blocks = x.astype(dtype).reshape(*x.shape[:-1], x.shape[-1] // block_size, outer, inner)
    blocks = jnp.matmul(blocks, _sylvester(inner).astype(dtype), precision="highest")
    if outer > 1:
        blocks = jnp.matmul(blocks.mT, _sylvester(outer).astype(dtype), precision="highest").mT
    return blocks.reshape(x.shape) * block_size**-0.5


def _sylvester(size: int) -> np.ndarray:
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) % 2, -1.0, 1.0)
