"""`paged_attention`, in which each tile of a sequence's new tokens is a sequence of `decode.cu`."""

from typing import Any

import jax

from portakern._backends.cuda import paged as mosaic
from portakern._backends.cuda.nvrtc import attention, decode, launcher
from portakern.extend import Call, Kernel, Slower, Tiles, attend_in_tiles

_PAGE_UNIT, _TILE_ROWS = 16, 16
_MOST_NEW_TOKENS = 4  # for each sequence on average, as with draft tokens


def _supports(call: Call) -> str | None:
    if reason := launcher.objection(call):
        return reason
    query, cache, table, _ = call.arrays
    if cache.format is None and cache.keys.dtype != query.dtype:
        return "it takes a cache of 8 bits or of the query's dtype"
    if cache.page_size % _PAGE_UNIT:
        return f"it takes pages of a multiple of {_PAGE_UNIT} tokens"
    if reason := attention.head_objection(call, cache.keys, cache.values):
        return reason
    has_prompts = query.shape[0] > _MOST_NEW_TOKENS * table.shape[0]
    if has_prompts and mosaic.supports(call) is None:
        return Slower(f"it would read a prompt's keys again for every {_TILE_ROWS} rows")
    return None


def _forward(
    query: jax.Array,
    cache: Any,
    page_table: jax.Array,
    lengths: jax.Array,
    *,
    query_lengths: Any,
    local_window_size: tuple[int, int] | None,
    logits_soft_cap: float | None,
    sinks: Any,
    return_residual: bool,
    **rest: Any,
) -> Any:
    behind, ahead = local_window_size or (decode.UNBOUNDED, 0)

    def attend(queries: jax.Array, tiles: Tiles) -> tuple[jax.Array, jax.Array]:
        scales, table = (cache.key_scales, cache.value_scales), page_table[tiles.sequence]
        return decode.attend(
            queries,
            decode.Cache(cache.keys, cache.values, scales[0], scales[1], table),
            behind=behind,
            ahead=min(ahead, 0),
            soft_cap=logits_soft_cap,
            query_offsets=tiles.position,
            query_lengths=tiles.size,
            sinks=sinks,
            **rest,
        )

    height = _TILE_ROWS * cache.keys.shape[2] // query.shape[1]
    results = attend_in_tiles(attend, query, lengths, query_lengths, sinks, height)
    return results if return_residual else results[0]


KERNEL = Kernel(
    "paged_attention",
    name=launcher.NAME,
    forward=_forward,
    options=(
        "query_lengths",
        "scale",
        "local_window_size",
        "logits_soft_cap",
        "sinks",
        "return_residual",
    ),
    supports=_supports,
    configure=attention.configure,
    verify=True,
)
