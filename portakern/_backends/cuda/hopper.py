"""Hopper's sizes, and what rules out a Mosaic GPU kernel."""

import math
from typing import Any

import jax

from portakern._backends.cuda import chips, limits
from portakern.extend import Call, QuantizedArray

NAME = "mosaic_gpu"
ROWS = 64  # of one wgmma, and so of each warpgroup's share of a tile
WIDTH = 64  # 16-bit elements in one swizzled row of shared memory
DEPTH = 128  # a quantized weight's rows in one step of the pipeline
_OLDEST_JAX = (0, 11, 2)


def objection(call: Call, dtypes: tuple[str, ...] = limits.HALVES) -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, _OLDEST_JAX))} or later, not {jax.__version__}"
    if (chip := chips.chip_of(call)).capability != chips.HOPPER:  # later chips have no wgmma
        return f"it needs a Hopper GPU, not {chip}"
    return limits.objection(call, dtypes)


def round_up(size: Any, unit: int) -> Any:
    return -(-size // unit) * unit


def tile_rows(rows: int, least: int, most: int) -> int:
    """The power of two that holds `rows`, within the bounds."""
    return min(max(1 << math.ceil(math.log2(rows)), least), most)


def scale_rows(w: QuantizedArray) -> int:
    """A run of rows that never straddles two groups, and that divides `DEPTH` or is a multiple."""
    if w.group_size >= w.shape[-2]:
        return round_up(w.group_size, DEPTH)
    return w.group_size if w.group_size % DEPTH == 0 else math.gcd(w.group_size, DEPTH)
