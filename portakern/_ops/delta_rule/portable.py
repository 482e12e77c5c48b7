"""The gated delta rule as matrix products over chunks of tokens.

In a chunk that starts from state S, let `from_start[i]` be the decay up to token i, and
`between[i, j]` that from token j to token i. Token i adds `outer(key[i], update[i])`, where

    update[i] = beta[i] * (value[i] - from_start[i] * key[i] @ S
                           - sum(between[i, j] * (key[i] @ key[j]) * update[j] for j < i))

That is a triangular system in the updates. The results and the next state are linear in them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch.sizes import BlockSize
from portakern._ops.arguments import accumulator
from portakern._ops.chunks import in_chunks

_CHUNK = BlockSize(cpu=32, accelerator=64)
# Its exponential is 0 in every dtype. -inf itself would make NaN in a product with 0.
_FORGETS = -1000.0


def forward(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    log_decay: jax.Array,
    beta: jax.Array,
    *,
    state: Any = None,
    lengths: Any = None,
    scale: Any = None,
) -> tuple[jax.Array, jax.Array]:
    batch, tokens, key_heads, key_size = key.shape
    heads, value_size = value.shape[2:]
    groups, wide = (key_heads, heads // key_heads), accumulator(query)
    state_shape = (batch, heads, key_size, value_size)
    state = jnp.zeros(state_shape, wide) if state is None else state.astype(wide)

    def within(array: jax.Array) -> jax.Array:
        """A token of zeros changes nothing. A select keeps NaN out of the gradient too."""
        if lengths is None:
            return array
        kept = jnp.arange(tokens, dtype=jnp.int32) < lengths[:, None]
        return jnp.where(jnp.expand_dims(kept, range(2, array.ndim)), array, 0)

    def grouped(array: jax.Array) -> jax.Array:
        return within(array).reshape(batch, tokens, *groups, *array.shape[3:])

    arrays = within(query), within(key), grouped(value), grouped(log_decay), grouped(beta)
    state = state.reshape(batch, *groups, key_size, value_size)
    if isinstance(tokens, int) and tokens == 1:
        state, out = _step(state, *(array[:, 0].astype(wide) for array in arrays))
    else:
        state, out = _in_chunks(state, arrays)
    out = within(out.reshape(value.shape) * scale)
    return out.astype(query.dtype), state.reshape(state_shape)


def _step(state: Any, query: Any, key: Any, value: Any, log_decay: Any, beta: Any) -> Any:
    query, key = query[:, :, None, :, None], key[:, :, None, :, None]
    state = state * jnp.exp(log_decay)[..., None, None]
    update = beta[..., None] * (value - (key * state).sum(-2))
    state = state + key * update[..., None, :]
    return state, (query * state).sum(-2)


def _in_chunks(state: jax.Array, arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    # The gradient then keeps one state a chunk, and nothing else.
    @jax.checkpoint
    def advance(state: jax.Array, chunk: list[jax.Array]) -> Any:
        return _chunk(state, *(array.astype(state.dtype) for array in chunk))

    return in_chunks(advance, state, arrays, [0] * len(arrays), _CHUNK())


def _chunk(state: Any, query: Any, key: Any, value: Any, log_decay: Any, beta: Any) -> Any:
    """Axes: batch, key head n, head g within it, tokens i and j, features h and v."""
    query, key = jnp.moveaxis(query, 1, 2), jnp.moveaxis(key, 1, 2)
    value, log_decay, beta = (jnp.moveaxis(array, 1, 3) for array in (value, log_decay, beta))
    size = key.shape[2]
    up_to, before = np.tri(size, dtype=bool), np.tri(size, k=-1, dtype=bool)

    # Each span is summed alone: a difference of running sums would lose a small decay that
    # follows a large one.
    so_far = jnp.where(up_to, jnp.maximum(log_decay, _FORGETS)[..., None, :], 0)
    spans = jnp.matmul(so_far, before.astype(so_far.dtype), precision="highest")
    between, from_start = jnp.where(up_to, jnp.exp(spans), 0), jnp.exp(so_far.sum(-1))[..., None]

    def overlaps(rows: jax.Array) -> jax.Array:
        return jnp.einsum("bnih,bnjh->bnij", rows, key)[:, :, None] * between

    def recalled(rows: jax.Array) -> jax.Array:
        return from_start * jnp.einsum("bnih,bnghv->bngiv", rows, state)

    beta = beta[..., None]
    updates = _inverse(beta * overlaps(key)) @ (beta * (value - recalled(key)))
    out = recalled(query) + overlaps(query) @ updates
    written = jnp.einsum("bnjh,bngjv->bnghv", key, between[..., -1, :, None] * updates)
    return from_start[..., -1:, :] * state + written, jnp.moveaxis(out, 3, 1)


def _inverse(matrix: jax.Array) -> jax.Array:
    """Of the identity plus the part of `matrix` below its diagonal.

    It inverts diagonal blocks of twice the size at each step, as
    `inv([[A, 0], [C, B]]) = [[inv(A), 0], [-inv(B) C inv(A), inv(B)]]`. The series in the matrix's
    powers would cancel badly where keys repeat, and `triangular_solve` does not shard on a CPU.
    """
    size = matrix.shape[-1]
    rows, columns = np.indices((size, size))
    inverse: Any = np.eye(size, dtype=matrix.dtype)
    for level in range(max(size - 1, 1).bit_length()):
        is_corner = ((rows ^ columns) >> level == 1) & (rows > columns)
        corners = jnp.where(is_corner, matrix, 0)
        if level:
            corners = jnp.matmul(corners, inverse, precision="highest")
            corners = jnp.matmul(inverse, corners, precision="highest")
        inverse = inverse - corners
    return inverse
