"""Attention for many queries, with a running softmax. See `attention_layout.py`."""

import dataclasses
import functools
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
from portakern._backends.tpu.pallas.mods_by_head import Keys
from portakern._backends.tpu.pallas.vectors import dot, finite
from portakern._backends.tpu.problem import Blocks, Problem


def attend(problem: Problem, blocks: Blocks, chip: Chip) -> tuple[jax.Array, jax.Array]:
    """The result and the residual."""
    layout = Layout(problem, blocks)
    results = _launch(layout, chip, with_values=True)
    return (
        layout.from_rows(results["out"], problem.value.shape[3]),
        layout.from_rows(results["residual"], 1)[..., 0],
    )


def sums(problem: Problem, blocks: Blocks, chip: Chip) -> tuple[jax.Array, jax.Array]:
    """The residual's two terms: each row's largest logit, and the log of its sum beside that."""
    layout = Layout(dataclasses.replace(problem, dropout_mod=None), blocks)
    results = _launch(layout, chip, with_values=False)
    peak, rest = (layout.from_rows(results[name], 1)[..., 0] for name in ("out", "residual"))
    return peak, rest


def _launch(layout: Layout, chip: Chip, *, with_values: bool) -> dict[str, jax.Array]:
    problem, blocks = layout.problem, layout.blocks
    query, key = layout.heads(problem.query), layout.keys(problem.key)
    value = layout.keys(problem.value) if with_values else None
    value_size = 0 if value is None else value.shape[3]
    batch, key_heads, _, rows = query.shape
    spans, per_span = key.shape[2] // blocks.span, blocks.span // blocks.keys

    def span_at(b: Any, k: Any, i: Any, span: Any, schedule: Any) -> Any:
        """A span that the rows do not see is replaced by one that they do, and so is not read."""
        entry = layout.entry(b, i)
        first = jax.lax.div(schedule[entry], per_span)
        last = jax.lax.div(jnp.maximum(schedule[entry + 1] - 1, 0), per_span)
        span = jnp.minimum(jnp.maximum(span, first), last)
        if layout.skips is None:
            return span
        return layout.skips.span(schedule, layout.mods.place(b, k, i), span)

    def by_rows(array: Any) -> Blocked:
        shape = (None, None, array.shape[2], blocks.rows)
        return array, pl.BlockSpec(shape, lambda b, k, i, *_: (b, k, 0, i))

    def by_keys(array: jax.Array) -> Blocked:
        shape = (None, None, blocks.span, array.shape[3])
        return array, pl.BlockSpec(shape, lambda b, k, *at: (b, k, span_at(b, k, *at), 0))

    residual = jax.ShapeDtypeStruct((batch, key_heads, 1, rows), jnp.float32)
    out = jax.ShapeDtypeStruct((batch, key_heads, value_size, rows), query.dtype)
    out = out if with_values else residual
    segments = layout.key_segments()
    by_segments = pl.BlockSpec((None, blocks.span, 1), lambda b, *at: (b, span_at(b, *at), 0))
    statistic = pltpu.VMEM((1, blocks.rows), jnp.float32)
    reads = 1 if spans == 1 else layout.row_blocks
    return launch(
        functools.partial(_kernel, layout),
        "attention" if with_values else "attention_sums",
        chip,
        grid=(batch, key_heads, layout.row_blocks, spans),
        parallel=3,
        cost=shared.cost_of(
            problem,
            query.shape[2] + value_size,
            nbytes(query, out, residual) + reads * nbytes(key, value),
        ),
        scalars=[layout.schedule()],
        inputs={
            "query": by_rows(query),
            "key": by_keys(key),
            "value": None if value is None else by_keys(value),
            "scale": shared.scale_of(problem),
            "sinks": (
                layout.rows(shared.sinks_of(problem)[..., None])[0],
                pl.BlockSpec((None, 1, blocks.rows), lambda b, k, i, *_: (k, 0, i)),
            ),
            "limits": (
                layout.limits(),
                pl.BlockSpec((None, 3, blocks.rows), lambda b, k, i, *_: (b, 0, i)),
            ),
            "segments": None if segments is None else (segments, by_segments),
            "mods": layout.mods.inputs(span_at),
        },
        outputs={"out": by_rows(out), "residual": by_rows(residual)},
        scratch={
            "peak": statistic,
            "total": statistic,
            "weighted": pltpu.VMEM((value_size, blocks.rows), jnp.float32) if with_values else None,
        },
    )


def _kernel(
    layout: Layout,
    schedule: Any,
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
    """With no `value`, `out` and `residual` get the two results of `sums`."""
    span, base = pl.program_id(3), base_of(layout.problem.mods)

    @pl.when(span == 0)
    def _start() -> None:
        peak[...] = sinks[...]
        total[...] = jnp.where(sinks[...] == -jnp.inf, 0.0, 1.0)
        if value is not None:
            weighted[...] = jnp.zeros_like(weighted)

    def step(keys: Keys, block: Block, mask: Any) -> None:
        products = dot(key[keys.held], query[...])
        logits = mask(block.logits(products, scale[0], layout.problem.logits_soft_cap))
        old_peak = peak[...]
        peak[...] = new_peak = jnp.maximum(old_peak, logits.max(0, keepdims=True))
        weights, decay = (base.power(each - finite(new_peak)) for each in (logits, old_peak))
        total[...] = total[...] * decay + weights.sum(0, keepdims=True)
        if value is not None:
            added = dot(
                value[keys.held], block.dropout(weights)(weights).astype(value.dtype), (0, 0)
            )
            weighted[...] = weighted[...] * decay + added

    entry = layout.entry(pl.program_id(0), pl.program_id(2))
    layout.visit(schedule, entry, span, limits, segments, mods, step)

    @pl.when(span == pl.num_programs(3) - 1)
    def _finish() -> None:
        sums = total[...]
        if value is None:
            out[...], residual[...] = peak[...] * (1 / base.unit), jnp.log(sums)
        else:
            out[...] = (weighted[...] * (1 / jnp.where(sums == 0, 1, sums))).astype(out.dtype)
            residual[...] = peak[...] * (1 / base.unit) + jnp.log(sums)
