"""What quantized weights and rounded inputs stand for."""

from typing import Any

import ml_dtypes
import numpy as np

from portakern._trials.sums import Sum, contract

_LARGEST_LEVEL = {"int8": 127, "fp8": 448}
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _levels_of(dtype: Any) -> np.ndarray:
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        return codes.view(dtype).astype(np.float64)


# Each format's levels, by code. A weight never holds a code whose level here is not finite.
LEVELS = {
    "int1": np.array([-1.0, 1.0]),
    **{f"int{bits}": np.arange(2.0**bits) - 2 ** (bits - 1) for bits in range(2, 9)},
    "fp8_e4m3": _levels_of(ml_dtypes.float8_e4m3fn),
    "fp8_e5m2": _levels_of(ml_dtypes.float8_e5m2),
    "fp6_e2m3": _levels_of(ml_dtypes.float6_e2m3fn),
    "fp6_e3m2": _levels_of(ml_dtypes.float6_e3m2fn),
    "fp4_e2m1": _levels_of(ml_dtypes.float4_e2m1fn),
    "mxfp4": _levels_of(ml_dtypes.float4_e2m1fn),
    "mxfp8": _levels_of(ml_dtypes.float8_e4m3fn),
    "nvfp4": _levels_of(ml_dtypes.float4_e2m1fn),
    "nf4": np.array(_NF4),
}
BITS = {name: len(levels).bit_length() - 1 for name, levels in LEVELS.items()}


def byte_scale_dtype(format: str) -> Any:
    return ml_dtypes.float8_e8m0fnu if format.startswith("mx") else ml_dtypes.float8_e4m3fn


def dense(w: Any) -> np.ndarray:
    """A float weight as it is, or the values [..., K, N] of a `QuantizedArray`."""
    if isinstance(w, np.ndarray):
        return w
    codes = stored_codes(w)
    groups = np.arange(codes.shape[-2]) // w.group_size

    def each_row(leaf: Any, absent: float, rows: np.ndarray = groups) -> Any:
        return absent if leaf is None else _untiled(w, leaf).astype(np.float64)[..., rows, :]

    if hasattr(w, "scale_units"):
        units = np.arange(codes.shape[-2]) // 256
        step = each_row(w.scale_multiples, 1) * each_row(w.scale_units, 1, units)
        if w.offset_units is None:
            return LEVELS[w.format][codes] * step
        return codes * step + each_row(w.offset_multiples, 0) * each_row(w.offset_units, 0, units)
    scales = np.asarray(w.scales)
    scales = scales.view(byte_scale_dtype(w.format)) if scales.dtype == np.uint8 else scales
    step = each_row(scales, 1) * each_row(w.outer_scales, 1, 0 * groups)
    values = (LEVELS[w.format][codes] - each_row(w.zero_points, 0)) * step + each_row(w.offsets, 0)
    return unmixed(values.mT, w).mT


def stored_codes(w: Any) -> np.ndarray:
    """[..., K, N], in the order that the rows are stored."""
    bits, words = BITS[w.format], _untiled(w, w.codes)
    block, row = np.divmod(np.arange(words.shape[-2] * 32 // bits - w.padding[0]), 32)
    codes, below = np.zeros((*words.shape[:-2], len(row), words.shape[-1]), np.int64), 0
    for plane in (width for width in (8, 4, 2, 1) if bits & width):
        word, place = np.divmod(row, 32 // plane)
        shift = 8 * (place % 4) + plane * (place // 4)
        codes += (words[..., block * bits + below + word, :] >> shift[:, None]) % 2**plane << below
        below += plane
    return codes


def _untiled(w: Any, leaf: Any) -> np.ndarray:
    *leading, tiles, rows, width = leaf.shape
    whole = np.moveaxis(np.asarray(leaf), -3, -2).reshape(*leading, rows, tiles * width)
    return whole[..., : tiles * width - w.padding[1]]


def mixed(x: np.ndarray, w: Any) -> np.ndarray:
    """What the stored rows of a [K, N] weight are multiplied by."""
    if getattr(w, "rotation", None):
        x = rotated(x, w.rotation).value
    return x if getattr(w, "row_order", None) is None else x[..., np.asarray(w.row_order)]


def unmixed(x: np.ndarray, w: Any) -> np.ndarray:
    """The inverse of `mixed`. For a stack of weights, `x` is [..., any number of vectors, K]."""
    if getattr(w, "row_order", None) is not None:
        places = np.argsort(np.asarray(w.row_order))
        places = places if places.ndim == 1 else places[..., None, :]
        x = np.take_along_axis(x, np.broadcast_to(places, x.shape), -1)
    return rotated(x, w.rotation).value if getattr(w, "rotation", None) else x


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
    x = mixed(x, w)
    step = steps(x, w, input_format)
    return unmixed(nearest_level(x / step, input_format) * step, w)


def rotated(x: np.ndarray, block_size: int) -> Sum:
    matrix = np.ones((1, 1))
    while len(matrix) < block_size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return contract("mk,kn->mn", x.reshape(-1, block_size), matrix).reshape(*x.shape)
