"""`gated_mlp` in NumPy float64."""

import math
from typing import Any

import numpy as np

from portakern._ops.matmul.oracle import in_format, matmul
from portakern._trials.sums import Sum

_erfc = np.vectorize(math.erfc, otypes=[float])


def activate(name: str, x: np.ndarray) -> np.ndarray:
    if name == "silu":
        return x * np.exp(-np.logaddexp(0, -x))
    if name == "gelu":
        return x * np.exp(-np.logaddexp(0, -math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
    if name == "gelu_exact":
        return x * _erfc(-x / math.sqrt(2)) / 2
    return np.maximum(x, 0)


def slope(name: str, x: np.ndarray) -> np.ndarray:
    if name == "relu":
        return 1.0 * (x > 0)
    # A five-point difference, which is good to about 1e-13.
    h = 2.0**-11
    near, far = (activate(name, x + d) - activate(name, x - d) for d in (h, 2 * h))
    return (8 * near - far) / (12 * h)


def gated_mlp(
    x: np.ndarray,
    gate: Any,
    up: Any,
    down: Any,
    activation: str = "silu",
    input_format: str | None = None,
    compute_format: str | None = None,
) -> Any:
    formats = input_format, compute_format
    (gates, pull_gate), (ups, pull_up) = (matmul(x, w, *formats) for w in (gate, up))
    opened = activate(activation, gates.value)
    out, pull_down = matmul(opened * ups.value, down, *formats)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        last = pull_down(cotangent)
        first, second = (
            in_format(kept.value, "bfloat16") if compute_format else kept.value
            for kept in (gates, ups)
        )
        d_gate = pull_gate(last["x"] * second * slope(activation, first))
        d_up = pull_up(last["x"] * activate(activation, first))
        return {
            "x": d_gate["x"] + d_up["x"],
            "gate": d_gate["w"],
            "up": d_up["w"],
            "down": last["w"],
        }

    return out, pullback
