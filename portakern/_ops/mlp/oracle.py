"""`dense` and `mlp` in NumPy float64."""

from typing import Any

import numpy as np

from portakern._ops.gated_mlp.oracle import activate, slope
from portakern._ops.matmul.oracle import matmul, matmul_transposed
from portakern._trials.sums import Sum, term


def dense(
    x: np.ndarray, up: np.ndarray, bias: np.ndarray, activation: str, transposed: bool = False
) -> Any:
    products, pull_up = (matmul_transposed if transposed else matmul)(x, up)
    hidden = products + term(np.broadcast_to(bias, products.shape))
    is_linear = activation == "identity"
    slopes = 1 if is_linear else slope(activation, hidden.value)

    def pullback(cotangent: Sum | np.ndarray) -> dict[str, Sum]:
        d_hidden = term(cotangent) * slopes
        first = pull_up(d_hidden)
        return {"x": first["x"], "up": first["w"], "bias": d_hidden.summed_to(bias.shape)}

    out = hidden.value if is_linear else activate(activation, hidden.value)
    return Sum(out, hidden.terms), pullback


def mlp(down: np.ndarray, transposed: bool = False, **first: Any) -> Any:
    hidden, pull_first = dense(transposed=transposed, **first)
    out, pull_down = (matmul_transposed if transposed else matmul)(hidden.value, down)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        last = pull_down(cotangent)
        return pull_first(last["x"]) | {"down": last["w"]}

    return out, pullback
