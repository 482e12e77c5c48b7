"""The cache's ops in NumPy float64, a token at a time."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._ops.attention.oracle import dot_product_attention
from portakern._trials.sums import Sum, term


def _sequences(rows: int, lengths: Any, query_lengths: Any) -> Iterator[tuple[int, range, int]]:
    """Each sequence's number, its rows, and the position of the first."""
    start = 0
    for b, length in enumerate(lengths):
        count = 1 if query_lengths is None else max(int(query_lengths[b]), 0)
        yield b, range(start, min(start + count, rows)), max(int(length), 0) - count
        start += count


def write_cache(
    cache: Any, key: Any, value: Any, page_table: Any, lengths: Any, query_lengths: Any = None
) -> Any:
    stored, new = [cache.keys.copy(), cache.values.copy()], [key, value]
    if cache.key_scales is not None:
        stored += [cache.key_scales.copy(), cache.value_scales.copy()]
        is_int8 = cache.keys.dtype == np.int8
        scales = [np.abs(a).max(-1, keepdims=True) / (127 if is_int8 else 448) for a in new]
        levels = [a / np.where(s == 0, 1, s) for a, s in zip(new, scales, strict=True)]
        new = [
            np.rint(a) if is_int8 else a.astype(jnp.float8_e4m3fn).view(np.uint8) for a in levels
        ]
        new += scales
    pages, page_size = cache.keys.shape[:2]
    for b, rows, first in _sequences(len(key), lengths, query_lengths):
        for position, row in enumerate(rows, first):
            entry, place = divmod(position, page_size)
            if 0 <= entry < len(page_table[b]) and 0 <= page_table[b][entry] < pages:
                for leaf, source in zip(stored, new, strict=True):
                    leaf[page_table[b][entry], place] = source[row]
    return tuple(stored), None


def paged_attention(
    query: np.ndarray,
    cache: Any,
    page_table: Any,
    lengths: Any,
    query_lengths: Any = None,
    return_residual: bool = False,
    **options: Any,
) -> Any:
    """Gathers each sequence, and gives it to the oracle of dense attention."""
    keys, values = cache.keys, cache.values
    if cache.key_scales is not None:
        if keys.dtype == np.uint8:
            keys, values = (codes.view(jnp.float8_e4m3fn).astype(float) for codes in (keys, values))
        keys, values = keys * cache.key_scales, values * cache.value_scales
    count, heads, _ = query.shape
    sinks = options.get("sinks")
    out = _zeros((count, heads, values.shape[3]))
    logs = np.zeros((count, heads)) + (-np.inf if sinks is None else sinks)
    residual = Sum(logs, np.hypot(term(logs).terms, 1))
    pullbacks = []
    for b, rows, first in _sequences(count, lengths, query_lengths):
        pages = np.clip(page_table[b], 0, len(keys) - 1)
        key, value = (a[pages].reshape(1, -1, *a.shape[2:]) for a in (keys, values))
        if (window := options.get("local_window_size")) is not None:
            behind = max(first - np.ravel(window)[0], 0)  # Those pages may have been given away.
            key[:, :behind] = value[:, :behind] = 0
        if rows and key.size:
            found, pullback = dot_product_attention(
                query[None, rows],
                key,
                value,
                is_causal=True,
                query_offset=first,
                key_value_seq_lengths=[lengths[b]],
                return_residual=True,
                first_sequence=b,
                **options,
            )
            for whole, part in zip((out, residual), found, strict=True):
                whole.value[rows], whole.terms[rows] = part.value[0], part.terms[0]
            pullbacks.append((rows, pullback))

    def whole_pullback(cotangent: np.ndarray) -> dict[str, Any]:
        d_query, d_sinks = _zeros(query.shape), _zeros((heads,))
        d_captured: dict[str, Sum] = {}
        for rows, pullback in pullbacks:
            found = pullback(cotangent[None, rows])
            d_query.value[rows], d_query.terms[rows] = found["query"].value, found["query"].terms
            d_sinks += found["sinks"]
            for name, part in found["score_mod"].items():
                d_captured[name] = d_captured.get(name, _zeros(part.shape)) + part
        return {"query": d_query, "sinks": d_sinks, "score_mod": d_captured}

    return (out, residual) if return_residual else out, whole_pullback


def _zeros(shape: tuple[int, ...]) -> Sum:
    return Sum(np.zeros(shape), np.zeros(shape))
