"""How the mods' operands reach the decoding and paged kernels.

Their blocks of logits have a row for each head of each of a few tokens, and a lane for each head of
each key. XLA lays the operands out likewise, which is linear in the length as the rows are few.
"""

import dataclasses

import jax
import jax.numpy as jnp

from portakern._backends.blockwise.elementwise import held_as
from portakern._backends.blockwise.sizes import pad_to
from portakern._backends.tpu.chips import SUBLANES
from portakern._backends.tpu.pallas import diagonals


@dataclasses.dataclass(frozen=True)
class ModsByToken:
    """`lanes` is the width of the blocks in which operands are read."""

    tokens: int
    heads: int
    key_heads: int
    lanes: int

    def rows(self, operand: jax.Array) -> jax.Array:
        """[B, N, T, X] as [B, rows, X], padded. N and T may be 1."""
        batch, _, _, size = operand.shape
        operand = jnp.swapaxes(operand.astype(held_as(operand.dtype)), 1, 2)
        operand = jnp.broadcast_to(operand, (batch, self.tokens, self.heads, size))
        return pad_to(operand.reshape(batch, -1, size), 1, SUBLANES)

    def keys(self, operand: jax.Array) -> jax.Array:
        """[B, N, T, S] as [B, rows, keys of all heads], padded, with one row if all are alike."""
        is_one_row = operand.shape[1:3] == (1, 1)
        laid = operand[:, 0].astype(held_as(operand.dtype)) if is_one_row else self.rows(operand)
        return pad_to(jnp.repeat(laid, self.key_heads, 2), 2, self.lanes, mode="edge")

    def diagonal(self, table: jax.Array, first: jax.Array, keys: int) -> jax.Array:
        """`keys` for a table, which the first token reads from index `first` [B] on."""
        last = self.tokens - 1
        strip = diagonals.strip(table, first - last, keys + last)
        return self.keys(jnp.stack([strip[..., i : i + keys] for i in range(last, -1, -1)], 2))
