"""`pool` in NumPy float64."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from portakern._trials.sums import Sum, term


def pool(x: np.ndarray, reduction: str, window: Any, strides: Any, padding: Any) -> Any:
    # The padding is one more element, after the last.
    flat = np.append(x, -np.inf if reduction == "max" else 0)
    padded = np.pad(np.arange(x.size).reshape(x.shape), padding, constant_values=x.size)
    views = sliding_window_view(padded, window)[tuple(slice(None, None, s) for s in strides)]
    places = views.reshape(*views.shape[: x.ndim], -1)
    values = flat[places]
    if reduction == "max":
        out: Any = values.max(-1)
        places = np.take_along_axis(places, values.argmax(-1)[..., None], -1)
    else:
        out = Sum(values.sum(-1), np.sqrt(np.square(values).sum(-1)))

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        shares = term(np.broadcast_to(cotangent[..., None], places.shape))
        d_flat = shares.scattered((places,), flat.shape)
        return {"x": Sum(d_flat.value[:-1], d_flat.terms[:-1]).reshape(*x.shape)}

    return out, pullback
