"""Attention with a running softmax, for many queries, for a decoding step's few and for pages."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from portakern._backends.blockwise import block_mask, mods
from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda.mosaic import vectors
from portakern._backends.cuda.mosaic.keys import Dense, Paged
from portakern._backends.cuda.mosaic.launch import Program, side_by_side
from portakern._backends.cuda.mosaic.logits import Logits, Places
from portakern._backends.cuda.mosaic.vectors import finite, spread
from portakern._backends.cuda.mosaic.visibility import Band, Rules, Shown, Visits, shown_blocks
from portakern._backends.cuda.tiling import ROWS, most_warpgroups
from portakern.extend import Tiles

Results = tuple[jax.Array, jax.Array]  # the result and the residual


def attend(
    sm: int, query: jax.Array, keys: Dense, options: Mapping[str, Any], splits: int
) -> Results:
    """With `splits`, that many thread blocks share the keys that are visible at run time."""
    sizes, queries, lengths = keys.sizes, query.shape[1], options["key_value_seq_lengths"]
    band = Band.of(query.shape[0], (queries, sizes.length), options)
    if splits:
        program = Program("decode_attention", sm)
        shown = shown_blocks(options, band.shape, (queries, sizes.block))
        keys = keys.prepared(program, lengths, is_read_once=True)
        return _folded(program, query, keys, options, band, shown, splits=splits)
    # With two warpgroups, one's softmax overlaps the other's products.
    program = Program("attention", sm, most_warpgroups(sm))
    block = (program.warpgroups * ROWS, sizes.block)
    keys = keys.prepared(program, lengths, is_read_once=False)
    rules = band.rules(*block, shown_blocks(options, band.shape, block))
    out, peak, total = _run(program, query, keys, Logits.of(options), rules, options["sinks"])
    return out[0, :, :queries, :, : sizes.value_size], (peak + jnp.log(total))[0, :, :queries]


def attend_tiles(
    sm: int, keys: Paged, options: Mapping[str, Any], query: jax.Array, tiles: Tiles
) -> Results:
    """Each tile is a sequence of its own. Its keys are never split, so no bit follows the batch."""
    (count, height, _, _), sizes = query.shape, keys.sizes
    placed = {"is_causal": True, "query_offset": tiles.position, "query_seq_lengths": tiles.size}
    band, shown = Band.of(count, (height, sizes.length), {**options, **placed}), []
    if (mask := options[mods.MASK]) is not None:
        some = block_mask.shown_to_tiles(mask, tiles, height, sizes.length, sizes.block)[:, None]
        shown = [Shown(some, jnp.zeros_like(some))]
    return _folded(Program("paged_attention", sm), query, keys, options, band, shown, tiles=tiles)


def _folded(
    program: Program,
    query: jax.Array,
    keys: Dense | Paged,
    options: Mapping[str, Any],
    band: Band,
    shown: list[Shown],
    *,
    splits: int = 1,
    tiles: Tiles | None = None,
) -> Results:
    """The queries of all the heads that share a key head form one tile, so keys are read once."""
    (batch, queries, heads, _), key_heads = query.shape, keys.sizes.heads
    members = heads // key_heads
    rows = query.reshape(batch, queries, key_heads, members, -1).swapaxes(2, 3)
    rows = rows.reshape(batch, queries * members, key_heads, -1)
    rules = band.rules(ROWS, keys.sizes.block, shown, members)
    folding = _Folding(tiles and (tiles.sequence, tiles.row), members, splits)
    found = _run(program, rows, keys, Logits.of(options), rules, None, folding)

    def unfolded(array: jax.Array) -> jax.Array:
        rest = array.shape[4:]
        array = array[:, :, : queries * members]
        array = array.reshape(splits, batch, queries, members, key_heads, *rest).swapaxes(3, 4)
        return array.reshape(splits, batch, queries, heads, *rest)

    parts, peaks, totals = map(unfolded, found)
    sinks = -jnp.inf if options["sinks"] is None else options["sinks"].astype(jnp.float32)
    peak = finite(jnp.maximum(peaks.max(0), sinks))
    shares = totals * jnp.exp(peaks - peak)
    total = shares.sum(0) + jnp.exp(sinks - peak)
    out = (parts * (shares / _nonzero(total))[..., None]).sum(0)
    return out[..., : keys.sizes.value_size].astype(query.dtype), peak + jnp.log(total)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Folding:
    """`members` heads take turns along the rows. `origins` are each tile's sequence and row."""

    origins: Any = None
    members: int = dataclasses.field(default=1, metadata={"static": True})
    splits: int = dataclasses.field(default=1, metadata={"static": True})

    def origin(self, batch: Any) -> tuple[Any, Any]:
        return (batch, 0) if self.origins is None else tuple(ref[batch] for ref in self.origins)

    def places(self, origin: Any, head: Any, rows: jax.Array, keys: jax.Array) -> Places:
        if self.members > 1:
            head = head * self.members + lax.rem(rows, self.members)
            rows = lax.div(rows, self.members)
        return Places(origin[0], head, origin[1] + rows, keys)


