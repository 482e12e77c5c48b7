"""The scans in NumPy float64, a token at a time. Each pullback takes both results' cotangents."""

from typing import Any

import numpy as np

from portakern._trials.sums import Sum, to_its_largest


def linear_scan(decay: np.ndarray, x: np.ndarray, state: Any = None, reverse: bool = False) -> Any:
    decays = np.broadcast_to(decay, x.shape)
    order = range(x.shape[1])[:: -1 if reverse else 1]
    h = np.zeros((len(x), *x.shape[2:])) if state is None else state
    before, every = np.zeros(x.shape), np.zeros(x.shape)
    for t in order:
        before[:, t] = h
        every[:, t] = h = decays[:, t] * h + x[:, t]

    def pullback(d_every: np.ndarray, d_h: np.ndarray) -> dict[str, Sum]:
        d_x = np.zeros(x.shape)
        for t in reversed(order):
            d_x[:, t] = d_h + d_every[:, t]
            d_h = decays[:, t] * d_x[:, t]
        d_decay = to_its_largest(d_x * before).summed_to(decay.shape)
        return {"decay": d_decay, "x": to_its_largest(d_x), "state": to_its_largest(d_h)}

    return (to_its_largest(every), to_its_largest(h)), pullback


def selective_scan(
    x: np.ndarray,
    step: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    state: Any = None,
    lengths: Any = None,
) -> Any:
    batch, tokens, _ = x.shape
    counts = np.full(batch, tokens) if lengths is None else np.clip(lengths, 0, tokens)
    places = [(i, t) for i in range(batch) for t in range(counts[i])]
    y, h = np.zeros(x.shape), np.zeros((batch, *a.shape)) if state is None else state.copy()
    decayed = {}
    for at in places:
        decayed[at] = np.exp(step[at][:, None] * a) * h[at[0]]
        h[at[0]] = decayed[at] + np.outer(step[at] * x[at], b[at])
        y[at] = h[at[0]] @ c[at]

    def pullback(d_y: np.ndarray, d_last: np.ndarray) -> dict[str, Sum]:
        given = {"x": x, "step": step, "a": a, "b": b, "c": c}
        d = {name: np.zeros(array.shape) for name, array in given.items()}
        d["state"] = d_last.copy()
        for at in reversed(places):
            d_h = d["state"][at[0]] + np.outer(d_y[at], c[at])
            d["c"][at] = d_y[at] @ (decayed[at] + np.outer(step[at] * x[at], b[at]))
            d["b"][at] = step[at] * x[at] @ d_h
            d["x"][at] = step[at] * (d_h @ b[at])
            d["step"][at] = x[at] * (d_h @ b[at]) + (d_h * decayed[at] * a).sum(1)
            d["a"] += d_h * decayed[at] * step[at][:, None]
            d["state"][at[0]] = d_h * np.exp(step[at][:, None] * a)
        return {name: to_its_largest(gradient) for name, gradient in d.items()}

    return (to_its_largest(y), to_its_largest(h)), pullback
