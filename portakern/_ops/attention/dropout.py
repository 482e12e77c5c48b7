"""Attention's dropout pattern: a hash of the head's seed and the two positions.

Any kernel can compute any part of it, in any order, forward or backward, with no state.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


class Shifted(NamedTuple):
    """The seeds of a call that counts its positions from `start` in a longer sequence."""

    seeds: jax.Array
    start: Any


def head_seeds(key: Any, batch: int, heads: int) -> jax.Array:
    """uint32 [B, N]. A head's seed does not depend on how many others there are."""
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    raw = jax.eval_shape(lambda: jax.random.PRNGKey(0))  # its size depends on the generator
    if not (key.ndim == 0 if typed else (key.shape, key.dtype) == (raw.shape, raw.dtype)):
        raise ValueError(f"dropout_key must be one random key, got {key.dtype}{list(key.shape)}.")
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    sequences = _combine(first, jnp.arange(batch, dtype=jnp.uint32)) ^ second
    return _combine(sequences[:, None], jnp.arange(heads, dtype=jnp.uint32))


def threshold(rate: float) -> int:
    """A weight is dropped where its hash is below this."""
    return min(round(rate * 2**32), 2**32 - 1)


def kept(seeds: jax.Array, queries: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    """Whether each weight survives. The seeds and the two positions broadcast together."""
    return _combine(_combine(seeds, queries), keys) >= np.uint32(threshold(rate))


def _combine(seed: Any, counter: jax.Array) -> jax.Array:
    # MurmurHash3's finaliser, in which each input bit changes about half of the output bits.
    x = seed ^ (counter.astype(jnp.uint32) * _GOLDEN_RATIO)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
