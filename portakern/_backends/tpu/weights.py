"""Which weights the products take, and how each is cut into blocks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from portakern._backends.blockwise.sizes import block_of
from portakern._backends.tpu import chips
from portakern._backends.tpu.chips import LANES, Chip
from portakern.extend import FORMATS, Call, QuantizedArray

# The compiler unrolls a product whole, so this bounds the code of a loop's body.
_MOST_PRODUCTS = 1 << 29
_MOST_DEPTH = 4096


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A grid step has [rows, depth] of x and [depth, columns] of the weight.

    It loops over the columns a chunk at a time.
    """

    rows: int
    depth: int
    columns: int
    chunk: int


def objection(call: Call, x: Any, w: Any) -> str | None:
    if not isinstance(w, QuantizedArray):
        return chips.objection(call, (x, w))
    if reason := chips.objection(call, (x,)):
        return reason
    if FORMATS[w.format].bits not in (4, 8):
        return f"it takes formats of 4 and 8 bits, not {w.format}"
    if (run := run_of(w)) and run % 8:
        return f"it takes groups of a multiple of 8 rows, not {w.group_size}"
    return None


def run_of(w: QuantizedArray) -> int | None:
    """The rows that share a scale in a kernel, which divide any block. None if all of them do."""
    return None if w.group_size >= w.shape[-2] else math.gcd(w.group_size, LANES)


def plan(
    x: Any,
    w: Any,
    chip: Chip,
    wanted: Blocks,
    held: Callable[[Blocks], int],
    flipped: bool = False,
) -> Blocks:
    """The largest blocks up to `wanted` that fit in VMEM.

    `held` gives the bytes of a kernel's buffers other than the weight's. A `flipped` weight is
    stored as [N, K].
    """
    depth, columns = w.shape[:-3:-1] if flipped else w.shape[-2:]
    if isinstance(w, QuantizedArray):
        unit = max(8 * (run_of(w) or 0), LANES)  # a block's scales fill whole sublanes
        parts = len(jax.tree.leaves(w)) - 1
        weight_bytes = FORMATS[w.format].bits / 8 + 4 * parts / (run_of(w) or 16)
        itemsize = x.dtype.itemsize
    else:
        unit, weight_bytes = LANES, w.dtype.itemsize
        itemsize = max(x.dtype.itemsize, w.dtype.itemsize)
    chunk = block_of(columns, wanted.chunk, LANES)
    # At the highest precision, a float32 product is six bfloat16 ones.
    products = _MOST_PRODUCTS // (1 if itemsize == 2 else 4)
    most_depth = min(wanted.depth, _MOST_DEPTH, products // (max(wanted.rows, 128) * chunk))
    most_columns = wanted.columns
    while True:
        blocks = Blocks(
            wanted.rows,
            block_of(depth, most_depth, unit),
            block_of(columns, most_columns, chunk),
            chunk,
        )
        buffers = 2 * blocks.depth * blocks.columns * weight_bytes + held(blocks)
        # A chunk of the weight, of x and of their product, as the compiler may spill them.
        values = blocks.depth * (chunk + blocks.rows) * itemsize**2 + 12 * blocks.rows * chunk
        if buffers + values <= chip.vmem_budget or (most_depth <= unit and most_columns <= chunk):
            return blocks
        if most_columns <= chunk or most_depth > max(2 * most_columns, unit):
            most_depth //= 2
        else:
            most_columns //= 2
