"""Rows of op_table.py's kind for the ops of a decoding step."""

import jax.numpy as jnp
from dispatch import op_table
from dispatch.op_table import BATCH, N, Row, X, floats, integers, plain_rms_norm, weight

from portakern._ops.decoding import cache, products


def qkv(x, wide, narrow, scale, **options):
    results = products.qkv_projection(x, wide, narrow, -narrow, norm_scale=scale, **options)
    return jnp.concatenate(results, -1)


def plain_qkv(x, wide, narrow, scale):
    return plain_rms_norm(x, scale) @ jnp.concatenate([wide, narrow, -narrow], -1)


def plain_mlp(x, gate, up, down, scale):
    return x + op_table.plain_gated_mlp(plain_rms_norm(x, scale), gate, up, down)


def write(new, held, starts, **options):
    arrays = new, new, -new, held, held, starts[:, None], starts
    query, keys, values = cache.rope_write(*arrays, scaling={}, **options)
    return query + keys * values


def plain_write(new, held, starts):
    rotated = op_table.plain_rope(new, starts[:, None])
    is_new = (jnp.arange(held.shape[1]) == starts[:, None])[..., None, None]
    return rotated + jnp.where(is_new, rotated * -new, held * held)


# fmt: off
ROWS = [
    Row("qkv_projection", qkv, plain_qkv, (X, weight(32, 6), weight(32, 4), floats(32)),
        (0, N, N, N), (N, 1, 1, N), (2, 0, 0, 0), native=1),
    Row("residual_matmul", products.residual_matmul, lambda x, w, residual: residual + x @ w,
        (X, weight(32, 32), X), (0, N, 0), (N, 1, 2), (2, 0, N), native=1),
    Row("residual_gated_mlp", products.residual_gated_mlp, plain_mlp,
        (X, weight(32, 6), weight(32, 6), weight(6, 32), floats(32)),
        (0, N, N, N, N), (N, N, N, N, N), (N, 1, 1, 0, N), native=1),
    Row("rope_write", write, plain_write,
        (floats(BATCH, 1, 2, 8), floats(BATCH, 3, 2, 8), integers(0, 3, BATCH)),
        (0, 0, 0), (2, 2, N), (3, 3, N)),
]
# fmt: on
