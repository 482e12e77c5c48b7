"""`mlp` in NumPy float64."""

from typing import Any

import numpy as np

from portakern._ops.gated_mlp.oracle import _slope, activate
from portakern._ops.matmul.oracle import matmul
from portakern._trials.sums import Sum


def mlp(x: np.ndarray, up: np.ndarray, bias: np.ndarray, down: np.ndarray, activation: str) -> Any:
    products, pull_up = matmul(x, up)
    hidden = products.value + bias
    out, pull_down = matmul(activate(activation, hidden), down)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        last = pull_down(cotangent)
        d_hidden = last["x"] * _slope(activation, hidden)
        first, d_bias = pull_up(d_hidden), d_hidden.summed_to(bias.shape)
        return {"x": first["x"], "up": first["w"], "bias": d_bias, "down": last["w"]}

    return out, pullback
