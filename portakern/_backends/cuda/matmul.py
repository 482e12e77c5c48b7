"""`matmul` with a quantized weight in Mosaic GPU. XLA gives float weights to cuBLAS."""

import math
from typing import Any

import jax

from portakern._backends.cuda import chips, tiling, weights
from portakern.extend import Call, Kernel


def supports(call: Call) -> str | None:
    return weights.objection(call, lambda: _rows(call.arrays[0]), call.arrays[1:])


def configure(call: Call) -> list[dict[str, int]]:
    chip = chips.chip_of(call)
    return weights.candidates(chip, weights.tile_height(_rows(call.arrays[0]), chip.capability))


def product(x: Any, w: Any, input_format: str | None, dtype: Any, **settings: Any) -> jax.Array:
    rows = weights.operand(x, w, input_format).reshape(-1, x.shape[-1])
    height = weights.tile_height(_rows(x), settings["sm"])
    out = weights.multiply(rows, w, dtype, height=height, **settings)
    return out[: _rows(x)].reshape(*x.shape[:-1], w.shape[1])


def _rows(x: Any) -> int:
    return math.prod(x.shape[:-1])


def _forward(x: Any, w: Any, *, input_format: str | None, **settings: int) -> jax.Array:
    return product(x, w, input_format, x.dtype, **settings)


KERNEL = Kernel(
    "matmul",
    name=tiling.NAME,
    forward=_forward,
    options=("input_format",),
    supports=supports,
    configure=configure,
    verify=True,
)
