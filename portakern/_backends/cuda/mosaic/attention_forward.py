"""Attention with a running softmax, for many queries and for a decoding step's few."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.cuda.hopper import ROWS, round_up
from portakern._backends.cuda.mosaic import launch
from portakern._backends.cuda.mosaic.softmax import LOG2_E, TMA_ROWS, Logits, cleaned, streamable
from portakern._backends.cuda.mosaic.visibility import Band, Mask


def prefill(
    arrays: tuple[Any, ...], options: dict[str, Any], *, size: int, key_block: int, stages: int
) -> tuple[jax.Array, jax.Array]:
    """Two warpgroups share each block of keys, so one's softmax overlaps the other's products."""
    query, key, value = arrays
    batch, queries, heads, _ = query.shape
    key_heads, warpgroups = key.shape[2], 2
    members, rows = heads // key_heads, round_up(queries, warpgroups * ROWS)
    blocks = rows // (warpgroups * ROWS)

    def body(position: Any, operands: Any, results: Any, own: Any, sums: Any, ready: Any) -> None:
        query, key, value, sinks, rules = operands
        b, key_head, countdown, member = position
        # A causal mask gives the last queries the most work, so they start first.
        block, head = blocks - 1 - countdown, key_head * members + member
        mask = Mask(rules, b, block, key_block)

        def compute(loop: Any) -> None:
            wg = launch.warpgroup(warpgroups)
            first_row = (block * warpgroups + wg) * ROWS
            span, tile = pl.ds(first_row, ROWS), own.at[wg]
            plgpu.copy_gmem_to_smem(query.at[b, span, head], tile, ready.at[wg])
            plgpu.barrier_wait(ready.at[wg])

            def step(indices: Any, fetched: Any, state: Any) -> Any:
                where = (first_row, mask.first + indices[0])
                return _update(state, tile, fetched, Logits.of(options), mask, where)

            out, log_sum = _finish(loop(step, _start(size, None if sinks is None else sinks[head])))
            tile[...] = out.astype(tile.dtype)
            sums[wg] = log_sum
            launch.write(
                (tile, results[0].at[b, span, head]), (sums.at[wg], results[1].at[b, head, span])
            )

        sources = _sources(key, value, (b, key_head), mask, mask.first, key_block)
        steps = (mask.end - mask.first,)
        launch.stream(compute, sources, steps=steps, stages=stages, warpgroups=warpgroups)

    sinks = options["sinks"]
    out, log_sums = launch.launch(
        "attention",
        body,
        (
            launch.padded(query, {1: rows, 3: size}),
            streamable(key, key_block, size),
            streamable(cleaned(value, options["key_value_seq_lengths"]), key_block, size),
            None if sinks is None else sinks.astype(jnp.float32) * LOG2_E,
            Band.of(query, key, options).rules(warpgroups * ROWS, key_block),
        ),
        (
            jax.ShapeDtypeStruct((batch, rows, heads, size), query.dtype),
            jax.ShapeDtypeStruct((batch, heads, rows), jnp.float32),
        ),
        grid=(batch, key_heads, blocks, members),
        warpgroups=warpgroups,
        scratch=(
            plgpu.SMEM((warpgroups, ROWS, size), query.dtype),
            plgpu.SMEM((warpgroups, ROWS), jnp.float32),
            plgpu.Barrier(num_barriers=warpgroups),
        ),
    )
    return out[:, :queries, :, : value.shape[3]], log_sums.mT[:, :queries]


def decode(
    arrays: tuple[Any, ...],
    options: dict[str, Any],
    *,
    size: int,
    key_block: int,
    stages: int,
    splits: int,
) -> tuple[jax.Array, jax.Array]:
    """The queries of all the heads that share a key head form one tile, so the cache is read once.

    `splits` thread blocks share the keys that are visible at run time, and XLA merges their parts.
    """
    query, key, value = arrays
    batch, queries, heads, _ = query.shape
    key_heads = key.shape[2]
    members = heads // key_heads
    rows = round_up(queries * members, TMA_ROWS)

    def body(position: Any, operands: Any, results: Any, tile: Any, ready: Any) -> None:
        query, key, value, lengths, rules = operands
        b, split, key_head = position
        plgpu.copy_gmem_to_smem(query.at[b, key_head], tile, ready)
        mask = Mask(rules, b, 0, key_block)
        share = lax.div(mask.end - mask.first + splits - 1, splits)
        first = mask.first + split * share
        length = None if lengths is None else lengths[b]

        def step(indices: Any, fetched: Any, state: Any) -> Any:
            block = first + indices[0]
            if length is not None:
                _clean(fetched["value"], length - block * key_block)
            return _update(state, tile, fetched, Logits.of(options), mask, (0, block))

        def compute(loop: Any) -> None:
            plgpu.barrier_wait(ready)
            out, log_sum = _finish(loop(step, _start(size, None)))

            def store(part: Any, sums: Any) -> None:
                part[...], sums[...] = out, log_sum
                parts, log_sums = (ref.at[b, key_head, split] for ref in results)
                launch.write((part.at[:rows], parts), (sums, log_sums))

            # Allocated after the pipeline, whose memory it then reuses.
            pl.run_scoped(store, *(plgpu.SMEM(a.shape, a.dtype) for a in (out, log_sum)))

        sources = _sources(key, value, (b, key_head), mask, first, key_block)
        steps = (jnp.maximum(jnp.minimum(mask.end - first, share), 0),)
        launch.stream(compute, sources, steps=steps, stages=stages, warpgroups=1)

    band = Band.of(query, key, options)
    folded = query.reshape(batch, queries, key_heads, members, -1).swapaxes(1, 2)
    parts, log_sums = launch.launch(
        "decode_attention",
        body,
        (
            launch.padded(folded.reshape(batch, key_heads, -1, query.shape[3]), {2: ROWS, 3: size}),
            streamable(key, key_block, size),
            streamable(value, key_block, size),
            None if options["key_value_seq_lengths"] is None else band.lengths[1],
            band.rules(ROWS, key_block, members),
        ),
        (
            jax.ShapeDtypeStruct((batch, key_heads, splits, rows, size), jnp.float32),
            jax.ShapeDtypeStruct((batch, key_heads, splits, ROWS), jnp.float32),
        ),
        grid=(batch, splits, key_heads),
        warpgroups=1,
        scratch=(plgpu.SMEM((ROWS, size), query.dtype), plgpu.Barrier()),
    )

    def unfolded(array: jax.Array) -> jax.Array:
        """[B, K, splits, rows, ...] as [splits, B, T, N, ...]."""
        rest = array.shape[4:]
        array = array[:, :, :, : queries * members]
        array = array.reshape(batch, key_heads, splits, queries, members, *rest)
        return jnp.moveaxis(array, (2, 3), (0, 2)).reshape(splits, batch, queries, heads, *rest)

    out, residual = _merged(unfolded(parts), unfolded(log_sums), options["sinks"])
    return out[..., : value.shape[3]].astype(query.dtype), residual


def _merged(parts: jax.Array, log_sums: jax.Array, sinks: Any) -> tuple[jax.Array, jax.Array]:
    residual = jax.nn.logsumexp(log_sums, 0)
    if sinks is not None:
        residual = jnp.logaddexp(residual, sinks.astype(jnp.float32))
    shares = jnp.exp(log_sums - _finite(residual))
    return (parts * shares[..., None]).sum(0), residual


def _sources(key: Any, value: Any, head: Any, mask: Mask, first: Any, block: int) -> dict[str, Any]:
    shape = (None, block, None, key.shape[3])

    def index(step: Any) -> Any:
        return head[0], first + step, head[1], 0

    blocks = {"key": (key, shape, index), "value": (value, shape, index)}
    return blocks | mask.sources(lambda step: first + step)


def _clean(values: Any, count: Any) -> None:
    """Zeros the rows from `count` on, in shared memory: a pass over the cache would cost more."""

    @pl.when(count < values.shape[0])
    def _() -> None:
        for start in range(0, values.shape[0], ROWS):
            part = values.at[start : start + ROWS]
            inside = launch.indices(part.shape, 0) < count - start
            part[...] = jnp.where(inside, part[...], 0)
        plgpu.commit_smem()


def _start(size: int, sink: Any) -> Any:
    """Each row's largest logit, its sum of weights and its weighted values."""
    peak, total = (-jnp.inf, 0) if sink is None else (sink, 1)
    vectors = (jnp.full((ROWS,), value, jnp.float32) for value in (peak, total))
    return *(plgpu.layout_cast(vector, launch.PER_ROW) for vector in vectors), launch.zeros(size)


def _update(state: Any, query: Any, fetched: Any, logits: Logits, mask: Mask, where: Any) -> Any:
    peak, total, weighted = state
    scores = logits.squashed(launch.row_products(query, fetched["key"]))
    scores = mask.applied(scores, where[0], where[1], fetched)
    new_peak = jnp.maximum(peak, scores.max(1) * logits.gain)
    shift = _finite(new_peak)
    weights = jnp.exp2(scores * logits.gain - launch.spread(shift, scores.shape))
    decay = jnp.exp2(peak - shift)
    total = total * decay + weights.sum(1)
    weighted *= launch.spread(decay, weighted.shape)
    weighted = launch.add_product(weighted, weights.astype(query.dtype), fetched["value"])
    return new_peak, total, weighted


def _finish(state: Any) -> tuple[jax.Array, jax.Array]:
    peak, total, weighted = state
    total = jnp.where(total == 0, 1.0, total)
    return weighted * launch.spread(1 / total, weighted.shape), peak / LOG2_E + jnp.log(total)


def _finite(peak: jax.Array) -> jax.Array:
    return jnp.where(peak == -jnp.inf, 0.0, peak)
