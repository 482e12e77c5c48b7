"""Makers of quantized weights, and of inputs that every kernel rounds the same way."""

import jax.numpy as jnp
import numpy as np

from portakern._quant import QuantizedArray, layout
from portakern.testing._case import Draw, Maker
from portakern.testing._oracles.quantized import BITS, group_size_of, nearest_level


def quantized(format: str, *shape: int, group_size: int = 32, code: int | None = None) -> Maker:
    """Random codes and scales, or `code` throughout. The first group of column 0 is zeros.

    Unlike `quantize`, this compiles nothing, and it reaches every code and both signs of scale.
    """
    *leading, rows, columns = shape
    bits, width = BITS[format], layout.plan(rows, columns, 1)[0]
    padding = (-rows % layout.ROW_BLOCK, -columns % width)
    stored, tiles, zero = rows + padding[0], -(-columns // width), 2 ** (bits - 1)
    group_size = min(group_size, max(stored, layout.ROW_BLOCK))

    def tiled(array: np.ndarray, fill: int) -> np.ndarray:
        widths = [(0, 0)] * (array.ndim - 1) + [(0, padding[1])]
        array = np.pad(array, widths, constant_values=fill)
        return np.moveaxis(array.reshape(*array.shape[:-1], tiles, width), -2, -3)

    def make(draw: Draw) -> QuantizedArray:
        low, high = (0, 2**bits) if code is None else (code, code + 1)
        codes = draw.rng.integers(low, high, (*leading, stored, columns), np.uint32)
        codes[..., rows:, :] = zero
        fields, per_word = tiled(codes, zero), 32 // bits
        words = sum(
            fields[..., row::per_word, :] << (8 * (row % 4) + bits * (row // 4))
            for row in range(per_word)
        )
        groups = (*leading, -(-rows // group_size), columns)
        scales = draw.rng.uniform(1, 2, groups) * draw.rng.choice([-1, 1], groups)
        scales[..., :1, :1] = 0
        scales = tiled(scales / zero / max(rows, 1) ** 0.5, 0).astype(jnp.bfloat16)
        return QuantizedArray(words, scales, format, group_size, padding)

    return make


def off_ties(*shape: int, input_format: str, weight: str = "w") -> Maker:
    """Inputs that lie well away both from the format's levels and from the ties between them.

    So rounding moves each by more than a bfloat16 product's error, and in a direction that does
    not depend on a kernel's arithmetic. Each group has a scale of its own.
    """

    def make(draw: Draw) -> np.ndarray:
        rng, signs = draw.rng, draw.rng.choice([-1, 1], shape)
        if input_format == "int8":
            largest, x = 127, rng.integers(-3, 4, shape) + 0.375 * signs
        else:
            largest = 448
            x = nearest_level(rng.uniform(-400, 400, shape), "fp8") * (1 + signs / 40)
        size = group_size_of(draw.made[weight], shape[-1])
        for start in range(0, shape[-1], size):
            group = x[..., start : start + size]
            where = rng.integers(0, group.shape[-1], (*shape[:-1], 1))
            np.put_along_axis(group, where, largest * signs[..., start, None], -1)
            group *= 2.0 ** (rng.integers(-1, 2, where.shape) - (5 if largest == 127 else 8))
        return x.astype(draw.dtype)

    return make
