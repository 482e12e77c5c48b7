"""Cuts an attention call into blocks of queries and keys, and gives each block's logits.

A block's tensors are [B, N, T, ...]. Only the products group the heads, since XLA's fusions on the
CPU stop at a reshape.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import BlockSize
from portakern._ops import arguments as check
from portakern._ops.attention import dropout
from portakern._ops.attention.mods import Mod

_QUERY_BLOCK = BlockSize(cpu=128, accelerator=512)
_KEY_BLOCK = BlockSize(cpu=256, accelerator=1024)
_LARGEST_KEY_BLOCK = BlockSize(cpu=512, accelerator=4096)


@dataclasses.dataclass(frozen=True)
class Span:
    """A block along one axis. The last is moved back to fit, so that nothing has to be padded."""

    start: Any
    size: int
    # Where the part that the block before did not cover begins; None if no block overlaps.
    fresh_from: Any

    @property
    def positions(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    def take(self, array: jax.Array, axis: int) -> jax.Array:
        if array.shape[axis] in (1, self.size):
            return array
        return jax.lax.dynamic_slice_in_dim(array, self.start, self.size, axis)


def for_each_span(length: int, size: int, step: Callable[[Any, Span], Any], state: Any) -> Any:
    if not isinstance(length, int) or length <= size:
        return step(state, Span(jnp.int32(0), length, None))

    def body(state: Any, first: jax.Array) -> tuple[Any, None]:
        span = Span(jnp.minimum(first, length - size), size, first if length % size else None)
        return step(state, span), None

    return jax.lax.scan(body, state, jnp.arange(0, length, size, dtype=jnp.int32))[0]


def add_block(total: jax.Array, block: jax.Array, spans: dict[int, Span]) -> jax.Array:
    starts = [
        spans[axis].start if axis in spans and total.shape[axis] != 1 else jnp.int32(0)
        for axis in range(total.ndim)
    ]
    current = jax.lax.dynamic_slice(total, starts, block.shape)
    return jax.lax.dynamic_update_slice(total, current + block, starts)


def _cut(arrays: Any, rows: Span, columns: Span) -> Any:
    return jax.tree.map(lambda array: columns.take(rows.take(array, 2), 3), arrays)


@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments of one call."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: Any
    mask: Any
    scale: Any
    is_causal: bool
    query_seq_lengths: Any
    key_value_seq_lengths: Any
    local_window_size: tuple[int, int] | None
    return_residual: bool
    query_offset: Any
    logits_soft_cap: float | None
    dropout_rate: float
    dropout_key: Any
    segment_ids: Any
    sinks: Any
    score_mod: Mod | None
    mask_mod: Mod | None
    dropout_mod: Mod | None

    @property
    def dtype(self) -> Any:
        return check.accumulator(self.query)

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.query.shape[:3], self.key.shape[1])

    def over_queries(self, step: Callable[[Any, Span], Any], state: Any) -> Any:
        return for_each_span(self.query.shape[1], _QUERY_BLOCK(), step, state)

    def over_keys(self, rows: Span, step: Callable[[Any, Span], Any], state: Any) -> Any:
        usual, largest = _KEY_BLOCK(), _LARGEST_KEY_BLOCK()
        few_rows = isinstance(rows.size, int) and rows.size * largest <= _QUERY_BLOCK() * usual
        return for_each_span(self.key.shape[1], largest if few_rows else usual, step, state)

    def rows_of(self, array: jax.Array, rows: Span) -> jax.Array:
        """A block of [B, T, N, ...] as [B, N, T, ...]."""
        return jnp.swapaxes(rows.take(array, 1), 1, 2)

    def keys_of(self, array: jax.Array, columns: Span) -> jax.Array:
        """A block of [B, S, K, H] as [B, K, S, H], with zeros past each sequence's end."""
        block = jnp.swapaxes(columns.take(array, 1), 1, 2)
        if self.key_value_seq_lengths is None:
            return block
        inside = columns.positions < self.key_value_seq_lengths[:, None]
        return jnp.where(inside[:, None, :, None], block, 0)

    def sink_logits(self) -> jax.Array:
        if self.sinks is None:
            return jnp.full((1, 1, 1), -jnp.inf, self.dtype)
        return self.sinks.astype(self.dtype)[None, :, None]

    def if_visible(
        self, rows: Span, columns: Span, compute: Callable[[], Any], otherwise: Callable[[], Any]
    ) -> Any:
        """Skips a block that the masks rule out whole."""
        tests = []
        if self._has_key_range:
            first, end = self._key_range(rows)
            last = columns.start + columns.size
            tests.append(jnp.any(jnp.maximum(first, columns.start) < jnp.minimum(end, last)))
        tests += [mask.any() for mask in self._explicit_masks(rows, columns)]
        if not tests or columns.size == self.key.shape[1]:
            return compute()
        return jax.lax.cond(functools.reduce(jnp.logical_and, tests), compute, otherwise)

    def products(self, rows: jax.Array, keys: jax.Array) -> jax.Array:
        """[B, N, T, H] by [B, K, S, H] gives [B, N, T, S]."""
        found = self._einsum("bkth,bksh->bkts", self._grouped(rows), keys)
        return found.reshape(*rows.shape[:3], keys.shape[2])

    def sum_of_keys(self, weights: jax.Array, keys: jax.Array) -> jax.Array:
        """[B, N, T, S] by [B, K, S, H] gives [B, N, T, H]."""
        found = self._einsum("bkts,bksh->bkth", self._grouped(weights), keys)
        return found.reshape(*weights.shape[:3], keys.shape[3])

    def sum_of_rows(self, weights: jax.Array, rows: jax.Array) -> jax.Array:
        """[B, N, T, S] by [B, N, T, H] gives [B, K, H, S]."""
        return self._einsum("bkth,bkts->bkhs", self._grouped(rows), self._grouped(weights))

    def _grouped(self, block: jax.Array) -> jax.Array:
        """The rows of the heads that share a key head, as one run."""
        (batch, heads, rows, size), key_heads = block.shape, self.key.shape[2]
        return block.reshape(batch, key_heads, heads // key_heads * rows, size)

    def _einsum(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        # float16 has too little range for small weights and gradients.
        dtype = self.query.dtype if self.query.dtype == jnp.bfloat16 else self.dtype
        left, right = left.astype(dtype), right.astype(dtype)
        return jnp.einsum(subscripts, left, right, preferred_element_type=self.dtype)

    def capped(self, products: jax.Array) -> jax.Array:
        logits, cap = products * self.scale, self.logits_soft_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def adjustments(self, rows: Span, columns: Span) -> dict[str, Any]:
        """A block's part of what changes its logits, as `adjusted` takes it."""
        return _cut({"bias": self.bias, "score_mod": self.score_mod}, rows, columns)

    def adjusted(self, logits: jax.Array, bias: Any, score_mod: Mod | None) -> jax.Array:
        if bias is not None:
            logits = logits + bias.astype(self.dtype)
        if score_mod is None:
            return logits
        return jnp.broadcast_to(score_mod(logits), logits.shape)

    def masked(self, logits: jax.Array, rows: Span, columns: Span) -> jax.Array:
        """Puts -inf where a query does not see a key."""
        masks = self._explicit_masks(rows, columns)
        if self._has_key_range:
            first, end = (bound[:, None, :, None] for bound in self._key_range(rows))
            masks.append((first <= columns.positions) & (columns.positions < end))
        if columns.fresh_from is not None:
            masks.append(columns.positions >= columns.fresh_from)
        if rows.fresh_from is not None:
            masks.append((rows.positions >= rows.fresh_from)[:, None])
        if not masks:
            return logits
        return jnp.where(functools.reduce(jnp.logical_and, masks), logits, -jnp.inf)

    def dropped(self, weights: jax.Array, rows: Span, columns: Span) -> jax.Array:
        if self.dropout_mod is not None:
            weights = weights * _cut(self.dropout_mod, rows, columns)()
        if not self.dropout_rate:
            return weights
        seeds, keys = self.dropout_key, columns.positions
        queries = self._query_positions(rows)[:, None, :, None]
        if isinstance(seeds, dropout.Shifted):
            queries, keys, seeds = queries + seeds.start, keys + seeds.start, seeds.seeds
        kept = dropout.kept(seeds[..., None, None], queries, keys, self.dropout_rate)
        return jnp.where(kept, weights / (1 - self.dropout_rate), 0)

    def _explicit_masks(self, rows: Span, columns: Span) -> list[jax.Array]:
        masks = [] if self.mask is None else [_cut(self.mask, rows, columns)]
        masks += [] if self.mask_mod is None else [_cut(self.mask_mod, rows, columns)()]
        if self.segment_ids is not None:
            queries, keys = rows.take(self.segment_ids[0], 1), columns.take(self.segment_ids[1], 1)
            masks.append((queries[:, :, None] == keys[:, None, :])[:, None])
        return masks

    def _query_positions(self, rows: Span) -> jax.Array:
        return rows.positions + jnp.asarray(self.query_offset, jnp.int32).reshape(-1, 1)

    @property
    def _has_key_range(self) -> bool:
        limits = (self.local_window_size, self.query_seq_lengths, self.key_value_seq_lengths)
        return self.is_causal or any(limit is not None for limit in limits)

    def _key_range(self, rows: Span) -> tuple[jax.Array, jax.Array]:
        """The first key that each query may see and the one after its last, as [B, T] or [1, T]."""
        positions = self._query_positions(rows)
        first, end = jnp.zeros_like(positions), jnp.full_like(positions, self.key.shape[1])
        if self.local_window_size is not None:
            left, right = self.local_window_size
            # Each is clamped before the sum, which could otherwise overflow.
            first = jnp.clip(positions, left, left + end) - left
            end = jnp.clip(positions, -right - 1, end - right - 1) + right + 1
        if self.is_causal:
            end = jnp.minimum(end, positions + 1)
        if self.key_value_seq_lengths is not None:
            end = jnp.minimum(end, self.key_value_seq_lengths[:, None])
        if self.query_seq_lengths is not None:
            end = jnp.where(rows.positions < self.query_seq_lengths[:, None], end, 0)
        return first, end
