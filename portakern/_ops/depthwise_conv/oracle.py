"""`depthwise_conv` in NumPy float64."""

from typing import Any

import numpy as np

from portakern._trials.sums import Sum


def depthwise_conv(
    x: np.ndarray, w: np.ndarray, strides: Any = 1, padding: Any = "SAME", dilation: Any = 1
) -> Any:
    count = w.ndim - 1
    axes = zip(
        x.shape[1:-1],
        w.shape[:-1],
        np.broadcast_to(strides, count),
        np.broadcast_to(dilation, count),
        [padding] * count if isinstance(padding, str | int) else padding,
        strict=True,
    )
    places = [_places(*axis) for axis in axes]
    shape = (len(x), *(len(each) for each in places), x.shape[-1])

    def meetings() -> Any:
        """Each tap, the results at which it is not in the padding, and the inputs that it meets."""
        for tap in np.ndindex(w.shape[:-1]):
            columns = [each[:, i] for each, i in zip(places, tap, strict=True)]
            results = np.ix_(*(np.flatnonzero(column >= 0) for column in columns))
            inputs = np.ix_(*(column[column >= 0] for column in columns))
            yield tap, (slice(None), *results), (slice(None), *inputs)

    def convolved(power: int) -> np.ndarray:
        out = np.zeros(shape)
        for tap, results, inputs in meetings():
            out[results] += (x[inputs] * w[tap]) ** power
        return out

    def gradients(cotangent: np.ndarray, power: int) -> dict[str, np.ndarray]:
        d_x, d_w = np.zeros(x.shape), np.zeros(w.shape)
        for tap, results, inputs in meetings():
            d_x[inputs] += (cotangent[results] * w[tap]) ** power
            d_w[tap] = ((cotangent[results] * x[inputs]) ** power).sum(tuple(range(count + 1)))
        return {"x": d_x, "w": d_w}

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        values, squares = gradients(cotangent, 1), gradients(cotangent, 2)
        return {name: Sum(values[name], np.sqrt(squares[name])) for name in values}

    return Sum(convolved(1), np.sqrt(convolved(2))), pullback


def _places(size: int, taps: int, stride: int, dilation: int, padding: Any) -> np.ndarray:
    """[results, taps]: the input that each tap meets, or -1 in the padding."""
    reach = (taps - 1) * dilation
    needed = max((size - 1) // stride * stride + reach + 1 - size, 0)
    if isinstance(padding, str):
        named = {"SAME": (needed // 2, -(-needed // 2)), "CAUSAL": (reach, 0), "VALID": 0}
        padding = named[padding]
    before, after = np.broadcast_to(padding, 2)
    starts = np.arange(-before, size + after - reach, stride)
    places = starts[:, None] + np.arange(taps) * dilation
    return np.where((places >= 0) & (places < size), places, -1)
