"""`conv` in NumPy float64."""

from typing import Any

import numpy as np

from portakern._ops.depthwise_conv.oracle import depthwise_conv
from portakern._trials.sums import Sum


def conv(x: np.ndarray, w: np.ndarray, input_dilation: Any = None, **options: Any) -> Any:
    steps = (1, *(input_dilation or [1] * (x.ndim - 2)), 1)
    places = tuple(slice(None, None, step) for step in steps)
    spread = np.zeros([(size - 1) * step + 1 for size, step in zip(x.shape, steps, strict=True)])
    spread[places] = x
    out, pull_spread = _conv(spread, w, **options)

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        found = pull_spread(cotangent)
        return found | {"x": Sum(found["x"].value[places], found["x"].terms[places])}

    return out, pullback


def _conv(x: np.ndarray, w: np.ndarray, **options: Any) -> Any:
    """Each output is the sum over the channels of a depthwise convolution."""
    outputs = [depthwise_conv(x, taps, **options) for taps in np.moveaxis(w, -1, 0)]

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        each = [
            pull(np.broadcast_to(cotangent[..., n, None], y.shape))
            for n, (y, pull) in enumerate(outputs)
        ]
        d_x, d_w = (_stacked([gradients[name] for gradients in each]) for name in "xw")
        return {"x": d_x.summed_to((*x.shape, 1)).reshape(*x.shape), "w": d_w}

    products = _stacked([y for y, _ in outputs])
    *pixels, _, columns = products.shape
    return products.summed_to((*pixels, 1, columns)).reshape(*pixels, columns), pullback


def _stacked(parts: list[Sum]) -> Sum:
    return Sum(np.stack([p.value for p in parts], -1), np.stack([p.terms for p in parts], -1))
