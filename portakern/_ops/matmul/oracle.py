"""`matmul` in NumPy float64."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._trials.quantized import dense, nearest_level, rotated, rounded
from portakern._trials.sums import Sum, contract, term

_LONG, _SHORT = 16384, 1024


def in_format(
    x: np.ndarray, format: str, *, rotates: bool = True, group: int = _LONG
) -> np.ndarray:
    """The rows of `x` as a product over its columns sees them."""
    if format == "bfloat16":
        return x.astype(jnp.bfloat16).astype(np.float64)
    if format == "int8" and rotates:
        x = rotated(np.pad(x, ((0, 0), (0, -x.shape[1] % 64))), 64).value
    parts = np.split(x, range(group, x.shape[1], group) if format == "int8" else [], 1)
    for i, part in enumerate(parts):
        peaks = abs(part).max(1, keepdims=True, initial=2.0**-119)
        steps = peaks / 127 if format == "int8" else 2 ** np.floor(np.log2(peaks) - 7)
        steps = np.where(np.isfinite(peaks), steps, np.nan)
        # The op scales in float32, which settles the ties that 16-bit values are full of.
        scaled = (part * (1 / steps).astype(np.float32)).astype(np.float32)
        parts[i] = nearest_level(np.nan_to_num(scaled), format) * steps
    return np.concatenate(parts, 1)


def matmul(
    x: np.ndarray, w: Any, input_format: str | None = None, compute_format: str | None = None
) -> Any:
    values, rows = dense(w), math.prod(x.shape[:-1])
    seen, (depth, columns) = rounded(x, w, input_format).reshape(rows, x.shape[-1]), values.shape

    def product(left: Sum, right: np.ndarray, **options: Any) -> Sum:
        if compute_format is None or not isinstance(w, np.ndarray):
            return contract("mk,nk->mn", left, right)
        sides = (in_format(side, compute_format, **options) for side in (left.value, right))
        return contract("mk,nk->mn", *sides)

    def pullback(cotangent: Sum | np.ndarray) -> dict[str, Sum]:
        flat = term(cotangent).reshape(rows, columns)
        is_wide = columns >= _LONG or columns >= 8 * depth
        d_x = product(flat, values, group=_SHORT if is_wide else _LONG)
        return {"x": d_x.reshape(*x.shape), "w": product(flat.T, seen.T, rotates=False).T}

    return product(term(seen), values.T).reshape(*x.shape[:-1], columns), pullback


def matmul_transposed(x: np.ndarray, w: np.ndarray, **formats: str | None) -> Any:
    out, plain = matmul(x, w.T, **formats)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        gradients = plain(cotangent)
        return gradients | {"w": gradients["w"].T}

    return out, pullback


def kept_matmul(x: np.ndarray, w: np.ndarray, compute_format: str, transposed: bool = False) -> Any:
    seen = in_format(x.T, compute_format, rotates=False, group=len(x)).T
    product = matmul_transposed if transposed else matmul
    return product(seen, w)[0], product(x, w, compute_format=compute_format)[1]
