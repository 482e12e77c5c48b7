"""The sweep over the logits in plain JAX. A chunk is a few tokens by the whole vocabulary."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import BlockSize
from portakern._ops import arguments as check
from portakern._ops.matmul import weight_gradient, wide_dot
from portakern._ops.matmul.inner import InnerProduct

_CHUNK_LOGITS = BlockSize(cpu=6 << 20, accelerator=128 << 20)
_LEAST_CHUNK_ROWS = 32
_WEIGHT_SLAB_ROWS = 96


def sweep(
    x: jax.Array,
    w: Any,
    labels: jax.Array,
    coefficients: Any,
    wanted: Collection[str],
    soft_cap: float | None,
    transposed: bool,
    extended: bool = False,
    compute_format: str | None = None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """See `loss.py`."""
    dtype, vocabulary = check.accumulator(x, w), w.shape[not transposed]
    tokens = math.prod(labels.shape)
    chunks = _chunk_count(tokens, vocabulary)
    rows = (tokens + chunks - 1) // chunks

    # A chunk takes every `chunks`th token, so that each shard of a sharded batch has its share.
    def split(array: jax.Array) -> jax.Array:
        array = array.reshape(tokens, *array.shape[labels.ndim :])
        array = jnp.pad(array, [(0, rows * chunks - tokens)] + [(0, 0)] * (array.ndim - 1))
        return jnp.swapaxes(array.reshape(rows, chunks, *array.shape[1:]), 0, 1)

    def join(array: jax.Array) -> jax.Array:
        flat = jnp.swapaxes(array, 0, 1).reshape(math.prod(array.shape[:2]), array.shape[2])
        return jax.lax.slice_in_dim(flat, 0, tokens).reshape(*labels.shape, array.shape[2])

    def step(d_w: Any, chunk: Any) -> Any:
        x, labels, coefficients = chunk
        product = InnerProduct(x, w, x.dtype, None, transposed, compute_format)
        uncapped = product.value()
        logits = uncapped if soft_cap is None else soft_cap * jnp.tanh(uncapped / soft_cap)
        log_sum_exp = jax.nn.logsumexp(logits, axis=-1)
        statistics = jnp.stack([log_sum_exp, _at_labels(logits, labels), logits.sum(-1)], -1)
        if extended:
            logs = jnp.maximum(jax.nn.log_softmax(logits), jnp.finfo(dtype).min)
            entropy = -(jnp.exp(logs) * logs).sum(-1, keepdims=True)
            largest = logits.argmax(-1, keepdims=True).astype(dtype)
            statistics = jnp.concatenate([statistics, entropy, largest], -1)
        if coefficients is None:
            return d_w, (statistics, None)

        a, b, c, d, *e = jnp.split(coefficients, 4 + extended, axis=-1)
        is_label = jnp.arange(vocabulary, dtype=jnp.int32) == labels[:, None]
        softmax = jnp.exp(logits - log_sum_exp[:, None])
        d_logits = (a + b * log_sum_exp[:, None]) * softmax + jnp.where(is_label, c, 0) + d
        if extended:
            d_logits -= e[0] * (softmax * (logs + entropy))
        if soft_cap is not None:
            d_logits *= 1 - jnp.square(logits / soft_cap)
        if x.dtype == jnp.bfloat16:
            d_logits = d_logits.astype(x.dtype)
        # XLA would otherwise compute it again inside each product.
        d_logits = jax.lax.optimization_barrier(d_logits)
        if found := product.kernel_gradients(d_logits, uncapped, sorted(wanted)):
            return d_w + found["w"] if "w" in found else None, (statistics, found.get("x"))
        if "w" in wanted and compute_format:  # Each slab would round the logits' gradient again.
            d_w += weight_gradient(x, d_logits, d_w, None, transposed, compute_format)
        elif "w" in wanted:
            d_w = _add_weight_gradient(d_w, x, d_logits, transposed)
        d_x = product.input_gradient(d_logits) if "x" in wanted else None
        return d_w, (statistics, d_x)

    d_w = jnp.zeros(w.shape, dtype) if "w" in wanted else None
    stacked = jax.tree.map(split, (x, labels, coefficients))
    d_w, (statistics, d_x) = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), d_w, stacked)
    gradients: dict[str, Any] = {"x": None if d_x is None else join(d_x), "w": d_w}
    return join(statistics), {name: gradients[name] for name in wanted}


@jax.vmap
def _at_labels(logits: jax.Array, label: jax.Array) -> jax.Array:
    return logits.at[label].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _chunk_count(tokens: Any, vocabulary: int) -> int:
    if not isinstance(tokens, int):
        return 16
    least = max(-(-tokens // max(_CHUNK_LOGITS() // vocabulary, _LEAST_CHUNK_ROWS)), 1)
    # A count that divides the tokens needs no padding, which would move them between shards.
    return next((count for count in range(least, 2 * least) if tokens % count == 0), least)


def _add_weight_gradient(total: Any, x: jax.Array, d_logits: jax.Array, transposed: bool) -> Any:
    """A slab at a time, because XLA makes a whole product before it adds it to anything."""
    depth, axis = x.shape[1], int(transposed)

    def add(total: jax.Array, start: Any, size: int) -> jax.Array:
        inputs = jax.lax.dynamic_slice_in_dim(x, start, size, 1)
        part = wide_dot(inputs.T, d_logits)
        old = jax.lax.dynamic_slice_in_dim(total, start, size, axis)
        return jax.lax.dynamic_update_slice_in_dim(
            total, old + (part.T if transposed else part), start, axis
        )

    size = max(_WEIGHT_SLAB_ROWS, depth // 8)
    if depth >= size:
        total = jax.lax.fori_loop(0, depth // size, lambda i, t: add(t, i * size, size), total)
    return add(total, depth - depth % size, depth % size) if depth % size else total
