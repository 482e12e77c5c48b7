"""Attention's gradients, in passes that each own their rows of the result and need no atomics.

With weights P and dP = dOut V^T, the logits' gradient is dS = P * (dP - sum(dOut * Out)). A pass
holds a tile of one side and streams the other. It holds (Q, dOut) and streams (K, V) for
dQ = dS K. With the sides swapped, the same products give the transposes of P and dS, as
dK = dS^T Q and dV = P^T dOut need them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.cuda.hopper import ROWS, WIDTH, round_up
from portakern._backends.cuda.mosaic import launch
from portakern._backends.cuda.mosaic.softmax import LOG2_E, Logits, cleaned, streamable
from portakern._backends.cuda.mosaic.visibility import Band, Mask

_WARPGROUPS = 2
_TILE = _WARPGROUPS * ROWS
_WIDEST_PAIR = 128  # the largest head size at which dK and dV fit in the registers together
_WIDEST_BUFFERED = 192  # and at which two streamed blocks fit in shared memory


def gradients(
    cotangent: jax.Array, saved: Any, arrays: tuple[Any, ...], options: dict[str, Any], size: int
) -> tuple[Any, ...]:
    """In the query, the key, the value and the sinks."""
    query, key, value = arrays
    out, residual = saved
    key, value = (cleaned(a, options["key_value_seq_lengths"]) for a in (key, value))
    expected = (cotangent.astype(jnp.float32) * out).sum(-1)
    residual = jnp.where(residual == -jnp.inf, 0, residual)
    rows = {2: round_up(query.shape[1], _TILE)}
    statistics = [launch.padded(a.mT, rows) for a in (residual * LOG2_E, expected)]
    run = functools.partial(_pass, statistics=statistics, logits=Logits.of(options), size=size)

    band, queries, keys = Band.of(query, key, options), (query, cotangent), (key, value)
    found = run(("query",), queries, keys, band)
    for names in [("key", "value")] if size <= _WIDEST_PAIR else [("key",), ("value",)]:
        found |= run(names, keys, queries, band.swapped())
    d_sinks = None
    if (sinks := options["sinks"]) is not None:
        weights = jnp.exp(sinks.astype(jnp.float32) - residual)
        d_sinks = -(weights * expected).sum((0, 1)).astype(sinks.dtype)
    named = zip(("query", "key", "value"), arrays, strict=True)
    return *(found[name][:, : a.shape[1], :, : a.shape[3]] for name, a in named), d_sinks


def _pass(
    names: tuple[str, ...],
    held: tuple[Any, Any],
    streamed: tuple[Any, Any],
    band: Band,
    *,
    statistics: Any,
    logits: Logits,
    size: int,
) -> dict[str, jax.Array]:
    batch, length, heads, _ = held[0].shape
    by_key, dtype, blocks = "query" not in names, held[0].dtype, pl.cdiv(length, _TILE)
    key_heads, query_heads = sorted((heads, streamed[0].shape[2]))
    members = query_heads // key_heads
    width, stages = WIDTH, 2 if size <= _WIDEST_BUFFERED else 1

    def body(
        position: Any, operands: Any, results: Any, first: Any, second: Any, ready: Any
    ) -> None:
        held, streamed, statistics, rules = operands
        b, key_head, order, member = position
        # A causal mask gives the first keys and the last queries the most work.
        block = order if by_key else blocks - 1 - order
        head = key_head if by_key else key_head * members + member
        mask = Mask(rules, b, block, width)

        def other_head(member: Any) -> Any:
            return key_head * members + member if by_key else key_head

        def compute(loop: Any) -> None:
            wg = launch.warpgroup(_WARPGROUPS)
            first_row = (block * _WARPGROUPS + wg) * ROWS
            span, tiles = pl.ds(first_row, ROWS), (first.at[wg], second.at[wg])
            for source, tile in zip(held, tiles, strict=True):
                plgpu.copy_gmem_to_smem(source.at[b, span, head], tile, ready.at[wg])
            own = [] if by_key else [launch.per_row(ref.at[b, head, span]) for ref in statistics]
            plgpu.barrier_wait(ready.at[wg])

            def step(indices: Any, fetched: Any, totals: Any) -> Any:
                def statistic(i: int) -> jax.Array:
                    vector = launch.per_column(fetched[f"statistic{i}"]) if by_key else own[i]
                    return launch.spread(vector, (ROWS, width), int(by_key))

                scores = logits.squashed(launch.row_products(tiles[0], fetched["side0"]))
                visible = mask.applied(scores, first_row, mask.first + indices[1], fetched)
                weights = jnp.exp2(visible * logits.gain - statistic(0))
                totals = dict(totals)
                if "value" in names:
                    narrow = weights.astype(dtype)
                if logits.cap is not None:
                    weights *= 1 - scores * scores
                if "value" in names:
                    totals["value"] = launch.add_product(totals["value"], narrow, fetched["side1"])
                if (name := names[0]) != "value":
                    d_weights = launch.row_products(tiles[1], fetched["side1"])
                    d_logits = (weights * (d_weights - statistic(1))).astype(dtype)
                    totals[name] = launch.add_product(totals[name], d_logits, fetched["side0"])
                if by_key:
                    launch.release_loads()
                return totals

            totals = loop(step, {name: launch.zeros(size) for name in names})
            copies = []
            for name, tile in zip(names, tiles, strict=False):
                total = totals[name] if name == "value" else totals[name] * logits.scale
                tile[...] = total.astype(dtype)
                copies.append((tile, results[name].at[b, span, head]))
            launch.write(*copies)

        sources = mask.sources(lambda _, j: mask.first + j)
        for i in range(2):
            sources[f"side{i}"] = (
                streamed[i],
                (None, width, None, size),
                lambda m, j: (b, mask.first + j, other_head(m), 0),
            )
            if by_key:
                sources[f"statistic{i}"] = (
                    statistics[i],
                    (None, None, width),
                    lambda m, j: (b, other_head(m), mask.first + j),
                )
        steps = (members if by_key else 1, mask.end - mask.first)
        launch.stream(compute, sources, steps=steps, stages=stages, warpgroups=_WARPGROUPS)

    tile = plgpu.SMEM((_WARPGROUPS, ROWS, size), dtype)
    return launch.launch(
        f"attention_{'_'.join(names)}_gradient",
        body,
        (
            [launch.padded(array, {1: blocks * _TILE, 3: size}) for array in held],
            [streamable(array, width, size) for array in streamed],
            statistics,
            band.rules(_TILE, width),
        ),
        dict.fromkeys(names, jax.ShapeDtypeStruct((batch, blocks * _TILE, heads, size), dtype)),
        grid=(batch, key_heads, blocks, 1 if by_key else members),
        warpgroups=_WARPGROUPS,
        scratch=(tile, tile, plgpu.Barrier(num_arrivals=2, num_barriers=_WARPGROUPS)),
    )
