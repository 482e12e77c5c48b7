"""Attention beside its own simpler forms: a mask beside a flag, and pages beside a dense cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from workloads import OURS, PLAIN, Workload, copies_of, jax_rivals, normal

import portakern as pk

_FLAG, _DENSE, _BFLOAT16 = "is_causal", "dense", "bfloat16 cache"
_KEYS, _HEADS, _KEY_HEADS, _SIZE, _PAGE = 8192, 32, 8, 128, 16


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


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "attention with a causal mask": causal_mask,
    **{
        f"paged decode attention, {stored}": functools.partial(paged_decoding, stored)
        for stored in ("float32", "bfloat16", "int8")
    },
}
