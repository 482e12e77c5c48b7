"""Plans and launches `decode.cu` and `merge.cu`: attention of a few queries over a cache."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._backends.cuda.nvrtc import launcher
from portakern._backends.cuda.nvrtc.launcher import LANES
from portakern._backends.cuda.nvrtc.program import program, stored

UNBOUNDED = 2**31 - 1
_WARPS = 4
_LEAST_SHARE = 128  # keys; with fewer, starting a block costs more than it saves


class Cache(NamedTuple):
    """Keys and values [pages, page size, key heads, head size], with heads of a multiple of 8.

    Attributes:
      key_scales: float32 [pages, page size, key heads], if the keys are int8, or e4m3 as uint8.
      value_scales: likewise. The values have the keys' dtype.
      page_table: int32 [B, pages a sequence], for pages of a multiple of 16 keys. Without one,
        page `i` is all of sequence `i`.
    """

    keys: Any
    values: Any
    key_scales: Any = None
    value_scales: Any = None
    page_table: Any = None


def row_tiles(query: Any, cache: Cache) -> tuple[int, int]:
    """The height of a tile of the rows that share a key head, and how many tiles there are."""
    rows = query.shape[1] * query.shape[2] // cache.keys.shape[2]
    # Sixteen rows of wider heads fit in neither the registers nor 48 KiB of shared memory.
    height = 8 if rows <= 8 or max(query.shape[3], cache.values.shape[3]) > 128 else 16
    return height, -(-rows // height)


def attend(
    query: jax.Array,
    cache: Cache,
    *,
    target: str,
    blocks: int,
    scale: float,
    behind: int = UNBOUNDED,
    ahead: int = UNBOUNDED,
    soft_cap: float | None = None,
    query_offsets: Any = None,
    query_lengths: Any = None,
    key_lengths: Any = None,
    sinks: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """The result and the residual. `blocks` is how many to aim at on the whole GPU.

    Query `i` sees the keys from `behind` before position `i + query_offsets` to `ahead` after it.
    """
    batch, queries, heads, key_size = query.shape
    pages, page_size, key_heads, value_size = cache.values.shape
    pages_each = 1 if cache.page_table is None else cache.page_table.shape[1]
    height, tiles = row_tiles(query, cache)
    visible = min(pages_each * page_size, behind + queries + ahead)
    splits = max(min(blocks // (batch * key_heads * tiles), visible // _LEAST_SHARE), 1)
    common = {"is_float16": query.dtype == jnp.float16, "value_size": value_size, "splits": splits}
    decode = program(
        "decode",
        **common,
        batch=batch,
        queries=queries,
        heads=heads,
        key_heads=key_heads,
        key_size=key_size,
        cache=stored(jnp.float8_e4m3fn if cache.keys.dtype == jnp.uint8 else cache.keys.dtype),
        is_paged=cache.page_table is not None,
        pages=pages,
        page_size=page_size,
        pages_each=pages_each,
        scale=scale,
        soft_cap=soft_cap or 0.0,
        inverse_soft_cap=1 / (soft_cap or math.inf),
        behind=behind,
        ahead=ahead,
        tile_rows=height,
        warps=_WARPS,
    )
    results = {
        "result": jax.ShapeDtypeStruct((batch, queries, heads, value_size), query.dtype),
        "residual": jax.ShapeDtypeStruct((batch, queries, heads), jnp.float32),
    }
    shares = {n: jax.ShapeDtypeStruct((splits, *r.shape), jnp.float32) for n, r in results.items()}
    inputs = cache._asdict() | {
        "query": query,
        "query_offsets": query_offsets,
        "query_lengths": query_lengths,
        "key_lengths": key_lengths,
        "sinks": None if sinks is None else sinks.astype(jnp.float32),
    }
    out, residual = launcher.launch(
        decode,
        target,
        inputs | (shares if splits > 1 else results),
        grid=(batch * key_heads, splits, tiles),
        threads=_WARPS * LANES,
    )
    if splits > 1:
        merge = program("merge", **common, all_heads=batch * queries * heads)
        out, residual = launcher.launch(
            merge,
            target,
            {"shares": out, "residuals": residual, **results},
            grid=(batch * queries * heads,),
            threads=-(-value_size // LANES) * LANES,
        )
    return out, residual
