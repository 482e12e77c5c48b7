"""A `score_mod` with every operation that the Pallas kernels evaluate."""

import jax
import jax.numpy as jnp

ROOTS = (jnp.log, jnp.log1p, jnp.sqrt, jax.lax.rsqrt, lambda x: x**-2, lambda x: x**0.3)


def every_operation(score, b, h, q, k, roots=ROOTS):
    narrow = score.astype(jnp.bfloat16) * 3 + q.astype(jnp.bfloat16)
    bits = (q * k).astype(jnp.uint32) << 3 ^ ~k.astype(jnp.uint32) >> 1
    whole = (
        (q * k) // 7 % 5 + (q * k >> 1) + jnp.clip(abs(-q * k), 2, 9) + (bits >> 28).astype(q.dtype)
    )
    choice = jnp.where(score > 0, q * k < 9, score != score)
    positive = jnp.square(score) + 1
    smooth = (jnp.tanh, jnp.exp, jnp.exp2, jnp.sin, jnp.cos, jax.nn.sigmoid, jax.nn.relu)
    steps = (jnp.floor, jnp.ceil, jnp.round, jnp.sign, jnp.abs, jnp.isfinite, jax.lax.stop_gradient)
    terms = [f(score) for f in (*smooth, *steps)] + [f(positive) for f in roots]
    return sum(terms, jnp.minimum(score, 1) / positive) + narrow + whole + choice
