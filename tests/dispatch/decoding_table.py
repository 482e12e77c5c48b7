"""Rows of op_table.py's kind for the ops of a decoding step."""

import jax.numpy as jnp
from dispatch import op_table
from dispatch.op_table import BATCH, N, Row, X, floats, plain_rms_norm, weight

from portakern._ops.decoding import cache, products


def qkv(x, wide, narrow, scale, **options):
    results = products.qkv_projection(x, wide, narrow, -narrow, norm_scale=scale, **options)
    return jnp.concatenate(results, -1)


def plain_qkv(x, wide, narrow, scale):
    return plain_rms_norm(x, scale) @ jnp.concatenate([wide, narrow, -narrow], -1)


def plain_mlp(x, gate, up, down, scale):
    return x + op_table.plain_gated_mlp(plain_rms_norm(x, scale), gate, up, down)


def write(new, held, places, **options):
    query, keys, values = cache.rope_write(
        new, new, -new, held, held, places, places, scaling={}, **options
    )
    return query.sum(0) + keys * values


def plain_write(new, held, places):
    rotated = op_table.plain_rope(new[:, None], places[:, None])[:, 0]
    rows = jnp.asarray(held).at[places // 2, places % 2]
    return rotated.sum(0) + rows.set(rotated) * rows.set(-new)


def places(rng):
    return rng.permutation(2 * BATCH)[:BATCH].astype("int32")


# fmt: off
ROWS = [
    Row("qkv_projection", qkv, plain_qkv, (X, weight(32, 6), weight(32, 4), floats(32)),
        (0, N, N, N), (N, 1, 1, N), (2, 0, 0, 0), native=1),
    Row("residual_matmul", products.residual_matmul, lambda x, w, residual: residual + x @ w,
        (X, weight(32, 32), X), (0, N, 0), (N, 1, 2), (2, 0, N)),
    Row("residual_gated_mlp", products.residual_gated_mlp, plain_mlp,
        (X, weight(32, 6), weight(32, 6), weight(6, 32), floats(32)),
        (0, N, N, N, N), (N, N, N, N, N), (N, 1, 1, 0, N)),
    Row("rope_write", write, plain_write,
        (floats(BATCH, 2, 8), floats(BATCH, 2, 2, 8), places),
        (0, N, 0), (1, 2, N), (2, 3, N)),
]
# fmt: on
