"""What quantized weights and rounded inputs stand for."""

from typing import Any

import numpy as np

BITS = {"int4": 4, "int8": 8}
_LARGEST_LEVEL = {"int8": 127, "fp8": 448}


def dense(w: Any) -> np.ndarray:
    """A float weight as it is, or the values [..., K, N] of a `QuantizedArray`."""
    if isinstance(w, np.ndarray):
        return w
    bits, words = BITS[w.format], np.asarray(w.codes)
    *leading, tiles, count, width = words.shape
    per_word = 32 // bits
    rows, columns = count * per_word - w.padding[0], tiles * width - w.padding[1]
    levels = np.empty((*leading, tiles, count * per_word, width))
    for row in range(per_word):
        byte = (words >> (8 * (row % 4))) % 256
        levels[..., row::per_word, :] = (byte >> (bits * (row // 4))) % 2**bits
    scales = np.asarray(w.scales).astype(np.float64)[..., np.arange(rows) // w.group_size, :]
    values = (levels[..., :rows, :] - 2 ** (bits - 1)) * scales
    return np.moveaxis(values, -3, -2).reshape(*leading, rows, tiles * width)[..., :columns]


def group_size_of(w: Any, rows: int) -> int:
    return getattr(w, "group_size", max(rows, 1))


def steps(x: np.ndarray, w: Any, input_format: str) -> np.ndarray:
    """What level 1 stands for, at each element of `x`."""
    size, step = group_size_of(w, x.shape[-1]), np.empty_like(x)
    for start in range(0, x.shape[-1], size):
        group = np.s_[..., start : start + size]
        step[group] = abs(x[group]).max(-1, keepdims=True) / _LARGEST_LEVEL[input_format]
    return np.where(step == 0, 1, step)


def nearest_level(scaled: np.ndarray, input_format: str) -> np.ndarray:
    if input_format == "int8":
        return np.rint(scaled)
    # E4M3 has eight levels in each power of two, and none closer than 2^-9.
    spacing = 2.0 ** np.maximum(np.frexp(scaled)[1] - 4, -9)
    return np.rint(scaled / spacing) * spacing


def rounded(x: np.ndarray, w: Any, input_format: str | None) -> np.ndarray:
    """`x` as its product with `w` sees it."""
    if input_format is None:
        return x
    step = steps(x, w, input_format)
    return nearest_level(x / step, input_format) * step
