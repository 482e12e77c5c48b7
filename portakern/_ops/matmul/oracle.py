"""`matmul` in NumPy float64."""

import math
from typing import Any

import numpy as np

from portakern._trials.quantized import dense, rounded
from portakern._trials.sums import Sum, contract, term


def matmul(x: np.ndarray, w: Any, input_format: str | None = None) -> Any:
    values, rows = dense(w), math.prod(x.shape[:-1])
    seen = rounded(x, w, input_format).reshape(rows, x.shape[-1])

    def pullback(cotangent: Sum | np.ndarray) -> dict[str, Sum]:
        flat = term(cotangent).reshape(rows, values.shape[1])
        d_x = contract("mn,kn->mk", flat, values).reshape(*x.shape)
        return {"x": d_x, "w": contract("mn,mk->kn", flat, seen)}

    return contract("mk,kn->mn", seen, values).reshape(*x.shape[:-1], values.shape[1]), pullback


def matmul_transposed(x: np.ndarray, w: np.ndarray, input_format: str | None = None) -> Any:
    out, plain = matmul(x, w.T, input_format)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        gradients = plain(cotangent)
        return gradients | {"w": Sum(gradients["w"].value.T, gradients["w"].terms.T)}

    return out, pullback
