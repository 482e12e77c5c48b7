"""The sizes of Mosaic GPU's tiles on each chip, and what rules out those kernels."""

import math

import jax

from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda import chips, limits
from portakern.extend import Call, QuantizedArray

NAME = "mosaic_gpu"
ROWS = 64  # of a warpgroup's product, and so of its share of a tile
WIDTH = 64  # 16-bit elements in one swizzled row of shared memory
DEPTH = 128  # a quantized weight's rows in one step of the pipeline
_OLDEST_JAX, _OLDEST_JAX_WITH_MMA = (0, 11, 2), (0, 12, 1)


def objection(call: Call, dtypes: tuple[str, ...] = limits.HALVES) -> str | None:
    chip = chips.chip_of(call)
    oldest = _OLDEST_JAX if has_wgmma(chip.capability) else _OLDEST_JAX_WITH_MMA
    if chip.capability < chips.AMPERE:
        return f"it needs an Ampere or later GPU, not {chip}"
    if jax.__version_info__ < oldest:
        return f"it needs jax {'.'.join(map(str, oldest))} or later, not {jax.__version__}"
    return limits.objection(call, dtypes)


def has_wgmma(sm: int) -> bool:
    """`sm` is a compute capability. Earlier and later chips multiply with `mma`."""
    return sm == chips.HOPPER


def most_warpgroups(sm: int) -> int:
    """How many compute on a large tile. Only Hopper can give them a fetching one's registers."""
    return 2 if has_wgmma(sm) else 1


def gradient_block(sm: int, sums: int) -> int:
    """The columns of a step of attention's gradient, beside `sums` running sums for each row."""
    if has_wgmma(sm):
        return WIDTH
    return 16 if sm // 10 == chips.BLACKWELL // 10 and sums > 128 else 32  # ptxas keeps more there.


def tile_rows(rows: int, least: int, most: int) -> int:
    """The power of two that holds `rows`, within the bounds."""
    return min(max(1 << math.ceil(math.log2(rows)), least), most)


def scale_rows(w: QuantizedArray) -> int:
    """A run of rows that never straddles two groups, and that divides `DEPTH` or is a multiple."""
    if w.group_size >= w.shape[-2]:
        return round_up(w.group_size, DEPTH)
    return w.group_size if w.group_size % DEPTH == 0 else math.gcd(w.group_size, DEPTH)
