"""The chips that the kernels are compiled for, and what no kernel takes on any of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern.extend import Call

LANES = 128
SUBLANES = 16  # of bfloat16, and so a multiple of float32's 8
# The schedules that steer a kernel's copies lie in scalar memory, which has 1 MiB on every chip.
MOST_SCALARS = 1 << 17
_PRECISIONS = (None, "default", "bfloat16", "highest", "float32")


@dataclasses.dataclass(frozen=True)
class Chip:
    """The figures are for one core."""

    kinds: tuple[str, ...]
    vmem: int
    mxu: int  # the side of the matrix unit
    eight_bits: str = "int8"  # the format that it multiplies twice as fast as bfloat16

    @property
    def vmem_limit(self) -> int:
        return self.vmem // 8 * 7

    @property
    def vmem_budget(self) -> int:
        """What blocks are planned to fill. The rest is for the compiler's own temporaries."""
        return self.vmem // 8 * 5


CHIPS = {
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 128 << 20, 128),
    "v5p": Chip(("TPU v5", "TPU v5p"), 64 << 20, 128),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 128 << 20, 256),
    "7x": Chip(("TPU7x",), 64 << 20, 256, "fp8"),
}
NAMES = {kind: name for name, chip in CHIPS.items() for kind in chip.kinds}


def name_of(call: Call) -> str:
    return NAMES[str(call.chip)]


def compute_formats(op: str, kind: str) -> list[str]:
    if op in ("ragged_dot", "linear_cross_entropy"):
        return []  # Their kernels take no format, and multiply float32 as bfloat16 anyway.
    has_more = op == "matmul" and kind in NAMES
    return ["bfloat16", CHIPS[NAMES[kind]].eight_bits] if has_more else ["bfloat16"]


def objection(call: Call, floats: Sequence[Any]) -> str | None:
    """`floats` are the operands that the matrix unit multiplies as they are."""
    if call.chip not in NAMES:
        chip = repr(call.chip) if call.chip else "an unknown chip"
        return f"it runs on TPU {', '.join(CHIPS)}, not {chip}"
    sizes = [size for array in jax.tree.leaves(call.arrays) for size in array.shape]
    if not all(isinstance(size, int) for size in sizes):
        return "it needs arrays of a known shape"
    if 0 in sizes:
        return "it takes no empty array"
    if max(sizes) > 1 << 30:
        return "it takes no dimension longer than 2**30"
    for array in floats:
        if array.dtype not in (jnp.bfloat16, jnp.float32):
            return f"it takes bfloat16 and float32, not {array.dtype}"
    if call.precision not in _PRECISIONS:
        return f"it multiplies at the default or the highest precision, not {call.precision}"
    return None
