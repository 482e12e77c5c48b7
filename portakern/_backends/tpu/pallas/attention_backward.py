"""Attention's three gradients in one pass, of five products. See `attention_layout.py`.

A span of keys and the sums of its gradients stay in VMEM while every block of rows goes by. Longer
sequences take a call for each span, so that the memory stays linear in the length.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.tpu.chips import Chip
from portakern._backends.tpu.pallas import attention_layout as shared
from portakern._backends.tpu.pallas.attention_layout import Layout
from portakern._backends.tpu.pallas.launch import Blocked, launch, nbytes
from portakern._backends.tpu.pallas.logits import Block, base_of
from portakern._backends.tpu.pallas.mods_by_head import Gradients, Keys
from portakern._backends.tpu.pallas.vectors import chunk_at, dot, for_each
from portakern._backends.tpu.problem import Blocks, Problem


def gradients(
    problem: Problem,
    cotangent: jax.Array,
    residual: Sequence[jax.Array],
    expected: jax.Array,
    reads: Sequence[int],
    blocks: Blocks,
    chip: Chip,
) -> tuple[Any, ...]:
    """Those of the query, the key and the value, and of `score_mod`'s operands or else None.

    Args:
      residual: finite terms that add up to it.
      expected: each row's sum of the cotangent times the result.
      reads: those of `score_mod` whose gradients are needed.
    """
    layout, unit = Layout(problem, blocks), base_of(problem.mods).unit
    d_mod = Gradients(layout.mods, reads)
    query, d_out = layout.heads(problem.query), layout.heads(cotangent)
    key, value = layout.keys(problem.key), layout.keys(problem.value)
    # A row of padding has a cotangent of 0, and so adds nothing.
    statistics = layout.rows(jnp.stack([*(term * unit for term in residual), expected], -1))
    schedule, limits, segments = layout.schedule(), layout.limits(), layout.key_segments()
    batch, key_heads, keys, _ = key.shape
    spans = keys // blocks.span

    def by_rows(array: Any) -> Blocked:
        shape = (None, None, array.shape[2], blocks.rows)
        return array, pl.BlockSpec(shape, lambda b, k, i, *_: (b, k, 0, i))

    def by_keys(array: jax.Array) -> Blocked:
        shape = (None, None, blocks.span, array.shape[3])
        return array, pl.BlockSpec(shape, lambda b, k, i, _, span: (b, k, span[0], 0))

    def gradient_of(array: jax.Array) -> Blocked:
        shape = (blocks.span, array.shape[3])
        result = jax.ShapeDtypeStruct((batch, key_heads, *shape), array.dtype)
        return result, pl.BlockSpec((None, None, *shape), lambda b, k, *_: (b, k, 0, 0))

    by_segments = pl.BlockSpec((None, blocks.span, 1), lambda b, k, i, _, span: (b, span[0], 0))
    d_query = jax.ShapeDtypeStruct(query.shape, query.dtype if spans == 1 else jnp.float32)
    cost = shared.cost_of(
        problem,
        3 * key.shape[3] + 2 * value.shape[3],
        nbytes(query, d_out, statistics, d_query) + 2 * nbytes(key, value) // spans,
        calls=spans,
    )

    def over_span(span: jax.Array) -> tuple[jax.Array, Any, Any]:
        results = launch(
            functools.partial(_kernel, layout, d_mod),
            "attention_backward",
            chip,
            grid=(batch, key_heads, layout.row_blocks),
            parallel=2,
            cost=cost,
            scalars=[schedule, span.reshape(1)],
            inputs={
                "query": by_rows(query),
                "d_out": by_rows(d_out),
                "statistics": by_rows(statistics),
                "key": by_keys(key),
                "value": by_keys(value),
                "scale": shared.scale_of(problem),
                "limits": (
                    limits,
                    pl.BlockSpec((None, 3, blocks.rows), lambda b, k, i, *_: (b, 0, i)),
                ),
                "segments": None if segments is None else (segments, by_segments),
                "mods": layout.mods.inputs(lambda b, k, i, _, span: span[0]),
            },
            outputs={
                "d_query": by_rows(d_query),
                "d_key": gradient_of(key),
                "d_value": gradient_of(value),
                "d_reads": d_mod.outputs(),
            },
            scratch={
                "query_sum": pltpu.VMEM((query.shape[2], blocks.rows), jnp.float32),
                "key_sum": pltpu.VMEM((blocks.span, key.shape[3]), jnp.float32),
                "value_sum": pltpu.VMEM((blocks.span, value.shape[3]), jnp.float32),
            },
        )
        return results["d_query"], results["d_reads"], (results["d_key"], results["d_value"])

    def add_span(totals: Any, span: jax.Array) -> tuple[Any, Any]:
        part, terms, others = over_span(span)
        return (totals[0] + part, d_mod.with_span(totals[1], terms, span)), others

    def from_spans(stack: jax.Array, like: jax.Array) -> jax.Array:
        stack = stack.reshape(spans, batch, key_heads, blocks.span, -1).transpose(1, 0, 3, 2, 4)
        return stack.reshape(batch, keys, key_heads, -1)[:, : like.shape[1], :, : like.shape[3]]

    if spans == 1:
        total, terms, (d_key, d_value) = over_span(jnp.int32(0))
        d_reads = d_mod.with_span(d_mod.zeros(), terms, 0)
    else:
        indices = jnp.arange(spans, dtype=jnp.int32)
        zeros = jnp.zeros_like(d_query), d_mod.zeros()
        (total, d_reads), (d_key, d_value) = jax.lax.scan(add_span, zeros, indices)
    return (
        layout.from_rows(total.astype(query.dtype), problem.query.shape[3]),
        from_spans(d_key, problem.key),
        from_spans(d_value, problem.value),
        d_mod.of_operands(d_reads),
    )


def _kernel(
    layout: Layout,
    d_mod: Gradients,
    schedule: Any,
    span: Any,
    *,
    query: Any,
    d_out: Any,
    statistics: Any,
    key: Any,
    value: Any,
    scale: Any,
    limits: Any,
    segments: Any,
    mods: Any,
    d_query: Any,
    d_key: Any,
    d_value: Any,
    d_reads: Any,
    query_sum: Any,
    key_sum: Any,
    value_sum: Any,
) -> None:
    row_block, size = pl.program_id(2), layout.blocks.keys
    base, place = base_of(layout.problem.mods), layout.place()
    *residual, expected = (slice(row, row + 1) for row in range(statistics.shape[0]))

    def clear(block: Any) -> None:
        for sums in (key_sum, value_sum):
            sums[chunk_at(block, size)] = jnp.zeros((size, sums.shape[1]), sums.dtype)

    def step(where: Keys, block: Block, mask: Any) -> None:
        keys = where.held
        products = dot(key[keys], query[...])
        capped, squashed = block.capped(products, scale[0], layout.problem.logits_soft_cap)
        logits, *slopes = block.with_slopes(capped, d_mod.reads)
        logits = mask(logits)
        for term in residual:
            logits -= statistics[term]
        weights = base.power(logits)
        dropped = block.dropout(weights)
        value_sum[keys] += dot(dropped(weights).astype(d_out.dtype), d_out[...], (1, 1))
        d_logits = weights * (dropped(dot(value[keys], d_out[...])) - statistics[expected])
        if slopes:  # They need not be finite at a hidden key.
            d_logits, *terms = [jnp.where(weights == 0, 0, d_logits * each) for each in slopes]
            d_mod.add(d_reads, place, where, terms)
        if squashed is not None:
            d_logits *= 1 - squashed * squashed
        d_logits = d_logits.astype(query.dtype)
        key_sum[keys] += dot(d_logits, query[...], (1, 1))
        query_sum[...] += dot(key[keys], d_logits, (0, 0))

    def store(block: Any) -> None:
        keys = chunk_at(block, size)
        d_key[keys] = (key_sum[keys] * scale[0]).astype(d_key.dtype)
        d_value[keys] = value_sum[keys].astype(d_value.dtype)

    pl.when(row_block == 0)(lambda: for_each(key.shape[0] // size, clear))
    query_sum[...] = jnp.zeros_like(query_sum)
    d_mod.clear(d_reads, place)
    entry = layout.entry(pl.program_id(0), row_block)
    layout.visit(schedule, entry, span[0], limits, segments, mods, step)
    d_query[...] = (query_sum[...] * scale[0]).astype(d_query.dtype)
    pl.when(row_block == layout.row_blocks - 1)(lambda: for_each(key.shape[0] // size, store))
