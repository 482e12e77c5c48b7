"""Rows of op_table.py's kind for the paged cache's ops."""

import jax
import jax.numpy as jnp
import numpy as np
from dispatch.op_table import BATCH, N, Row, floats, integers

import portakern as pk

# The portable loops are slow to compile, so these meet one transformation of each kind.
CHECKS = ("jit", "grad", "jvp", "grad_of_vmap", "shard_map", "export")
POOL = floats(2 * BATCH, 2, 2, 8)


def table(rng):
    return rng.permutation(2 * BATCH).reshape(BATCH, 2).astype(np.int32)


def attend(query, keys, values, table, lengths, **options):
    return pk.paged_attention(query, pk.PagedCache(keys, values), table, lengths, **options)


def plain_attend(query, keys, values, table, lengths):
    key, value = (jnp.asarray(pool)[table].reshape(-1, 4, 2, 8) for pool in (keys, values))
    out = jax.nn.dot_product_attention(query[:, None], key, value, key_value_seq_lengths=lengths)
    return out[:, 0]


def write(new, pool, table, lengths, **options):
    cache = pk.write_cache(pk.PagedCache(pool, pool), new, -new, table, lengths, **options)
    return cache.keys * cache.values


def plain_write(new, pool, table, lengths):
    page = jnp.take_along_axis(table, (lengths[:, None] - 1) // 2, 1)[:, 0]
    places = jnp.asarray(pool).at[page, (lengths - 1) % 2]
    return places.set(new) * places.set(-new)


# fmt: off
ROWS = [
    Row("paged_attention", attend, plain_attend,
        (floats(BATCH, 4, 8), POOL, POOL, table, integers(1, 5, BATCH)),
        (0, N, N, 0, 0), (1, 2, 2, N, N), (2, 3, N, N, N), native=1),
    Row("write_cache", write, plain_write,
        (floats(BATCH, 2, 8), POOL, table, integers(1, 5, BATCH)),
        (0, N, 0, 0), (1, 2, N, N), (2, 3, N, N), native=1),
]
# fmt: on
