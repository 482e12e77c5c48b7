"""How attention's arrays and masks reach the kernels.

The query heads that share a key head become one run of rows, position by position. So each key is
read once for all of them, and a block of rows spans few positions, which wastes little at the edge
of a mask. Every mask but the segments comes down to a range of keys for each row.

Rows lie along the lanes, and a block of logits is [keys, rows]. The softmax then reduces across
vectors and not within them, a row's statistics take one lane and not 128, and the product with the
values fills the matrix unit even where that is wider than a head.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.tpu.chips import SUBLANES
from portakern._backends.tpu.pallas.launch import Blocked
from portakern._backends.tpu.pallas.vectors import positions
from portakern._backends.tpu.problem import Problem
from portakern._backends.tpu.sizes import count
from portakern.extend import key_range

# Logits are kept in units of log 2, which saves the multiplication inside each exp.
LOG2_E = math.log2(math.e)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A grid step holds `rows` rows and `span` keys, and loops over those `keys` at a time."""

    rows: int
    keys: int
    span: int


def pad_to(array: jax.Array, axis: int, unit: int, **how: Any) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % unit)
    return jnp.pad(array, widths, **how)


def limits_of(problem: Problem) -> jax.Array:
    """[B, 3, T]: each query's first key, the one after its last, and its segment."""
    shape, keys = problem.query.shape[:2], problem.key.shape[1]
    first, end = key_range(**vars(problem))
    segments = 0 if problem.segment_ids is None else problem.segment_ids[0]
    limits = (jnp.clip(first, 0, keys), jnp.clip(end, 0, keys), segments)
    return jnp.stack([jnp.broadcast_to(each, shape).astype(jnp.int32) for each in limits], 1)


