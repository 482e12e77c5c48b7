"""Repacks a Qwix `QArray`, which is known by its fields alone."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._quant import QuantizedArray, formats
from portakern._quant.assemble import assemble

# By the dtype of `qvalue`. Qwix's MX and NVFP4 arrays have plain float scales.
_FORMATS = {
    **{f"int{bits}": f"int{bits}" for bits in (2, 4, 8)},
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "float4_e2m1fn": "fp4_e2m1",
}
# A `qtype` that narrows what the dtype says.
_NAMED = ("nf4", "int2", "int3", "int5", "int6", "int7")


def is_qarray(value: Any) -> bool:
    return all(hasattr(value, field) for field in ("qvalue", "scale", "zero_point", "qtype"))


def repack(array: Any) -> QuantizedArray:
    values, scales = np.asarray(array.qvalue), np.asarray(array.scale)
    points = None if array.zero_point is None else np.asarray(array.zero_point)
    is_named = isinstance(array.qtype, str) and array.qtype in _NAMED
    if not is_named and values.dtype.name not in _FORMATS:
        raise ValueError(
            f"The QArray's qvalue is {values.dtype}; supported are {', '.join(_FORMATS)} and nf4."
        )
    row = formats.lookup(array.qtype if is_named else _FORMATS[values.dtype.name])
    if values.ndim < 2 or not values.size:
        raise ValueError(f"The QArray must be a weight [..., K, N], got shape {values.shape}.")
    grids = {"scale": scales} if points is None else {"scale": scales, "zero_point": points}
    for name, grid in grids.items():
        if grid.ndim != values.ndim or not grid.size or np.mod(values.shape, grid.shape).any():
            raise ValueError(
                f"The QArray's {name} has shape {grid.shape}, which does not tile {values.shape}."
            )
    if scales.dtype not in (jnp.bfloat16, np.float16):
        scales = scales.astype(np.float32)
    if not np.isfinite(scales).all():
        raise ValueError("The QArray's scale holds NaN or infinity.")
    groups = math.lcm(*(grid.shape[-2] for grid in grids.values()))

    def spread(grid: np.ndarray) -> np.ndarray:
        for axis, size in enumerate((*values.shape[:-2], groups, values.shape[-1])):
            grid = grid.repeat(size // grid.shape[axis], axis)
        return grid

    return assemble(
        _codes(values, row),
        row.name,
        spread(scales),
        values.shape[-2] // groups,
        zero_points=None if points is None else spread(_zero_points(points, row)),
    )


def _codes(values: np.ndarray, row: formats.Format) -> np.ndarray:
    if isinstance(row.numbers, formats.Minifloats):
        if not np.isfinite(values).all():
            raise ValueError("The QArray's qvalue holds NaN or infinity.")
        return values.view(np.uint8) & (1 << row.bits) - 1
    codes = values.astype(np.int16) + (1 << row.bits - 1 if row.is_integer else 0)
    if (codes >> row.bits).any():
        raise ValueError(f"The QArray's qvalue holds values that are not {row.name}.")
    return codes.astype(np.uint8)


def _zero_points(points: np.ndarray, row: formats.Format) -> np.ndarray:
    exact = points.astype(np.float32)
    if not row.is_integer or not np.array_equal(exact, np.clip(exact.round(), -128, 127)):
        raise ValueError("The QArray's zero_point must fit in int8, and needs an integer qtype.")
    return exact.astype(np.int8)