def _run(
    program: Program,
    query: jax.Array,
    keys: Dense | Paged,
    logits: Logits,
    rules: Rules,
    sinks: Any,
    folding: _Folding | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each split's result, largest logit and sum of weights, as [splits, B, rows, N, ...].

    With `folding` the results are float32, since they are yet to be merged.
    """
    (batch, queries, heads, _), sizes = query.shape, keys.sizes
    members, rows = heads // sizes.heads, round_up(queries, program.warpgroups * ROWS)
    blocks, splits = rows // (program.warpgroups * ROWS), folding.splits if folding else 1
    is_final = folding is None

    def body(
        position: Any, operands: Any, results: Any, own: Any, ready: Any, scratch: Any
    ) -> None:
        query, keys, logits, rules, sinks, folding = operands
        b, split, key_head, countdown, member = position
        # A causal mask gives the last queries the most work, so they start first.
        block, head = blocks - 1 - countdown, key_head * members + member
        visits, origin = Visits(rules, b, block, sizes.block, split, splits), folding.origin(b)

        def compute(loop: Any) -> None:
            first_row = (block * program.warpgroups + program.warpgroup()) * ROWS
            span, columns = pl.ds(first_row, ROWS), pl.ds(head * sizes.size, sizes.size)
            tile = own.at[program.warpgroup()]
            program.fetch([(query.at[b, span, columns], tile)], *ready)

            def step(indices: Any, fetched: Any, state: Any) -> Any:
                column_block = visits.block(indices[0])

                def places() -> Places:
                    return folding.places(origin, head, *visits.indices(first_row, column_block))

                products = program.cores.row_products(tile, fetched["key"])
                scores = logits.scores(products, places())
                scores = visits.masked(scores, first_row, column_block, fetched, logits, places)
                return _update(program, state, scores, fetched["value"], logits, places())

            sink = None if sinks is None else sinks[head]
            peak, total, weighted = loop(step, _start(sizes.size, sink))
            out = weighted * spread(1 / _nonzero(total), weighted.shape)
            program.store(results[0].at[split, b, span, columns], out, *[own] * is_final)
            for ref, vector in zip(results[1:], (peak / logits.unit, total), strict=True):
                program.store(ref.at[split, b, head, span], vector)

        keys.stream(program, compute, visits, origin[0], key_head, *scratch)

    per_row = jax.ShapeDtypeStruct((splits, batch, heads, rows), jnp.float32)
    dtype = query.dtype if is_final else jnp.float32
    sinks = None if sinks is None else sinks.astype(jnp.float32) * logits.unit
    (out, peak, total), _ = program.launch(
        body,
        (side_by_side(query, rows, sizes.size), keys, logits, rules, sinks, folding or _Folding()),
        (jax.ShapeDtypeStruct((splits, batch, rows, heads * sizes.size), dtype), per_row, per_row),
        grid=(batch, splits, sizes.heads, blocks, members),
        scratch=(
            program.tiles((ROWS, sizes.size), query.dtype),
            program.arrivals(1),
            keys.scratch(program, query.dtype),
        ),
        is_exact=bool(logits.mods),
    )
    return out.reshape(splits, batch, rows, heads, sizes.size), peak.mT, total.mT


def _start(size: int, sink: Any) -> Any:
    """Each row's largest logit, its sum of weights and its weighted values."""
    values = (-jnp.inf, 0) if sink is None else (sink, jnp.where(sink == -jnp.inf, 0.0, 1.0))
    return *map(vectors.for_each_row, values), vectors.zeros(size)


def _update(
    program: Program, state: Any, scores: jax.Array, values: Any, logits: Logits, places: Places
) -> Any:
    peak, total, weighted = state
    new_peak = jnp.maximum(peak, scores.max(1) * logits.gain)
    shift = finite(new_peak)
    weights = logits.power(scores * logits.gain - spread(shift, scores.shape))
    decay = logits.power(peak - shift)
    total = total * decay + weights.sum(1)
    for factors in logits.dropout(places):
        weights *= factors
    weighted *= spread(decay, weighted.shape)
    return new_peak, total, program.cores.add_product(weighted, weights, values)


def _nonzero(total: jax.Array) -> jax.Array:
    return jnp.where(total == 0, 1.0, total)
