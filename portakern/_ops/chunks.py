"""A loop over chunks of tokens."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp


def in_chunks(
    advance: Callable[[jax.Array, list[jax.Array]], tuple[jax.Array, jax.Array]],
    state: jax.Array,
    arrays: Sequence[jax.Array],
    fills: Sequence[float],
    size: int,
) -> tuple[jax.Array, jax.Array]:
    """Like `jax.lax.scan`, but each step takes `size` tokens along axis 1.

    The last chunk is filled up with `fills`, which must leave the state alone.
    """
    batch, tokens = arrays[0].shape[:2]
    size = max(min(size, tokens), 1) if isinstance(tokens, int) else size
    count = (tokens + size - 1) // size

    def chunks(array: jax.Array, fill: float) -> jax.Array:
        padding = [(0, 0), (0, count * size - tokens)] + [(0, 0)] * (array.ndim - 2)
        array = jnp.pad(array, padding, constant_values=fill)
        return array.reshape(batch, count, size, *array.shape[2:]).swapaxes(0, 1)

    state, out = jax.lax.scan(advance, state, list(map(chunks, arrays, fills)))
    return state, out.swapaxes(0, 1).reshape(batch, count * size, *out.shape[3:])[:, :tokens]
