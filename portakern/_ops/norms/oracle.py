"""`rms_norm` and `layer_norm` in NumPy float64."""

from typing import Any

import numpy as np

from portakern._trials.sums import Sum, term


def rms_norm(x: np.ndarray, scale: Any = None, epsilon: float = 1e-6) -> Any:
    return _normalise(x, scale, None, epsilon, centred=False)


def layer_norm(x: np.ndarray, scale: Any = None, bias: Any = None, epsilon: float = 1e-6) -> Any:
    return _normalise(x, scale, bias, epsilon, centred=True)


def _normalise(x: np.ndarray, scale: Any, bias: Any, epsilon: float, *, centred: bool) -> Any:
    def mean(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array.mean(-1, keepdims=True), x.shape)

    deviation = x - centred * mean(x)
    spread = np.sqrt(mean(deviation**2) + epsilon)
    unit = deviation / spread
    scale = 1.0 if scale is None else scale

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        d_unit = cotangent * scale
        d_x = term(d_unit) + term(-unit * mean(d_unit * unit)) + term(-mean(d_unit) * centred)
        return {
            "x": d_x * (1 / spread),
            "scale": term(cotangent * unit).summed_to(x.shape[-1:]),
            "bias": term(cotangent).summed_to(x.shape[-1:]),
        }

    # An element that equals the mean may be off by the mean's rounding, unless they all do.
    terms = np.sqrt(mean(unit**2) if centred else unit**2)
    out = Sum(unit, terms) * scale
    return out if bias is None else out + term(bias), pullback
