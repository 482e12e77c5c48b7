"""What rules out any NVIDIA kernel."""

import math
from collections.abc import Sequence

import jax

from portakern.extend import Call

HALVES = ("bfloat16", "float16")
FEW_ROWS = 32  # with no more, reading the weight is most of a product's time
_MOST_ELEMENTS = 2**31 - 1
# These differ only in how they cut float32 operands. Products of 16-bit ones are exact in each.
_PRECISIONS = (None, "default", "high", "highest", "bfloat16", "tensorfloat32", "float32")
_ALGORITHMS = {"bfloat16": "BF16_BF16_F32", "float16": "F16_F16_F32", "float32": "F32_F32_F32"}


def objection(call: Call, dtypes: Sequence[str]) -> str | None:
    dtype = call.arrays[0].dtype.name
    if dtype not in dtypes:
        return f"it takes {' and '.join(dtypes)}, not {dtype}"
    if call.precision not in (*_PRECISIONS, _ALGORITHMS[dtype]):
        return f"it multiplies as {_ALGORITHMS[dtype]}, not as {call.precision}"
    shapes = [leaf.shape for leaf in jax.tree.leaves(call.arrays)]
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return "it needs known shapes"
    if any(0 in shape for shape in shapes):
        return "it takes no empty array"
    return size_objection(*shapes)


def scale_objection(call: Call) -> str | None:
    scale = call.options["scale"]
    return None if isinstance(scale, float) and scale > 0 else "it takes a constant, positive scale"


def size_objection(*shapes: Sequence[int]) -> str | None:
    if any(math.prod(shape) > _MOST_ELEMENTS for shape in shapes):
        return "it takes arrays of fewer than 2^31 elements, padding included"
    return None
