"""`gated_delta_rule` in NumPy float64, a token at a time."""

from typing import Any

import numpy as np

from portakern._trials.sums import Sum, to_its_largest


def gated_delta_rule(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    log_decay: np.ndarray,
    beta: np.ndarray,
    state: Any = None,
    lengths: Any = None,
    scale: float | None = None,
) -> Any:
    """The two results, and a pullback of both of their cotangents."""
    batch, tokens, heads, value_size = value.shape
    group, key_size = heads // key.shape[2], key.shape[3]
    scale = key_size**-0.5 if scale is None else scale
    first = np.zeros((batch, heads, key_size, value_size)) if state is None else state
    counts = np.full(batch, tokens) if lengths is None else np.clip(lengths, 0, tokens)
    out, last = np.zeros(value.shape), first.copy()
    decayed = {}
    for b, n in np.ndindex(batch, heads):
        for t in range(counts[b]):
            k = key[b, t, n // group]
            before = decayed[b, n, t] = np.exp(log_decay[b, t, n]) * last[b, n]
            last[b, n] = before + beta[b, t, n] * np.outer(k, value[b, t, n] - k @ before)
            out[b, t, n] = scale * query[b, t, n // group] @ last[b, n]

    def pullback(d_out: np.ndarray, d_last: np.ndarray) -> dict[str, Sum]:
        given = {"query": query, "key": key, "value": value, "log_decay": log_decay, "beta": beta}
        d = {name: np.zeros(array.shape) for name, array in given.items()}
        d["state"] = d_last.copy()
        for b, n in np.ndindex(batch, heads):
            for t in reversed(range(counts[b])):
                own, shared, before = (b, t, n), (b, t, n // group), decayed[b, n, t]
                k, error = key[shared], value[own] - key[shared] @ before
                after = before + beta[own] * np.outer(k, error)
                d_after = d["state"][b, n] + scale * np.outer(query[shared], d_out[own])
                d["query"][shared] += scale * after @ d_out[own]
                d["beta"][own] = k @ d_after @ error
                d["value"][own] = d_error = beta[own] * k @ d_after
                d["key"][shared] += beta[own] * d_after @ error - before @ d_error
                d_before = d_after - np.outer(k, d_error)
                d["log_decay"][own] = np.vdot(d_before, before)
                d["state"][b, n] = np.exp(log_decay[own]) * d_before
        return {name: to_its_largest(gradient) for name, gradient in d.items()}

    return (to_its_largest(out), to_its_largest(last)), pullback
