"""Attention beside PyTorch, and beside its own simpler forms."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import OURS, PLAIN, PYTORCH

import portakern as pk

from .workload import (
    Workload,
    copies_of,
    jax_rivals,
    normal,
    rotating,
    torch_with_gradients,
    with_gradients,
)

_FLAG, _DENSE, _BFLOAT16, _NO_BIAS = "is_causal", "dense", "bfloat16 cache", "no bias"
_FLEX = "FlexAttention"
_KEYS, _HEADS, _KEY_HEADS, _SIZE, _PAGE = 8192, 32, 8, 128, 16


def dense(
    queries: int, keys: int, heads: int, key_heads: int, size: int, backward: bool = False
) -> Workload:
    causal = queries == keys
    arrays = [normal(1, queries, heads, size), *(normal(1, keys, key_heads, size) for _ in "kv")]
    ours, plain = (
        functools.partial(module.dot_product_attention, is_causal=causal) for module in (pk, jax.nn)
    )
    peer = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True
    )
    if backward:
        arrays.append(normal(1, queries, heads, size))
        ours, plain = with_gradients(ours, 3), with_gradients(plain, 3)
        peer = torch_with_gradients(peer, 3)
    nbytes = sum(array.nbytes for array in arrays)
    copies = range(1) if causal else copies_of(nbytes)
    tensors = [[torch.tensor(a).transpose(1, 2).contiguous() for a in arrays] for _ in copies]
    rivals = jax_rivals(ours, plain, [arrays for _ in copies]) | {PYTORCH: rotating(peer, tensors)}
    flops = queries * keys * heads * size * (2 if causal else 4) * (3.5 if backward else 1)
    return Workload(rivals, PYTORCH, flops, nbytes, from_peer=lambda t: t.transpose(1, 2))


def causal_mask(tokens: int = 2048, heads: int = 16, size: int = 64) -> Workload:
    arrays = [normal(1, tokens, count, size) for count in (heads, 4, 4)]

    def masked(module: Any) -> Any:
        return lambda *arrays: module.dot_product_attention(*arrays[:3], mask=arrays[3])

    rivals = jax_rivals(masked(pk), masked(jax.nn), [[*arrays, np.tri(tokens, dtype=bool)]])
    flagged = functools.partial(pk.dot_product_attention, is_causal=True)
    rivals[_FLAG] = jax_rivals(flagged, flagged, [arrays])[OURS]
    return Workload(rivals, _FLAG, 2 * tokens**2 * heads * size, sum(a.nbytes for a in arrays))


def paged_decoding(stored: str) -> Workload:
    """One query over shuffled pages. The peer is the dense kernel, or for int8 bfloat16 pages."""
    dtype = "float32" if stored == "float32" else "bfloat16"
    query = normal(1, _HEADS, _SIZE).astype(jnp.dtype(dtype))
    key, value = (normal(_KEYS, _KEY_HEADS, _SIZE).astype(jnp.dtype(dtype)) for _ in "kv")
    table, lengths = np.random.default_rng(0).permutation(_KEYS // _PAGE)[None], [_KEYS]

    def paged(format: str | None) -> tuple[dict[str, Any], int]:
        sizes = _KEYS // _PAGE, _PAGE, _KEY_HEADS, _SIZE
        cache = pk.PagedCache.empty(*sizes, device="cpu", dtype=dtype, format=format)
        cache = pk.write_cache(cache, key, value, table, lengths, lengths)
        nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(cache))
        attend = functools.partial(pk.paged_attention, page_table=table, lengths=lengths)
        return jax_rivals(attend, attend, [(query, cache) for _ in copies_of(nbytes)]), nbytes

    dense = jax_rivals(
        pk.dot_product_attention,
        jax.nn.dot_product_attention,
        [(query, key, value) for _ in copies_of(2 * key.nbytes)],
    )
    rivals, nbytes = paged("int8" if stored == "int8" else None)
    peer, run = (_BFLOAT16, paged(None)[0][OURS]) if stored == "int8" else (_DENSE, dense[OURS])
    rivals |= {PLAIN: dense[PLAIN], peer: run}
    tolerance = 1e-4 if stored == "float32" else 3e-2
    return Workload(rivals, peer, 4 * _KEYS * _HEADS * _SIZE, nbytes, tolerance)


def alibi(tokens: int = 4096, heads: int = 8, size: int = 64) -> Workload:
    """Causal, beside compiled FlexAttention with a block mask that is made ahead."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    arrays = [normal(1, tokens, heads, size) for _ in "qkv"]
    slopes = 2 ** -np.linspace(8 / heads, 8, heads, dtype=np.float32)

    def sloped(slopes: Any) -> Callable[..., Any]:
        return lambda score, batch, head, query, key: score + slopes[head] * (key - query)

    def causal(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return key <= query

    def plain(*arrays: jax.Array) -> jax.Array:
        bias = slopes[:, None, None] * (jnp.arange(tokens) - jnp.arange(tokens)[:, None])
        return jax.nn.dot_product_attention(*arrays, bias[None], is_causal=True)

    mods = {"score_mod": sloped(jnp.asarray(slopes)), "mask_mod": causal}
    rivals = jax_rivals(functools.partial(pk.dot_product_attention, **mods), plain, [arrays])
    tensors = [torch.tensor(array).transpose(1, 2).contiguous() for array in arrays]
    tensors += sloped(torch.tensor(slopes)), create_block_mask(causal, 1, 1, tokens, tokens, "cpu")
    rivals[_FLEX] = rotating(torch.compile(flex_attention, dynamic=False), [tensors])
    sizes = 2 * tokens**2 * heads * size, sum(array.nbytes for array in arrays)
    return Workload(rivals, _FLEX, *sizes, from_peer=lambda tensor: tensor.transpose(1, 2))


def learned_bias(tokens: int = 2048, heads: int = 8, size: int = 64) -> Workload:
    """T5's 32 buckets of distances, with every gradient, beside the same call with no bias."""
    arrays = [normal(1, tokens, heads, size) for _ in "qkvc"]
    arrays.insert(3, normal(32, heads))
    distances = np.arange(1 - tokens, tokens)
    far = 8 + 2 * np.log2(np.maximum(abs(distances), 8) / 8).astype(np.float32)
    buckets = np.where(abs(distances) < 8, abs(distances), np.minimum(far, 15)).astype(np.int32)
    buckets = jnp.asarray(buckets + 16 * (distances > 0))

    def ours(query: jax.Array, key: jax.Array, value: jax.Array, table: jax.Array) -> jax.Array:
        def biased(score: Any, batch: Any, head: Any, query: Any, key: Any) -> jax.Array:
            return score + table[buckets[key - query + tokens - 1], head]

        return pk.dot_product_attention(query, key, value, score_mod=biased)

    def plain(query: jax.Array, key: jax.Array, value: jax.Array, table: jax.Array) -> jax.Array:
        bias = table.T[:, buckets[jnp.arange(tokens) - jnp.arange(tokens)[:, None] + tokens - 1]]
        return jax.nn.dot_product_attention(query, key, value, bias[None])

    rivals = jax_rivals(with_gradients(ours, 4), with_gradients(plain, 4), [arrays])
    unbiased = with_gradients(pk.dot_product_attention, 3)
    rivals[_NO_BIAS] = jax_rivals(unbiased, unbiased, [[*arrays[:3], arrays[4]]])[OURS]
    sizes = 14 * tokens**2 * heads * size, sum(array.nbytes for array in arrays)
    return Workload(rivals, _NO_BIAS, *sizes, unchecked=(_NO_BIAS,))


def _accelerated(
    attend: Callable[..., jax.Array], trained: list[Any], fixed: list[Any], flops: float
) -> Workload:
    forms = (with_gradients(form, len(trained)) for form in (pk.accelerate(attend), attend))
    rivals = jax_rivals(*forms, [[*trained, *fixed, normal(*trained[0].shape)]])
    return Workload(rivals, PLAIN, flops, 4 * trained[0].nbytes)


def dropout(tokens: int = 1024, batch: int = 2, heads: int = 8, size: int = 64) -> Workload:
    """Flax's causal attention under `accelerate`, with gradients. Each weight has its own draw."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, seed: jax.Array) -> jax.Array:
        options = {"broadcast_dropout": False, "dropout_rng": seed, "dropout_rate": 0.1}
        mask = nn.make_causal_mask(query[..., 0, 0])
        return nn.dot_product_attention(query, key, value, mask=mask, **options)

    arrays = [normal(batch, tokens, heads, size) for _ in "qkv"]
    return _accelerated(attend, arrays, [jax.random.key(0)], 7 * tokens * arrays[0].size)


def short(batch: int, tokens: int, biased: bool = False, masked: bool = False) -> Workload:
    """Many short sequences under `accelerate`, with gradients, and 4 heads of 32."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, bias: Any, mask: Any) -> Any:
        scores = jnp.einsum("btnh,bsnh->bnts", query, key)
        scores = scores + bias if biased else scores
        scores = jnp.where(mask, scores, -1e9) if masked else scores
        return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), value)

    arrays = [normal(batch, tokens, 4, 32, scale=0.25) for _ in "qkv"]
    arrays.append(normal(4, tokens, tokens, scale=0.25) if biased else None)
    mask = normal(batch, 1, 1, tokens) > -1.6 if masked else None
    return _accelerated(attend, arrays, [mask], 14 * tokens * arrays[0].size)
