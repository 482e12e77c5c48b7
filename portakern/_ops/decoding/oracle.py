"""The decoding ops in NumPy float64, from the oracles of their parts. They give no gradients."""

from typing import Any

import numpy as np

from portakern._ops.gated_mlp.oracle import gated_mlp
from portakern._ops.matmul.oracle import matmul
from portakern._ops.norms.oracle import rms_norm
from portakern._ops.rope.oracle import rope
from portakern._trials.sums import term


def _normed(x: np.ndarray, scale: Any, epsilon: float) -> np.ndarray:
    return x if scale is None else rms_norm(x, scale, epsilon)[0].value


def qkv_projection(
    x: np.ndarray,
    query: Any,
    key: Any,
    value: Any,
    norm_scale: Any = None,
    epsilon: float = 1e-6,
    biases: Any = None,
    input_format: str | None = None,
) -> Any:
    x = _normed(x, norm_scale, epsilon)
    results = [matmul(x, w, input_format)[0] for w in (query, key, value)]
    if biases is not None:
        results = [result + term(bias) for result, bias in zip(results, biases, strict=True)]
    return tuple(results), None


def residual_matmul(
    x: np.ndarray, w: Any, residual: np.ndarray, bias: Any = None, input_format: str | None = None
) -> Any:
    result = matmul(x, w, input_format)[0] + term(residual)
    return result if bias is None else result + term(bias), None


def residual_gated_mlp(
    x: np.ndarray, norm_scale: np.ndarray, epsilon: float = 1e-6, **arguments: Any
) -> Any:
    return term(x) + gated_mlp(_normed(x, norm_scale, epsilon), **arguments)[0], None


def rope_write(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    positions: np.ndarray,
    places: np.ndarray,
    norm_scales: Any = (None, None),
    epsilon: float = 1e-6,
    **options: Any,
) -> Any:
    query, key = (
        rope(_normed(x, scale, epsilon)[None], positions, **options)[0][0]
        for x, scale in zip((query, key), norm_scales, strict=True)
    )
    keys, values = keys.copy(), values.copy()
    for row, place in enumerate(places.tolist()):
        if 0 <= place < keys.shape[0] * keys.shape[1]:
            where = divmod(place, keys.shape[1])
            keys[where], values[where] = key[row], value[row]
    return (query, keys, values), None
