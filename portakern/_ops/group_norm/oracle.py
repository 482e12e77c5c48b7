"""`group_norm` and `batch_norm` in NumPy float64, by way of the oracle of `layer_norm`."""

from typing import Any

import numpy as np

from portakern._ops.norms.oracle import layer_norm
from portakern._trials.sums import Sum, term


def group_norm(
    x: np.ndarray, groups: int = 1, scale: Any = None, bias: Any = None, epsilon: float = 1e-6
) -> Any:
    places = np.arange(x.size).reshape(len(x), -1, groups, x.shape[-1] // groups)
    rows = (places.swapaxes(1, 2).reshape(len(x) * groups, -1),)
    unit, pull_unit = layer_norm(x.ravel()[rows], epsilon=epsilon)

    def in_place(each: Sum) -> Sum:
        return each.scattered(rows, (x.size,)).reshape(*x.shape)

    unit, scale = in_place(unit), 1.0 if scale is None else scale

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        return {
            "x": in_place(pull_unit((cotangent * scale).ravel()[rows])["x"]),
            "scale": (unit * cotangent).summed_to(x.shape[-1:]),
            "bias": term(cotangent).summed_to(x.shape[-1:]),
        }

    return unit * scale if bias is None else unit * scale + term(bias), pullback


def batch_norm(x: np.ndarray, activation: str | None = None, **arguments: Any) -> Any:
    """The first result."""
    y, pull_y = group_norm(x[None], x.shape[-1], **arguments)
    low, high = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}[activation]

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        gradients = pull_y(cotangent * ((y.value > low) & (y.value < high)))
        return gradients | {"x": gradients["x"].reshape(*x.shape)}

    return Sum(y.value.clip(low, high), y.terms).reshape(*x.shape), pullback


def batch_statistics(x: np.ndarray) -> Any:
    """The second result."""
    rows = x.reshape(-1, x.shape[-1])
    distances = x - rows.mean(0)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        return {"x": (term(2 * distances * cotangent[1]) + term(cotangent[0])) * (1 / len(rows))}

    return np.stack([rows.mean(0), rows.var(0)]), pullback
