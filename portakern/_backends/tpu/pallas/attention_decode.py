"""Attention for a few queries, which reads the cache once, where it lies.

[S, K, H] is taken as S * K keys, and every query head meets all of them; a mask keeps those of its
own key head. The matrix unit has rows to spare for that, and picking a head out of the cache's
tiles would cost more.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from portakern._backends.blockwise import block_mask
from portakern._backends.blockwise.sizes import count, pad_to
from portakern._backends.tpu.chips import SUBLANES, Chip
from portakern._backends.tpu.pallas import attention_layout as shared
from portakern._backends.tpu.pallas import diagonals, running_softmax
from portakern._backends.tpu.pallas.launch import Blocked, launch, nbytes
from portakern._backends.tpu.pallas.logits import Block, base_of
from portakern._backends.tpu.pallas.mods_by_token import ModsByToken
from portakern._backends.tpu.pallas.vectors import dot, finite, positions, select
from portakern._backends.tpu.problem import Problem
from portakern._backends.tpu.reads import Varies, reads_of
from portakern.extend import Mod


def attend(problem: Problem, block: int, chip: Chip) -> tuple[jax.Array, jax.Array]:
    """The result and the residual. `block` counts the keys of all heads."""
    batch, queries, heads, size = problem.query.shape
    _, keys, key_heads, value_size = problem.value.shape
    key, value = (a.reshape(batch, keys * key_heads, -1) for a in (problem.key, problem.value))

    def as_rows(array: jax.Array) -> jax.Array:
        return pad_to(array.reshape(array.shape[0], queries * heads, -1), 1, SUBLANES)

    first, end, ids = jnp.unstack(shared.limits_of(problem), axis=1)
    first, end = first * key_heads, end * key_heads
    own_head = jnp.arange(heads, dtype=jnp.int32) // (heads // key_heads)
    limits = jnp.broadcast_arrays(first[..., None], end[..., None], ids[..., None], own_head)
    start, stop = shared.seen_keys(first, end)
    query = as_rows(problem.query)
    rows, steps = query.shape[1], count(keys * key_heads, block)
    by_token = ModsByToken(queries, heads, key_heads, block)

    def block_at(b: Any, step: Any, start: Any, stop: Any, shown: Any = None) -> Any:
        """A block that no query sees is replaced by one that is seen, and so is not read."""
        last = jax.lax.div(jnp.maximum(stop[b] - 1, 0), block)
        step = jnp.minimum(jnp.maximum(step, jax.lax.div(start[b], block)), last)
        return step if shown is None else shown[b * steps + step]

    def by_rows(array: Any) -> Blocked:
        return array, pl.BlockSpec((None, *array.shape[1:]), lambda b, *_: (b, 0, 0))

    def by_keys(array: jax.Array) -> Blocked:
        shape = (None, block, array.shape[2])
        return array, pl.BlockSpec(shape, lambda b, *at: (b, block_at(b, *at), 0))

    def read(mod: Mod, kind: Varies, operand: jax.Array) -> Blocked:
        if kind is Varies.DIAGONAL:
            laid = by_token.diagonal(operand, diagonals.first_index(mod)[:, 0], keys)
        else:
            laid = by_token.rows(operand) if kind is Varies.ROW else by_token.keys(operand)

        def index(b: Any, *at: Any) -> tuple[Any, ...]:
            return b if len(laid) > 1 else 0, 0, 0 if kind is Varies.ROW else block_at(b, *at)

        return laid, pl.BlockSpec((None, laid.shape[1], min(laid.shape[2], block)), index)

    scalars = [start, stop]
    if problem.mask_mod is not None:
        shown = jnp.broadcast_to(problem.mask_mod().any((1, 2)), (batch, keys))
        shown = block_mask.any_in_blocks(jnp.repeat(shown, key_heads, 1), block)
        scalars.append(block_mask.next_shown(shown).ravel())
    segments = None
    if problem.segment_ids is not None:
        segments = (
            pad_to(jnp.repeat(problem.segment_ids[1], key_heads, 1), 1, block)[:, None],
            pl.BlockSpec((None, 1, block), lambda b, *at: (b, 0, block_at(b, *at))),
        )
    out = jax.ShapeDtypeStruct((batch, rows, value_size), query.dtype)
    results = launch(
        functools.partial(_kernel, problem),
        "attention_decode",
        chip,
        grid=(batch, steps),
        parallel=1,
        cost=shared.cost_of(
            problem, (size + value_size) * key_heads, nbytes(query, key, value, out)
        ),
        scalars=scalars,
        inputs={
            "query": by_rows(query),
            "key": by_keys(key),
            "value": by_keys(value),
            "scale": shared.scale_of(problem),
            "sinks": (
                as_rows(shared.sinks_of(problem))[0],
                pl.BlockSpec((rows, 1), lambda *_: (0, 0)),
            ),
            "limits": by_rows(as_rows(jnp.stack(limits, -1))),
            "segments": segments,
            "mods": {
                name: [read(mod, *each) for each in reads_of(mod)]
                for name, mod in problem.mods.items()
            },
        },
        outputs={
            "out": by_rows(out),
            "residual": by_rows(jax.ShapeDtypeStruct((batch, rows, 1), jnp.float32)),
        },
        scratch=running_softmax.scratch(rows, value_size),
    )
    return (
        results["out"][:, : queries * heads].reshape(batch, queries, heads, value_size),
        results["residual"][:, : queries * heads].reshape(batch, queries, heads),
    )


def _kernel(
    problem: Problem,
    start: Any,
    stop: Any,
    shown: Any = None,
    *,
    query: Any,
    key: Any,
    value: Any,
    scale: Any,
    sinks: Any,
    limits: Any,
    segments: Any,
    mods: Any,
    out: Any,
    residual: Any,
    peak: Any,
    total: Any,
    weighted: Any,
) -> None:
    b, step, block = pl.program_id(0), pl.program_id(1), key.shape[0]
    offset, key_heads, base = step * block, problem.key.shape[2], base_of(problem.mods)
    modded = Block(problem.mods, lambda name: [ref[...] for ref in mods[name]])

    pl.when(step == 0)(lambda: running_softmax.start(sinks, peak, total, weighted))

    def update(is_last: bool) -> None:
        index = positions((1, block), 1, offset)
        seen = (limits[:, 0:1] <= index) & (index < limits[:, 1:2])
        if key_heads > 1:
            head = running_softmax.head_of(index, key_heads)
            seen &= limits[:, 3:4] == head
        if segments is not None:
            seen &= limits[:, 2:3] == segments[...]
        products = dot(query[...], key[...], (1, 1))
        logits = modded.logits(products, scale[0], problem.logits_soft_cap)
        logits = jnp.where(modded.seen(seen), logits, -jnp.inf)
        old_peak = peak[...]
        peak[...] = new_peak = jnp.maximum(old_peak, logits.max(1, keepdims=True))
        weights, decay = (base.power(each - finite(new_peak)) for each in (logits, old_peak))
        total[...] = total[...] * decay + weights.sum(1, keepdims=True)
        weights, values = modded.dropout(weights)(weights), value[...]
        if is_last:  # What lies past the end may be NaN, which a weight of 0 would not remove.
            values = select(positions(values.shape, 0) < stop[b] - offset, values, 0)
        weighted[...] = weighted[...] * decay + dot(weights.astype(values.dtype), values)

    is_seen = (start[b] < offset + block) & (offset < stop[b])
    if shown is not None:
        is_seen &= shown[b * pl.num_programs(1) + step] == step

    @pl.when(is_seen)
    def _visit() -> None:
        jax.lax.cond(stop[b] < offset + block, lambda: update(True), lambda: update(False))

    pl.when(step == pl.num_programs(1) - 1)(
        lambda: running_softmax.finish(base, out, residual, peak, total, weighted)
    )
