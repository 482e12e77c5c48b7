"""Multiplies groups of rows by their weights, or by the transposes of those."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.blockwise.sizes import count
from portakern._backends.tpu import weights
from portakern._backends.tpu.chips import CHIPS, LANES
from portakern._backends.tpu.pallas.launch import launch, nbytes
from portakern._backends.tpu.pallas.reader import Reader, interleave
from portakern._backends.tpu.pallas.vectors import accumulate, chunk_at, for_each, select, trimmed
from portakern._backends.tpu.pallas.visits import Visits, schedule
from portakern._backends.tpu.weights import Blocks
from portakern.extend import FORMATS, QuantizedArray

_MOST_INTERLEAVED_ROWS = 128


def product(
    x: jax.Array,
    w: Any,
    sizes: jax.Array | None,
    dtype: Any,
    transposed: bool,
    *,
    chip: str,
    block_rows: int,
    block_columns: int,
) -> jax.Array:
    """[M, K] by [E, K, N], or [M, N] by the transposes. Without `sizes` there is one group."""
    rows, (groups, depth, columns) = len(x), w.shape

    def sides(blocks: Blocks) -> tuple[int, int]:
        """The widths of a block of x and of the result."""
        return (blocks.columns, blocks.depth) if transposed else (blocks.depth, blocks.columns)

    def held(blocks: Blocks) -> int:
        inner, outer = sides(blocks)
        return blocks.rows * (2 * inner * x.dtype.itemsize + outer * (2 * dtype.itemsize + 4))

    # Either way, a chunk's product is a long sum, so that few partial ones go through VMEM.
    wanted = (1024, 4096, 512) if transposed else (4096, block_columns, 256)
    blocks = weights.plan(x, w, CHIPS[chip], Blocks(block_rows, *wanted), held)
    is_4_bit = isinstance(w, QuantizedArray) and FORMATS[w.format].bits == 4
    interleaved = is_4_bit and not transposed and rows <= _MOST_INTERLEAVED_ROWS
    reader = Reader(w, blocks, x.dtype, interleaved=interleaved)
    x = interleave(x) if interleaved else x
    inner, outer = sides(blocks)
    inner_steps, outer_steps = reader.steps[:: -1 if transposed else 1]
    row_blocks = count(rows, block_rows)
    scalars: Any = ()
    visit_count: Any = row_blocks
    if sizes is not None:
        # The rows past the last group make one more, whose visits write zeros.
        sizes = jnp.append(sizes, rows - sizes.sum(dtype=jnp.int32))
        scalars, visit_count = schedule(sizes, block_rows, row_blocks, empty=False)

    def locate(j: Any, visit: Any, step: Any, *tables: Any) -> tuple[Any, Any, Any, Any]:
        """The block of rows, the weight, and the blocks along the sum and across the result."""
        if not tables:
            return visit, 0, step, j
        visits = Visits(*tables)
        group = visits.groups[visit]
        # Staying on the last block spares the copies for rows that are in no group.
        step = jnp.where(group == groups, inner_steps - 1, step)
        return visits.blocks[visit], jnp.minimum(group, groups - 1), step, j

    def of_weight(*at: Any) -> tuple[Any, Any, Any]:
        _, group, step, j = locate(*at)
        return (group, j, step) if transposed else (group, step, j)

    out = jax.ShapeDtypeStruct((rows, depth if transposed else columns), dtype)
    reads = min(groups, rows) + (0 if inner_steps == 1 else row_blocks - 1)
    has_sums = transposed or inner_steps > 1
    return launch(
        functools.partial(_kernel, reader, x.shape[1], transposed),
        ("matmul" if sizes is None else "ragged_dot") + "_transposed" * transposed,
        CHIPS[chip],
        grid=(outer_steps, visit_count, inner_steps),
        parallel=2 if sizes is None else 1,  # two groups may write to one block
        cost=pl.CostEstimate(
            flops=2 * rows * depth * columns,
            transcendentals=0,
            bytes_accessed=outer_steps * nbytes(x) + reads * nbytes(w) // groups + nbytes(out),
        ),
        scalars=scalars,
        inputs={
            "x": (x, pl.BlockSpec((block_rows, inner), lambda *at: locate(*at)[::2])),
            "w": reader.inputs(of_weight),
        },
        outputs={"out": (out, pl.BlockSpec((block_rows, outer), lambda *at: locate(*at)[::3]))},
        scratch={"sums": pltpu.VMEM((block_rows, outer), jnp.float32) if has_sums else None},
    )["out"]


def _kernel(
    reader: Reader, width: int, transposed: bool, *tables: Any, x: Any, w: Any, out: Any, sums: Any
) -> None:
    j, visit, step = (pl.program_id(axis) for axis in range(3))
    steps, size = reader.steps[transposed], reader.blocks.chunk
    visits = Visits(*tables) if tables else None

    def store(where: Any, total: jax.Array) -> None:
        total = total.astype(out.dtype)
        if visits is not None:
            # The block's other rows belong to the visits just before and after this one.
            total = select(visits.inside(visit, total.shape), total, out[:, where])
        out[:, where] = total

    def forward(chunk: Any) -> None:
        inputs = trimmed(x[...], 1, step * x.shape[1], width, x.shape[1])
        part, where = reader.times(inputs, w, step, j, chunk), chunk_at(chunk, size)
        accumulate(sums, where, part, step, steps, functools.partial(store, where))

    def backward(chunk: Any) -> None:
        start = step * x.shape[1] + chunk * size
        inputs = trimmed(x[:, chunk_at(chunk, size)], 1, start, width, x.shape[1])
        part, where = reader.times_transposed(inputs, w, j, step, chunk), slice(None)
        done, parts = step * reader.chunks + chunk, steps * reader.chunks
        accumulate(sums, where, part, done, parts, functools.partial(store, where))

    def multiply() -> None:
        for_each(reader.chunks, backward if transposed else forward)

    def clear(chunk: Any) -> None:
        store(chunk_at(chunk, LANES), jnp.zeros((out.shape[0], LANES), out.dtype))

    if visits is None:
        multiply()
    else:
        has_weight = visits.groups[visit] < reader.w.shape[0]
        pl.when(has_weight)(multiply)
        pl.when(~has_weight & (step == 0))(lambda: for_each(out.shape[1] // LANES, clear))