def seen_keys(first: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The range that holds every range along the last axis. It may end before it starts."""
    sees = first < end
    return jnp.where(sees, first, 1 << 30).min(-1), jnp.where(sees, end, 0).max(-1)


def scale_of(problem: Problem) -> Blocked:
    scale = jnp.asarray(problem.scale, jnp.float32).reshape(1)
    return scale, pl.BlockSpec(memory_space=pltpu.SMEM)


def sinks_of(problem: Problem) -> jax.Array:
    """[1, T, N], in units of log 2."""
    sinks = -jnp.inf if problem.sinks is None else problem.sinks
    shape = (1, *problem.query.shape[1:3])
    return jnp.broadcast_to(jnp.asarray(sinks, jnp.float32) * LOG2_E, shape)


def logits_of(products: jax.Array, scale: Any, cap: float | None) -> tuple[jax.Array, Any]:
    """The logits in units of log 2, and the tanh that capped them."""
    if cap is None:
        return products * (scale * LOG2_E), None
    squashed = jnp.tanh(products * (scale * (1 / cap)))
    return squashed * (cap * LOG2_E), squashed


def cost_of(
    problem: Problem, products: int, bytes_accessed: int, calls: int = 1
) -> pl.CostEstimate:
    """`products` counts the multiplications for each logit. Lengths are data, and count as full."""
    batch, queries, heads, _ = problem.query.shape
    seen = problem.key.shape[1]
    if problem.is_causal:
        seen -= min(queries, seen) // 2
    if problem.local_window_size is not None:
        seen = min(seen, max(sum(problem.local_window_size) + 1, 0))
    logits = batch * queries * heads * seen // calls
    return pl.CostEstimate(
        flops=2 * logits * products,
        transcendentals=logits * (1 if problem.logits_soft_cap is None else 2),
        bytes_accessed=bytes_accessed,
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    problem: Problem
    blocks: Blocks

    @property
    def group(self) -> int:
        return self.problem.query.shape[2] // self.problem.key.shape[2]

    @property
    def row_blocks(self) -> int:
        return count(self.problem.query.shape[1] * self.group, self.blocks.rows)

    def rows(self, array: jax.Array) -> jax.Array:
        """[B, T, N, D] as [B, K, D, rows], padded."""
        batch, queries, _, size = array.shape
        array = array.reshape(batch, queries, -1, self.group, size).transpose(0, 2, 4, 1, 3)
        return pad_to(array.reshape(*array.shape[:3], -1), 3, self.blocks.rows)

    def heads(self, array: jax.Array) -> jax.Array:
        """`rows` for whole heads, which are padded too."""
        return pad_to(self.rows(array), 2, SUBLANES)

    def from_rows(self, array: jax.Array, size: int) -> jax.Array:
        batch, queries, heads, _ = self.problem.query.shape
        array = array[:, :, :size, : queries * self.group]
        array = array.reshape(batch, -1, size, queries, self.group).transpose(0, 3, 1, 4, 2)
        return array.reshape(batch, queries, heads, size)

    def keys(self, array: jax.Array) -> jax.Array:
        """[B, S, K, D] as [B, K, S, D], padded, with zeros past each sequence's end."""
        array = jnp.swapaxes(array, 1, 2)
        if (lengths := self.problem.key_value_seq_lengths) is not None:
            inside = jnp.arange(array.shape[2], dtype=jnp.int32) < lengths[:, None]
            array = jnp.where(inside[:, None, :, None], array, 0)
        return pad_to(pad_to(array, 2, self.blocks.span), 3, SUBLANES)

    def limits(self) -> jax.Array:
        """[B, 3, rows]. A row of padding copies the last, so that it changes no block's range."""
        limits = jnp.repeat(limits_of(self.problem), self.group, 2)
        return pad_to(limits, 2, self.blocks.rows, mode="edge")

    def key_segments(self) -> Any:
        """[B, S, 1], or None."""
        if self.problem.segment_ids is None:
            return None
        return pad_to(self.problem.segment_ids[1], 1, self.blocks.span, mode="edge")[..., None]

    def schedule(self) -> jax.Array:
        """Four numbers for each block of rows, flattened, for `visit`.

        They are the range of the blocks of keys that it sees, and of those that need no mask.
        """
        batch, size = self.problem.query.shape[0], self.blocks.keys
        first, end, ids = jnp.unstack(self.limits().reshape(batch, 3, self.row_blocks, -1), axis=1)
        start, stop = seen_keys(first, end)
        start, stop = start // size, -(-stop // size)
        plain_start, plain_stop = -(-first.max(-1) // size), end.min(-1) // size
        if (segments := self.key_segments()) is not None:
            segments = segments.reshape(batch, 1, -1, size)
            low, high = ids.min(-1, keepdims=True), ids.max(-1, keepdims=True)
            key_low, key_high = segments.min(-1), segments.max(-1)
            meets = (low <= key_high) & (key_low <= high)
            index = jnp.arange(segments.shape[2], dtype=jnp.int32)
            met = seen_keys(index, jnp.where(meets, index + 1, 0))
            start, stop = jnp.maximum(start, met[0]), jnp.minimum(stop, met[1])
            same = (low == key_high) & (key_low == high)
            run = seen_keys(index, jnp.where(same, index + 1, 0))
            unbroken = same.sum(-1) == run[1] - run[0]
            plain_start = jnp.maximum(plain_start, run[0])
            plain_stop = jnp.minimum(plain_stop, jnp.where(unbroken, run[1], 0))
        return jnp.stack([start, stop, plain_start, plain_stop], -1).astype(jnp.int32).ravel()

    def entry(self, batch: Any, row_block: Any) -> Any:
        """Where a block of rows is in the schedule."""
        return 4 * (batch * self.row_blocks + row_block)

    def visit(
        self,
        schedule: Any,
        entry: Any,
        span: Any,
        limits: Any,
        segments: Any,
        step: Callable[[Any, Callable[[jax.Array], jax.Array]], None],
    ) -> None:
        """In a kernel, calls `step(keys, mask)` for each block of the span that the rows see."""
        size, per_span = self.blocks.keys, self.blocks.span // self.blocks.keys
        before = span * per_span
        start = jnp.maximum(schedule[entry], before)
        stop = jnp.minimum(schedule[entry + 1], before + per_span)

        @pl.loop(start, jnp.maximum(start, stop))
        def _(block: Any) -> None:
            keys = pl.ds(pl.multiple_of((block - before) * size, size), size)

            def mask(logits: jax.Array) -> jax.Array:
                index, offset = positions(logits.shape, 0), block * size
                seen = (limits[0:1] - offset <= index) & (index < limits[1:2] - offset)
                if segments is not None:
                    seen &= segments[keys] == limits[2:3]
                return jnp.where(seen, logits, -jnp.inf)

            is_plain = (schedule[entry + 2] <= block) & (block < schedule[entry + 3])
            jax.lax.cond(is_plain, lambda: step(keys, lambda x: x), lambda: step(keys, mask))
