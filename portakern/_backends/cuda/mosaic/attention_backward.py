"""Attention's gradients, in passes that each own their rows of the result.

With weights P and dP = dOut V^T, the logits' gradient is dS = P * (dP - sum(dOut * Out)). A pass
holds a tile of one side and streams the other. It holds (Q, dOut) and streams (K, V) for
dQ = dS K. With the sides swapped, the same products give the transposes of P and dS, as
dK = dS^T Q and dV = P^T dOut need them.

A fill such as -1e9 on a whole row swallows the log of the sum in the residual. So with a bias or a
`score_mod`, the queries' pass sums each row's weights again, and every gradient is divided by that.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from portakern._backends.blockwise import mods
from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda.mosaic import inline, vectors
from portakern._backends.cuda.mosaic.keys import cleaned
from portakern._backends.cuda.mosaic.launch import Program, padded, side_by_side
from portakern._backends.cuda.mosaic.logits import BIAS, Logits, Operand, Places, Slope
from portakern._backends.cuda.mosaic.vectors import finite, spread
from portakern._backends.cuda.mosaic.visibility import Band, Shown, Visits, shown_blocks
from portakern._backends.cuda.tiling import ROWS, WIDTH, gradient_block, most_warpgroups
from portakern.extend import needs_gradient

_WIDEST_PAIR = 128  # the largest head size at which dK and dV fit in the registers together
_WIDEST_BUFFERED = 192  # and at which two streamed blocks fit in shared memory


def gradients(
    sm: int,
    cotangent: jax.Array,
    saved: Any,
    arrays: tuple[Any, ...],
    options: Mapping[str, Any],
    size: int,
) -> tuple[Any, ...]:
    """In the query, the key, the value, the bias, the sinks and the `score_mod`."""
    query, key, value = arrays
    key, value = (cleaned(a, options["key_value_seq_lengths"]) for a in (key, value))
    logits, sinks, residual = Logits.of(options), options["sinks"], finite(saved[1])
    expected = (cotangent.astype(jnp.float32) * saved[0]).sum(-1)
    of_sinks = jnp.exp((-jnp.inf if sinks is None else sinks.astype(jnp.float32)) - residual)
    statistics = {"residual": residual * logits.unit, "expected": expected}
    passes, wanted = (
        _Passes(sm, (query, cotangent), (key, value), options, logits, size),
        _wanted(options),
    )

    found, _ = passes.run(
        ("query",), statistics | ({"sum": of_sinks} if logits.is_adjusted else {})
    )
    if logits.is_adjusted:
        statistics["share"] = found["share"].mT[:, : query.shape[1]]
        of_sinks *= statistics["share"]
    if size <= _WIDEST_PAIR and (logits.is_plain or size <= WIDTH):
        by_key, sums = passes.run(("key", "value"), statistics, wanted)
    else:
        by_key, sums = passes.run(("key",), statistics, wanted)
        by_key |= passes.run(("value",), statistics)[0]
    found |= by_key

    def cut(name: str, like: jax.Array) -> jax.Array:
        whole = found[name].reshape(*found[name].shape[:2], -1, size)
        return whole[:, : like.shape[1], :, : like.shape[3]]

    d_sinks = None if sinks is None else -(of_sinks * expected).sum((0, 1)).astype(sinks.dtype)
    d_bias, d_mod = _of_operands(options, dict(zip(wanted, sums, strict=True)))
    return *map(cut, ("query", "key", "value"), arrays), d_bias, d_sinks, d_mod


def _wanted(options: Mapping[str, Any]) -> list[int]:
    """`BIAS`, and the reads of `score_mod`, whose gradients will be used."""
    wanted = [BIAS] * any(needs_gradient("bias"))
    if (mod := options[mods.SCORE]) is not None:
        is_needed = needs_gradient(mods.SCORE)
        wanted += [read for read in mods.float_reads(mod) if is_needed[mod.reads[read].operand]]
    return wanted


def _of_operands(options: Mapping[str, Any], sums: dict[int, jax.Array]) -> tuple[Any, Any]:
    bias, mod = options["bias"], options[mods.SCORE]
    d_bias, d_operands = jax.tree.map(jnp.zeros_like, (bias, mod and list(mod.operands)))
    for read, total in sums.items():
        if read == BIAS:
            d_bias = total.reshape(bias.shape).astype(bias.dtype)
        else:
            like = d_operands[number := mod.reads[read].operand]
            d_operands[number] = like + total.reshape(like.shape).astype(like.dtype)
    return d_bias, mod and tuple(d_operands)


@dataclasses.dataclass(frozen=True)
class _Passes:
    sm: int
    queries: tuple[jax.Array, jax.Array]
    keys: tuple[jax.Array, jax.Array]
    options: Mapping[str, Any]
    logits: Logits
    size: int

    def run(
        self, names: tuple[str, ...], statistics: dict[str, jax.Array], wanted: Sequence[int] = ()
    ) -> tuple[dict[str, jax.Array], list[jax.Array]]:
        """The gradients in `names`, and the flat ones of the operands that are `wanted`."""
        by_key, size = "query" not in names, self.size
        held, streamed = (self.keys, self.queries) if by_key else (self.queries, self.keys)
        warpgroups = most_warpgroups(self.sm) if self.logits.is_plain else 1
        program = Program(f"attention_{'_'.join(names)}_gradient", self.sm, warpgroups)
        height, width = warpgroups * ROWS, gradient_block(self.sm, len(names) * size)
        (batch, length, heads, _), dtype = held[0].shape, held[0].dtype
        blocks, key_heads = pl.cdiv(length, height), self.keys[0].shape[2]
        members = self.queries[0].shape[2] // key_heads

        def body(position: Any, operands: Any, results: Any, *rest: Any) -> None:
            held, streamed, stacked, logits, rules = operands
            *sums, own, ready = rest
            b, key_head, order, member = position
            # A causal mask gives the first keys and the last queries the most work.
            block = order if by_key else blocks - 1 - order
            head = key_head if by_key else key_head * members + member
            visits = Visits(rules, b, block, width)

            def other_head(member: Any) -> Any:
                return key_head * members + member if by_key else key_head

            def compute(loop: Any) -> None:
                first_row = (block * warpgroups + program.warpgroup()) * ROWS
                span, columns = pl.ds(first_row, ROWS), pl.ds(head * size, size)
                tiles = [each.at[program.warpgroup()] for each in own]
                copies = zip((ref.at[b, span, columns] for ref in held), tiles, strict=True)
                program.fetch(list(copies), *ready)
                of_rows = {
                    name: vectors.per_row(stacked.at[b, head, i, span])
                    for i, name in enumerate(() if by_key else statistics)
                }

                def step(indices: Any, fetched: Any, totals: Any) -> Any:
                    column_block = visits.block(indices[1])
                    # Or ptxas keeps the address of each part of these tiles in registers.
                    tiles = [each.at[lax.optimization_barrier(program.warpgroup())] for each in own]

                    def statistic(name: str) -> jax.Array:
                        if not by_key:
                            return spread(of_rows[name], (ROWS, width))
                        block = fetched["statistics"].at[list(statistics).index(name)]
                        return spread(vectors.per_column(block), (ROWS, width), 1)

                    def places() -> Places:
                        pair = visits.indices(first_row, column_block)
                        if by_key:
                            return Places(b, other_head(indices[0]), pair[1], pair[0])
                        return Places(b, head, *pair)

                    products = program.cores.row_products(tiles[0], fetched["side0"])
                    scores, slope, slopes = logits.with_slopes(products, places(), wanted)
                    scores = visits.masked(scores, first_row, column_block, fetched, logits, places)
                    weights = logits.power(scores * logits.gain - statistic("residual"))
                    totals, factors = dict(totals), logits.dropout(places())
                    if "sum" in totals:
                        totals["sum"] += weights.sum(1)
                    elif "share" in statistics:
                        weights *= statistic("share")
                    kept = math.prod(factors, start=weights).astype(dtype)
                    if not logits.is_adjusted and slope is not None:
                        weights, slope = weights * slope, None  # which frees its registers
                    if "value" in names:
                        totals["value"] = program.cores.add_product(
                            totals["value"], kept, fetched["side1"]
                        )
                    if (name := names[0]) == "value":
                        return totals
                    d_weights = program.cores.row_products(tiles[1], fetched["side1"])
                    d_weights = math.prod(factors, start=d_weights)
                    d_logits = weights * (d_weights - statistic("expected"))
                    for ref, read, each in zip(sums, wanted, slopes, strict=True):
                        _add(ref, logits.operand(read), each, d_logits)
                    d_scaled = d_logits if slope is None else _times(d_logits, slope)
                    totals[name] = program.cores.add_product(
                        totals[name], d_scaled, fetched["side0"]
                    )
                    return totals

                start = {name: vectors.zeros(size) for name in names}
                totals = loop(step, start | {n: of_rows[n] for n in of_rows.keys() & {"sum"}})
                if "sum" in totals:
                    share = 1 / jnp.where(totals["sum"] == 0, 1.0, totals["sum"])
                    program.store(results["share"].at[b, head, span], share)
                    totals["query"] *= spread(share, (ROWS, size))
                for name, staging in zip(names, own, strict=False):
                    total = totals[name] if name == "value" else totals[name] * logits.scale
                    program.store(results[name].at[b, span, columns], total, staging)

            sources = {
                f"side{i}": (
                    ref,
                    (None, width, size),
                    lambda m, j: (b, visits.block(j), other_head(m)),
                )
                for i, ref in enumerate(streamed)
            }
            small = visits.sources()
            if by_key:
                shape = (None, None, len(statistics), width)
                small["statistics"] = (
                    stacked,
                    shape,
                    lambda m, j: (b, other_head(m), 0, visits.block(j)),
                )
            steps = (members if by_key else 1, visits.count)
            stages = 2 if size <= _WIDEST_BUFFERED else 1
            program.stream(compute, sources, small=small, steps=steps, stages=stages)

        rows = round_up(self.queries[0].shape[1], 2 * ROWS)
        columns = program.whole_blocks(streamed[0].shape[1], width)
        results = dict.fromkeys(
            names, jax.ShapeDtypeStruct((batch, blocks * height, heads * size), dtype)
        )
        if "sum" in statistics:
            results["share"] = jax.ShapeDtypeStruct((batch, heads, rows), jnp.float32)
        return program.launch(
            body,
            (
                [side_by_side(array, blocks * height, size) for array in held],
                [side_by_side(array, columns, size) for array in streamed],
                padded(jnp.stack([array.mT for array in statistics.values()], 2), {3: rows}),
                self.logits,
                self._rules(by_key, height, width),
            ),
            results,
            grid=(batch, key_heads, blocks, 1 if by_key else members),
            scratch=([program.tiles((ROWS, size), dtype)] * 2, program.arrivals(2)),
            sums=[jnp.zeros(self.logits.operand(read).flat.shape, jnp.float32) for read in wanted],
            is_exact=bool(self.logits.mods),
        )

    def _rules(self, by_key: bool, height: int, width: int) -> Any:
        shape = self.queries[0].shape[1], self.keys[0].shape[1]
        band = Band.of(self.queries[0].shape[0], shape, self.options)
        if not by_key:
            return band.rules(height, width, shown_blocks(self.options, shape, (height, width)))
        shown = shown_blocks(self.options, shape, (width, height))
        return band.swapped().rules(height, width, [Shown(a.mT, b.mT) for a, b in shown])


def _times(d_logits: jax.Array, slope: Any) -> jax.Array:
    """A slope need not be finite at a hidden key."""
    return jnp.where(d_logits == 0, 0.0, d_logits * slope)


def _add(total: Any, operand: Operand, slope: Slope, d_logits: jax.Array) -> None:
    """Adds a block's terms to an operand's gradient. Its columns are queries."""
    terms = _times(d_logits, slope.value)
    if len(operand.shape) == 4 and operand.shape[2] == 1:  # A whole row meets one element.
        is_first = vectors.indices(terms.shape, 1) == 0
        terms = jnp.where(is_first, spread(terms.sum(1), terms.shape), 0.0)
    inline.scatter_add(total, jnp.broadcast_to(slope.place, terms.shape), terms)
