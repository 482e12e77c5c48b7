"""How attention's arrays and masks reach the kernels.

The query heads that share a key head become one run of rows, position by position. So each key is
read once for all of them, and a block of rows spans few positions, which wastes little at the edge
of a mask. Every mask but the segments comes down to a range of keys for each row. With mods, the
heads follow one another in that run, each in whole blocks, so that a block has one head's operands.

Rows lie along the lanes, and a block of logits is [keys, rows]. The softmax then reduces across
vectors and not within them, a row's statistics take one lane and not 128, and the product with the
values fills the matrix unit even where that is wider than a head.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.blockwise import block_mask
from portakern._backends.blockwise.sizes import count, pad_to
from portakern._backends.tpu.chips import SUBLANES
from portakern._backends.tpu.pallas.launch import Blocked
from portakern._backends.tpu.pallas.logits import Block, base_of
from portakern._backends.tpu.pallas.mods_by_head import Keys, ModsByHead, Place, Skips
from portakern._backends.tpu.pallas.vectors import positions
from portakern._backends.tpu.problem import Blocks, Problem
from portakern.extend import key_range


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
    """[1, T, N], in the logits' units."""
    sinks = -jnp.inf if problem.sinks is None else problem.sinks
    shape = (1, *problem.query.shape[1:3])
    return jnp.broadcast_to(jnp.asarray(sinks, jnp.float32) * base_of(problem.mods).unit, shape)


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
    def mods(self) -> ModsByHead:
        return ModsByHead(self.problem, self.blocks)

    @property
    def skips(self) -> Skips | None:
        if self.problem.mask_mod is None:
            return None
        return Skips(self.mods, self.entry(self.problem.query.shape[0], 0))

    @property
    def row_blocks(self) -> int:
        if self.problem.mods:
            return self.problem.group * self.mods.query_blocks
        return count(self.problem.query.shape[1] * self.problem.group, self.blocks.rows)

    def rows(self, array: jax.Array) -> jax.Array:
        """[B, T, N, D] as [B, K, D, rows], padded."""
        batch, queries, _, size = array.shape
        array = array.reshape(batch, queries, -1, self.problem.group, size)
        if self.problem.mods:
            array = pad_to(array.transpose(0, 2, 4, 3, 1), 4, self.blocks.rows)
        else:
            array = array.transpose(0, 2, 4, 1, 3)
        return pad_to(array.reshape(*array.shape[:3], -1), 3, self.blocks.rows)

    def heads(self, array: jax.Array) -> jax.Array:
        """`rows` for whole heads, which are padded too."""
        return pad_to(self.rows(array), 2, SUBLANES)

    def from_rows(self, array: jax.Array, size: int) -> jax.Array:
        batch, queries, heads, _ = self.problem.query.shape
        group = self.problem.group
        if self.problem.mods:
            array = array[:, :, :size].reshape(batch, heads // group, size, group, -1)
            array = array[..., :queries].transpose(0, 4, 1, 3, 2)
        else:
            array = array[:, :, :size, : queries * group]
            array = array.reshape(batch, -1, size, queries, group).transpose(0, 3, 1, 4, 2)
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
        limits, group = limits_of(self.problem), self.problem.group
        if self.problem.mods:  # Here it sees nothing, since a mod may give anything for it.
            return jnp.tile(pad_to(limits, 2, self.blocks.rows), (1, 1, group))
        limits = jnp.repeat(limits, group, 2)
        return pad_to(limits, 2, self.blocks.rows, mode="edge")

    def key_segments(self) -> Any:
        """[B, S, 1], or None."""
        if self.problem.segment_ids is None:
            return None
        return pad_to(self.problem.segment_ids[1], 1, self.blocks.span, mode="edge")[..., None]

    def schedule(self) -> jax.Array:
        """Four numbers for each block of rows, flattened, for `visit`.

        They are the range of the blocks of keys that it sees, and of those that need no mask.
        The table of `skips` follows them.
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
        ranges = jnp.stack([start, stop, plain_start, plain_stop], -1).astype(jnp.int32).ravel()
        return ranges if self.skips is None else jnp.concatenate([ranges, self.skips.table()])

    def entry(self, batch: Any, row_block: Any) -> Any:
        """Where a block of rows is in the schedule."""
        return 4 * (batch * self.row_blocks + row_block)

    def place(self) -> Place | None:
        """In a kernel, where its block of rows is. Only mods need that."""
        return self.mods.place(*map(pl.program_id, range(3))) if self.problem.mods else None

    def visit(
        self,
        schedule: Any,
        entry: Any,
        span: Any,
        limits: Any,
        segments: Any,
        mods: Any,
        step: Callable[[Keys, Block, Callable[[jax.Array], jax.Array]], None],
    ) -> None:
        """In a kernel, calls `step(keys, block, mask)` for each block of the span that is seen."""
        size, per_span = self.blocks.keys, self.blocks.span // self.blocks.keys
        before, place = span * per_span, self.place()
        start = jnp.maximum(schedule[entry], before)
        stop = jnp.minimum(schedule[entry + 1], before + per_span)

        @pl.loop(start, jnp.maximum(start, stop))
        def _(number: Any) -> None:
            keys = Keys(number, pl.ds(pl.multiple_of((number - before) * size, size), size))
            block = self.mods.block(mods, place, keys)

            def mask(logits: jax.Array) -> jax.Array:
                index, offset = positions(logits.shape, 0), number * size
                seen = (limits[0:1] - offset <= index) & (index < limits[1:2] - offset)
                if segments is not None:
                    seen &= segments[keys.held] == limits[2:3]
                return jnp.where(block.seen(seen), logits, -jnp.inf)

            def take(is_plain: Any) -> None:
                jax.lax.cond(
                    is_plain,
                    lambda: step(keys, block, lambda x: x),
                    lambda: step(keys, block, mask),
                )

            in_range = (schedule[entry + 2] <= number) & (number < schedule[entry + 3])
            if self.skips is None or place is None:
                take(in_range)
            else:
                state = self.skips.state(schedule, place, number)
                is_whole = in_range & (state == block_mask.WHOLE)
                pl.when(state != block_mask.HIDDEN)(lambda: take(is_whole))
