"""Products of tiles of rows with 16-bit weights, and the weights' gradient."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda.mosaic import launch, products, tiles
from portakern._backends.cuda.mosaic.launch import Program
from portakern._backends.cuda.tiling import ROWS, WIDTH, has_wgmma

_DEPTH = WIDTH


def product(
    x: jax.Array,
    w: jax.Array,
    layout: tiles.Tiles,
    *,
    sm: int,
    width: int,
    stages: int,
    transposed: bool = False,
) -> jax.Array:
    """Each tile of `x` times its group's weight, or that weight's transpose."""
    depth, columns = w.shape[:0:-1] if transposed else w.shape[1:]
    w = launch.padded(w, {axis: round_up(w.shape[axis], WIDTH) for axis in (1, 2)})
    stored, warpgroups = round_up(columns, WIDTH), layout.height // ROWS
    program = Program("ragged_dot_transposed" if transposed else "ragged_dot", sm, warpgroups)
    width = _block_width(sm, width, stored)
    grid = tiles.banded(layout.most, pl.cdiv(stored, width))

    def body(position: Any, operands: Any, result: Any, *staging: Any) -> None:
        x, w, groups = operands
        band, column, place = position
        row, group = band * grid[2] + place, groups[band, place]

        def factors(own: Any, fetched: Any) -> Any:
            right = products.transposed(fetched["w"]) if transposed else fetched["w"]
            return fetched["x"].at[own] if own else fetched["x"], right

        def destination(wg: Any) -> Any:
            return result.at[
                pl.ds((row * warpgroups + wg) * ROWS, ROWS), pl.ds(column * width, width)
            ]

        sources: Any = {"x": (x, (layout.height, _DEPTH), lambda k: (row, k))}
        if transposed:
            sources["w"] = (w, (None, width, _DEPTH), lambda k: (group, column, k))
        else:
            sources["w"] = (w, (None, _DEPTH, width), lambda k: (group, k, column))

        @pl.when(group >= 0)
        def _() -> None:
            steps = pl.cdiv(depth, _DEPTH)
            _multiply(program, sources, factors, steps, stages, destination, *staging)

    return program.launch(
        body,
        (launch.padded(x, {1: round_up(depth, WIDTH)}), w, tiles.filled(layout.groups, grid)),
        jax.ShapeDtypeStruct((x.shape[0], stored), x.dtype),
        grid=grid,
        scratch=program.staging((ROWS, width), x.dtype),
    )[0][:, :columns]


def weight_gradient(
    x: jax.Array, cotangent: jax.Array, layout: tiles.Tiles, *, sm: int, width: int, stages: int
) -> jax.Array:
    """`x.T @ cotangent` over each group's tiles, of which there must be at least one."""
    depth, columns, warpgroups = x.shape[1], cotangent.shape[1], layout.height // ROWS
    stored = round_up(depth, layout.height), round_up(columns, WIDTH)
    width, per_tile = _block_width(sm, width, stored[1]), layout.height // _DEPTH
    program = Program("ragged_dot_weight_gradient", sm, warpgroups)

    def body(position: Any, operands: Any, result: Any, *staging: Any) -> None:
        x, cotangent, firsts, counts = operands
        group, column, row = position
        first = firsts[group]

        def factors(own: Any, fetched: Any) -> Any:
            left = fetched["x"].at[:, own] if own else fetched["x"]
            return products.transposed(left), fetched["cotangent"]

        def destination(wg: Any) -> Any:
            rows = pl.ds((row * warpgroups + wg) * ROWS, ROWS)
            return result.at[group, rows, pl.ds(column * width, width)]

        sources = {
            "x": (x, (_DEPTH, layout.height), lambda i: (first + i, row)),
            "cotangent": (cotangent, (_DEPTH, width), lambda i: (first + i, column)),
        }
        _multiply(program, sources, factors, counts[group], stages, destination, *staging)

    return program.launch(
        body,
        (
            launch.padded(x, {1: stored[0]}),
            launch.padded(cotangent, {1: stored[1]}),
            layout.firsts * per_tile,
            jnp.maximum(-(-layout.sizes // _DEPTH), 1),
        ),
        jax.ShapeDtypeStruct((layout.sizes.size, *stored), x.dtype),
        grid=(layout.sizes.size, pl.cdiv(stored[1], width), stored[0] // layout.height),
        scratch=program.staging((ROWS, width), x.dtype),
    )[0][:, :depth, :columns]


def _multiply(
    program: Program,
    sources: Any,
    factors: Any,
    steps: Any,
    stages: int,
    destination: Callable[[Any], Any],
    *staging: Any,
) -> None:
    """Sums the products of `factors` over the steps. `destination` takes a warpgroup's number."""
    lag = program.cores.lag(steps)

    def compute(loop: Any) -> None:
        tile = destination(wg := program.warpgroup())
        own = functools.partial(factors, pl.ds(wg * ROWS, ROWS) if program.warpgroups > 1 else None)
        program.store(tile, program.cores.summed(loop, own, tile.shape[1], lag), *staging)

    program.stream(compute, sources, steps=(steps,), stages=stages, lag=lag)


def _block_width(sm: int, width: int, stored: int) -> int:
    """Only TMA can read a last block that is not whole."""
    return min(width, stored) if has_wgmma(sm) else math.gcd(width, stored)
