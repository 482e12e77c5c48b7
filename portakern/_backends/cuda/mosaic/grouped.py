"""Products of tiles of rows with 16-bit weights, and the weights' gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.cuda.hopper import ROWS, WIDTH, round_up
from portakern._backends.cuda.mosaic import launch, tiles

_DEPTH = WIDTH


def product(
    x: jax.Array,
    w: jax.Array,
    layout: tiles.Tiles,
    *,
    width: int,
    stages: int,
    transposed: bool = False,
) -> jax.Array:
    """Each tile of `x` times its group's weight, or that weight's transpose."""
    depth, columns = w.shape[:0:-1] if transposed else w.shape[1:]
    w = launch.padded(w, {axis: round_up(w.shape[axis], WIDTH) for axis in (1, 2)})
    stored, warpgroups = round_up(columns, WIDTH), layout.height // ROWS
    width = min(width, stored)
    grid = tiles.banded(layout.most, pl.cdiv(stored, width))

    def body(position: Any, operands: Any, result: Any, staged: Any) -> None:
        x, w, groups = operands
        band, column, place = position
        row, group = band * grid[2] + place, groups[band, place]

        def factors(fetched: Any, wg: Any) -> Any:
            right = launch.transposed(fetched["w"]) if transposed else fetched["w"]
            return fetched["x"].at[pl.ds(wg * ROWS, ROWS)], right

        sources: Any = {"x": (x, (layout.height, _DEPTH), lambda k: (row, k))}
        if transposed:
            sources["w"] = (w, (None, width, _DEPTH), lambda k: (group, column, k))
        else:
            sources["w"] = (w, (None, _DEPTH, width), lambda k: (group, k, column))

        @pl.when(group >= 0)
        def _() -> None:
            steps = pl.cdiv(depth, _DEPTH)
            _multiply(sources, factors, steps, stages, staged, result, (row, column))

    return launch.launch(
        "ragged_dot_transposed" if transposed else "ragged_dot",
        body,
        (launch.padded(x, {1: round_up(depth, WIDTH)}), w, tiles.filled(layout.groups, grid)),
        jax.ShapeDtypeStruct((x.shape[0], stored), x.dtype),
        grid=grid,
        warpgroups=warpgroups,
        scratch=(plgpu.SMEM((warpgroups, ROWS, width), x.dtype),),
    )[:, :columns]


def weight_gradient(
    x: jax.Array, cotangent: jax.Array, layout: tiles.Tiles, *, width: int, stages: int
) -> jax.Array:
    """`x.T @ cotangent` over each group's tiles, of which there must be at least one."""
    depth, columns, warpgroups = x.shape[1], cotangent.shape[1], layout.height // ROWS
    stored = round_up(depth, layout.height), round_up(columns, WIDTH)
    width, per_tile = min(width, stored[1]), layout.height // _DEPTH

    def body(position: Any, operands: Any, result: Any, staged: Any) -> None:
        x, cotangent, firsts, counts = operands
        group, column, row = position
        first = firsts[group]

        def factors(fetched: Any, wg: Any) -> Any:
            left = fetched["x"].at[:, pl.ds(wg * ROWS, ROWS)]
            return launch.transposed(left), fetched["cotangent"]

        sources = {
            "x": (x, (_DEPTH, layout.height), lambda i: (first + i, row)),
            "cotangent": (cotangent, (_DEPTH, width), lambda i: (first + i, column)),
        }
        _multiply(sources, factors, counts[group], stages, staged, result.at[group], (row, column))

    return launch.launch(
        "ragged_dot_weight_gradient",
        body,
        (
            launch.padded(x, {1: stored[0]}),
            launch.padded(cotangent, {1: stored[1]}),
            layout.firsts * per_tile,
            jnp.maximum(-(-layout.sizes // _DEPTH), 1),
        ),
        jax.ShapeDtypeStruct((layout.sizes.size, *stored), x.dtype),
        grid=(layout.sizes.size, pl.cdiv(stored[1], width), stored[0] // layout.height),
        warpgroups=warpgroups,
        scratch=(plgpu.SMEM((warpgroups, ROWS, width), x.dtype),),
    )[:, :depth, :columns]


def _multiply(
    sources: Any, factors: Any, steps: Any, stages: int, staged: Any, result: Any, tile: Any
) -> None:
    """Sums the products of `factors` over the steps, into one tile of `result`."""
    warpgroups, _, width = staged.shape
    # One wgmma stays in flight while the next is issued, so its operands are released a step late.
    delay = 0 if isinstance(steps, int) and steps == 1 else 1

    def compute(loop: Any) -> None:
        wg = launch.warpgroup(warpgroups)

        def accumulate(total: Any) -> jax.Array:
            def step(_: Any, fetched: Any, carry: Any) -> Any:
                plgpu.wgmma(total, *factors(fetched, wg))
                plgpu.wgmma_wait(delay)
                return carry

            loop(step, ())
            return total[...]

        total = pl.run_scoped(accumulate, plgpu.ACC((ROWS, width), jnp.float32))
        staged[wg] = total.astype(staged.dtype)
        rows = pl.ds((tile[0] * warpgroups + wg) * ROWS, ROWS)
        launch.write((staged.at[wg], result.at[rows, pl.ds(tile[1] * width, width)]))

    launch.stream(
        compute, sources, steps=(steps,), stages=stages, warpgroups=warpgroups, delay_release=delay
    )
