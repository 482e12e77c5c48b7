"""Which quantized weights the Mosaic GPU product takes, and how it cuts the work."""

from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda import chips, limits, tiling
from portakern.extend import FORMATS, Call, QuantizedArray, rounded_for

_LEAST_RUN = 16
_LEAST_STEPS = 4  # in a split, so that its pipeline fills
_TALLEST_TILE = 128
_RESERVED_BYTES = 4096  # of shared memory, for barriers and reductions


def objection(call: Call, rows: Any, weights: Any) -> str | None:
    """`rows` is a function, since it may be asked only once the shapes are known."""
    if not all(isinstance(w, QuantizedArray) for w in weights):
        return "it takes only quantized weights"
    # float16 has too little range for a scale times a code.
    if reason := tiling.objection(call, ("bfloat16",)):
        return reason
    for w in weights:
        if FORMATS[w.format].bits not in (4, 8):
            return f"it takes formats of 4 or 8 bits, not {w.format}"
        if tiling.scale_rows(w) < _LEAST_RUN:
            return f"it takes groups of a multiple of {_LEAST_RUN} rows, not {w.group_size}"
    sides = (round_up(size, tiling.DEPTH) for w in weights for size in w.shape[-2:])
    return limits.size_objection((round_up(rows(), _TALLEST_TILE), max(sides)))


def tile_height(rows: int, sm: int) -> int:
    """`cp.async` needs 16 rows to give each thread a share."""
    return tiling.tile_rows(rows, 8 if tiling.has_wgmma(sm) else 16, _TALLEST_TILE)


def candidates(chip: chips.Chip, height: int) -> list[dict[str, int]]:
    """`blocks` is how many thread blocks to aim at, a few for each multiprocessor."""
    shapes = [(4, 4), (8, 3), (2, 6)]
    if height == _TALLEST_TILE:
        shapes = [(1, 3), (1, 2)] if tiling.has_wgmma(chip.capability) else [(2, 2), (1, 2)]
    stage = tiling.DEPTH * (2 * height + tiling.ROWS)  # bytes of x and of 8-bit codes
    most = (chip.shared_memory - _RESERVED_BYTES) // stage
    return [
        {"sm": chip.capability, "blocks": each * chip.multiprocessors, "stages": min(stages, most)}
        for each, stages in shapes
    ]


def multiply(
    x: jax.Array,
    w: QuantizedArray,
    dtype: Any,
    *,
    sm: int,
    height: int,
    blocks: int,
    stages: int,
    groups: jax.Array | None = None,
) -> jax.Array:
    """The result has whole tiles of rows."""
    from portakern._backends.cuda.mosaic import quantized

    warpgroups = tiling.most_warpgroups(sm) if height == _TALLEST_TILE else 1
    tiles = -(-x.shape[0] // height) * -(-w.shape[-1] // (warpgroups * tiling.ROWS))
    splits = min(blocks // tiles, w.shape[-2] // (_LEAST_STEPS * tiling.DEPTH))
    sizes = {"sm": sm, "height": height, "warpgroups": warpgroups, "stages": stages}
    return quantized.product(x, w, groups, dtype, splits=max(splits, 1), **sizes)


def operand(x: jax.Array, w: QuantizedArray, input_format: str | None) -> jax.Array:
    return rounded_for(x, w, input_format).astype(jnp.bfloat16)
