"""The gradient of `ragged_dot` in its weights: each group's rows of x, transposed, by its own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.blockwise.sizes import count, round_up
from portakern._backends.tpu import weights
from portakern._backends.tpu.chips import CHIPS, LANES
from portakern._backends.tpu.pallas.launch import launch, nbytes
from portakern._backends.tpu.pallas.reader import Reader
from portakern._backends.tpu.pallas.vectors import chunk_at, dot, for_each, select
from portakern._backends.tpu.pallas.visits import Visits, schedule
from portakern._backends.tpu.weights import Blocks


def weight_gradient(
    x: jax.Array,
    cotangent: jax.Array,
    w: jax.Array,
    sizes: jax.Array,
    *,
    chip: str,
    block_rows: int,
    block_columns: int,
) -> jax.Array:
    rows, (_, depth, columns) = len(x), w.shape
    height = round_up(block_rows, LANES)  # the rows are summed over, and so lie along the lanes

    def held(blocks: Blocks) -> int:
        inputs = blocks.depth * x.dtype.itemsize + blocks.columns * cotangent.dtype.itemsize
        return 2 * height * inputs + 4 * blocks.depth * (blocks.columns + 2 * blocks.chunk)

    wanted = Blocks(height, 1024, max(block_columns, 1024), 512)
    blocks = weights.plan(x, w, CHIPS[chip], wanted, held)
    reader = Reader(w, blocks, x.dtype)
    down, across = reader.steps
    visits, visit_count = schedule(sizes, height, count(rows, height), empty=True)

    def by_rows(width: int, axis: int) -> pl.BlockSpec:
        return pl.BlockSpec((height, width), lambda *at: (Visits(*at[3:]).blocks[at[2]], at[axis]))

    by_groups = reader.spec(lambda i, j, visit, *tables: (Visits(*tables).groups[visit], i, j))
    return launch(
        functools.partial(_kernel, reader),
        "ragged_dot_weight_gradient",
        CHIPS[chip],
        grid=(down, across, visit_count),
        parallel=2,
        cost=pl.CostEstimate(
            flops=2 * rows * depth * columns,
            transcendentals=0,
            bytes_accessed=across * nbytes(x) + down * nbytes(cotangent) + nbytes(w),
        ),
        scalars=visits,
        inputs={
            "x": (x, by_rows(blocks.depth, 0)),
            "cotangent": (cotangent, by_rows(blocks.columns, 1)),
        },
        outputs={"out": (jax.ShapeDtypeStruct(w.shape, w.dtype), by_groups)},
        scratch={"sums": pltpu.VMEM((blocks.depth, blocks.columns), jnp.float32)},
    )["out"]


def _kernel(reader: Reader, *tables: Any, x: Any, cotangent: Any, out: Any, sums: Any) -> None:
    visits, visit, size = Visits(*tables), pl.program_id(2), reader.blocks.chunk
    group, start = visits.groups[visit], visits.blocks[visit] * x.shape[0]
    is_first = start <= visits.edges[group]
    is_last = visits.edges[group + 1] <= start + x.shape[0]

    def own_rows(block: jax.Array) -> jax.Array:
        # Of both operands, since another group's NaN times 0 is NaN.
        return select(visits.inside(visit, block.shape), block, 0)

    inputs = own_rows(x[...]).T

    def add(chunk: Any) -> None:
        where = chunk_at(chunk, size)
        part = dot(inputs, own_rows(cotangent[:, where]))
        sums[:, where] = part + jnp.where(is_first, 0, sums[:, where])

        @pl.when(is_last)
        def _store() -> None:
            out[:, where] = sums[:, where].astype(out.dtype)

    for_each(reader.chunks, add)
