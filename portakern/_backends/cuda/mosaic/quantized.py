"""The product with a quantized weight, which is expanded only in registers.

It computes the transpose, W^T x^T. The tensor cores take a left operand from registers and let
the right one be narrow, so one row of x wastes little.

A thread keeps whole words of codes. Cutting the same field from each word of a block gives every
eighth (or fourth) row of W, so the fields side by side are the block's rows in another order. XLA
puts x in that order beforehand, and no field moves between threads.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda.mosaic import launch, tiles, vectors
from portakern._backends.cuda.mosaic.products import transposed
from portakern._backends.cuda.tiling import DEPTH, ROWS, scale_rows
from portakern.extend import FORMATS, Integers, QuantizedArray, untile


def product(
    x: jax.Array,
    w: QuantizedArray,
    groups: jax.Array | None,
    dtype: Any,
    *,
    sm: int,
    height: int,
    warpgroups: int,
    splits: int,
    stages: int,
) -> jax.Array:
    """bfloat16 [M, K] times `w`. Given `groups`, each tile of `height` rows has its own weight.

    `splits` thread blocks share the depth, so that a few rows can occupy every multiprocessor.
    """
    numbers, columns = FORMATS[w.format].numbers, w.shape[-1]
    words, steps = DEPTH * numbers.bits // 32, pl.cdiv(w.shape[-2], DEPTH)
    share, rows = pl.cdiv(steps, splits), round_up(x.shape[0], height)
    splits = pl.cdiv(steps, share)
    program = launch.Program(f"{w.format}_product", sm, warpgroups)
    weight, steps_per_scale = _operands(w, program)
    _, count, _, width = weight["codes"].shape
    per_tile, runs = width // (warpgroups * ROWS), DEPTH // min(scale_rows(w), DEPTH)
    grid = tiles.banded(rows // height, count * per_tile)
    part_type = jnp.dtype(dtype if splits == 1 else jnp.float32)

    def body(position: Any, operands: Any, result: Any, *staging: Any) -> None:
        x, weight, groups = operands
        split, band, column, place = position
        row, first = band * grid[2] + place, split * share
        group = 0 if groups is None else groups[band, place]
        tile, part = lax.div(column, per_tile), lax.rem(column, per_tile)

        def compute(loop: Any) -> None:
            wg = program.warpgroup()

            def step(_: Any, fetched: Any, total: jax.Array) -> jax.Array:
                values = _expanded(fetched, pl.ds(wg * ROWS, ROWS), numbers)
                return program.cores.add_product(total, values, transposed(fetched["x"]))

            total = loop(step, vectors.zeros(height))
            span = pl.ds((column * warpgroups + wg) * ROWS, ROWS)
            tile = result.at[split, pl.ds(row * height, height), span]
            program.store(tile, total, *staging, is_transposed=True)

        def source(name: str) -> Any:
            size, every = (words, 1) if name == "codes" else (runs, steps_per_scale)
            shape = (None, None, size, warpgroups * ROWS)
            return weight[name], shape, lambda k: (group, tile, lax.div(first + k, every), part)

        @pl.when(row < rows // height if groups is None else group >= 0)
        def _() -> None:
            small = {name: source(name) for name in weight}
            sources = {"codes": small.pop("codes")}
            sources["x"] = (x, (height, DEPTH), lambda k: (row, first + k))
            count = jnp.minimum(steps - first, share) if steps % share else share
            program.stream(compute, sources, small=small, steps=(count,), stages=stages)

    x = launch.padded(x, {0: rows, 1: steps * DEPTH})
    parts, _ = program.launch(
        body,
        (
            x.reshape(rows, steps, words, -1).mT.reshape(x.shape),
            weight,
            None if groups is None else tiles.filled(groups, grid),
        ),
        jax.ShapeDtypeStruct((splits, rows, count * width), part_type),
        grid=(splits, *grid),
        scratch=program.staging((height, ROWS), part_type),
    )
    return parts[:, :, :columns].sum(0).astype(dtype)


def _operands(w: QuantizedArray, program: launch.Program) -> tuple[dict[str, jax.Array], int]:
    """The leaves as [E, tiles, rows, width], and how many steps share a row of scales.

    A usual weight is passed as it is. Narrow tiles are joined, and odd groups are cut into runs.
    """
    row, run, least_width = FORMATS[w.format], scale_rows(w), program.warpgroups * ROWS
    scales = w.scales
    if scales.dtype == jnp.uint8 or w.outer_scales is not None:
        scales = row.decode_scales(scales) * (1 if w.outer_scales is None else w.outer_scales)
    grouped = {"scales": scales, "zero_points": w.zero_points, "offsets": w.offsets}
    leaves = {name: leaf for name, leaf in grouped.items() if leaf is not None}
    if run < w.group_size:
        leaves = {name: jnp.repeat(leaf, w.group_size // run, -2) for name, leaf in leaves.items()}
    runs = max(DEPTH // run, 1)
    leaves = {
        n: launch.padded(a, {a.ndim - 2: round_up(a.shape[-2], runs)}) for n, a in leaves.items()
    }
    words = program.whole_blocks(w.codes.shape[-2], DEPTH * row.bits // 32)
    leaves["codes"] = launch.padded(w.codes, {w.codes.ndim - 2: words})

    def widened(leaf: jax.Array) -> jax.Array:
        leaf = leaf if leaf.ndim == 4 else leaf[None]
        if leaf.shape[3] % least_width == 0:
            return leaf
        flat = untile(leaf)
        flat = launch.padded(flat, {2: round_up(flat.shape[2], least_width)})
        return flat.reshape(*flat.shape[:2], -1, least_width).swapaxes(1, 2)

    return {name: widened(leaf) for name, leaf in leaves.items()}, max(run // DEPTH, 1)


def _expanded(fetched: dict[str, Any], columns: Any, numbers: Any) -> jax.Array:
    """A block of W^T as bfloat16 [columns, DEPTH]."""
    codes = transposed(fetched["codes"].at[:, columns])
    words = plgpu.load(codes, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
    words = plgpu.layout_cast(words, vectors.MATRIX)

    def per_word(name: str) -> Any:
        if (ref := fetched.get(name)) is None:
            return None
        runs = (
            vectors.per_row(ref.at[i, columns]).astype(jnp.float32) for i in range(ref.shape[0])
        )
        found, *later = (vectors.spread(run, words.shape) for run in runs)
        for i, run in enumerate(later, 1):
            reached = vectors.indices(words.shape, 1) >= i * words.shape[1] // ref.shape[0]
            found = jnp.where(reached, run, found)
        return found

    scales, zero_points, offsets = map(per_word, ("scales", "zero_points", "offsets"))
    fields = []
    for row in range(32 // numbers.bits):
        levels = _levels(words, 8 * (row % 4) + numbers.bits * (row // 4), numbers)
        values = (levels if zero_points is None else levels - zero_points) * scales
        fields.append((values if offsets is None else values + offsets).astype(jnp.bfloat16))
    return jnp.concatenate(fields, 1)


def _levels(words: jax.Array, shift: int, numbers: Any) -> jax.Array:
    """The field at `shift` in each word, decoded as float32."""
    field = (1 << numbers.bits) - 1
    if isinstance(numbers, Integers):
        # A conversion runs at a quarter of the rate of a mask. So the field stays where it is, in
        # the mantissa of a float whose exponent gives the field's lowest bit the value 1.
        if shift >= 16:
            words, shift = words >> 16, shift - 16
        power = 23 - shift
        bits = words & jnp.uint32(field << shift) | jnp.uint32((127 + power) << 23)
        return lax.bitcast_convert_type(bits, jnp.float32) - (2.0**power - numbers.lowest)
    if numbers == FORMATS["fp8_e4m3"].numbers:
        return vectors.from_e4m3(lax.bitcast_convert_type(words << (24 - shift), jnp.int32))
    return numbers.decode(lax.bitcast_convert_type((words >> shift) & field, jnp.int32))
