"""`dot_product_attention`, with all of the logits in one [B, N, T, S] array."""

from typing import Any

import jax
import numpy as np

from portakern._trials.sums import Sum, contract, term


def dot_product_attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    bias: Any = None,
    *,
    scale: Any = None,
    logits_soft_cap: float | None = None,
    sinks: Any = None,
    dropout_rate: float = 0.0,
    dropout_key: Any = None,
    query_offset: Any = 0,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    return_residual: bool = False,
    score_mod: Any = None,
    mask_mod: Any = None,
    dropout_mod: Any = None,
    first_sequence: int = 0,
    **masks: Any,
) -> Any:
    """The mods are the NumPy forms of `variants`, with their arrays bound."""
    batch, length, heads, size = query.shape
    _, keys, key_heads, _ = key.shape
    scale = size**-0.5 if scale is None else scale
    positions = np.arange(length)[:, None] + _per_sequence(query_offset)
    lengths = _per_sequence(keys if key_value_seq_lengths is None else key_value_seq_lengths)
    stored = np.arange(keys) < lengths
    counts = _per_sequence(length if query_seq_lengths is None else query_seq_lengths)
    asking = np.arange(length)[:, None] < counts
    query = np.where(asking[:, 0, :, None], query, 0)
    key, value = (
        np.where(stored[:, 0, 0, :, None, None], array, 0).repeat(heads // key_heads, axis=2)
        for array in (key, value)
    )

    products = np.einsum("btnh,bsnh->bnts", query, key, optimize=True)
    logits, slope = products * scale, 1.0
    if logits_soft_cap is not None:
        squashed = np.tanh(logits / logits_soft_cap)
        logits, slope = logits_soft_cap * squashed, 1 - squashed**2
    seen = stored & asking & _seen(positions, keys, **masks)
    sequences = _per_sequence(np.arange(batch) + first_sequence)
    indices = sequences, np.arange(heads)[:, None, None], positions, np.arange(keys)
    seen = seen if mask_mod is None else seen & mask_mod(*indices)
    logits, mod_slope, reads = logits if bias is None else logits + bias, 1, {}
    if score_mod is not None:
        logits, mod_slope, reads = score_mod(logits, *indices)
    logits = np.where(seen, logits, -np.inf)

    # The sink is one more column.
    sink = np.full((batch, heads, length, 1), -np.inf if sinks is None else sinks[:, None, None])
    logits = np.concatenate([logits, sink], -1)
    peak = logits.max(-1, keepdims=True)
    blind = peak == -np.inf
    weights = np.exp(logits - np.where(blind, 0, peak))
    total = np.where(blind, 1, weights.sum(-1, keepdims=True))
    weights, sink_weights = weights[..., :-1] / total, weights[..., -1:] / total
    kept = weights if dropout_mod is None else weights * dropout_mod(*indices)
    if dropout_rate:
        survives = survivors(dropout_key, dropout_rate, batch, heads, positions, keys)
        kept = kept * survives / (1 - dropout_rate)
    out = contract("bnts,bsnv->btnv", kept, value)

    def per_key_head(gradient: Sum) -> Sum:
        shape = (batch, keys, key_heads, gradient.shape[-1])
        grouped = gradient.reshape(*shape[:3], heads // key_heads, shape[3])
        return grouped.summed_to((*shape[:3], 1, shape[3])).reshape(*shape)

    def pullback(cotangent: np.ndarray) -> dict[str, Any]:
        own = contract("btnv,bsnv->bnts", cotangent, value) * kept
        mean = own.summed_to((batch, heads, length, 1))
        d_scores = own + mean * -weights
        d_logits = d_scores * mod_slope
        d_products = d_logits * (slope * scale)
        return {
            "query": contract("bnts,bsnh->btnh", d_products, key),
            "key": per_key_head(contract("bnts,btnh->bsnh", d_products, query)),
            "value": per_key_head(contract("bnts,btnv->bsnv", kept, cotangent)),
            "bias": d_logits.summed_to(np.shape(bias)),
            "scale": (d_logits * (slope * products)).summed_to(()),
            "sinks": (mean * -sink_weights).summed_to((heads, 1, 1)).reshape(heads),
            "score_mod": {
                name: (d_scores * read_slope).scattered(index, score_mod.args[0][name].shape)
                for name, (index, read_slope) in reads.items()
            },
        }

    if not return_residual:
        return out, pullback
    # The log turns the total's relative error into an absolute one, as a term of size 1 would.
    residual = (peak + np.log(total))[..., 0].transpose(0, 2, 1)
    return (out, Sum(residual, np.hypot(term(residual).terms, 1))), pullback


def _per_sequence(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64).reshape(-1, 1, 1, 1)


def _seen(
    positions: np.ndarray,
    keys: int,
    mask: Any = None,
    is_causal: bool = False,
    local_window_size: Any = None,
    segment_ids: Any = None,
) -> Any:
    ahead = np.arange(keys) - positions
    seen = True if mask is None else mask
    if is_causal:
        seen = seen & (ahead <= 0)
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        seen = seen & (-left <= ahead) & (ahead <= right)
    if segment_ids is not None:
        first, second = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        seen = seen & (first[:, None, :, None] == second[:, None, None, :])
    return seen


def survivors(
    key: Any, rate: float, batch: int, heads: int, positions: np.ndarray, keys: int
) -> np.ndarray:
    """Which weights dropout keeps: a hash of the sequence, the head and the two positions."""
    first, second = np.asarray(jax.random.bits(key, (2,), np.uint32)).astype(np.uint64)
    state = _hash(first, np.arange(batch).reshape(-1, 1, 1, 1)) ^ second
    for counter in (np.arange(heads).reshape(-1, 1, 1), positions, np.arange(keys)):
        state = _hash(state, counter)
    return state >= round(rate * 2**32)


def _hash(state: Any, counter: np.ndarray) -> np.ndarray:
    state = state ^ ((counter % 2**32).astype(np.uint64) * 0x9E3779B9 % 2**32)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> shift)) * multiplier % 2**32
    return state
