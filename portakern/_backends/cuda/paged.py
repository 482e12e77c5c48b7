"""`paged_attention`, as Mosaic GPU's attention behind a page table."""

import functools
from typing import Any

import jax

from portakern._backends.blockwise import mods
from portakern._backends.cuda import attention, chips, limits, tiling
from portakern._backends.cuda.tiling import ROWS
from portakern.extend import Call, Kernel, attend_in_tiles

_HEAD_UNIT = 8  # elements in one load


def supports(call: Call) -> str | None:
    query, cache, table, _ = call.arrays
    if reason := attention.objection(call, cache.keys, cache.values):
        return reason
    if cache.format is None and cache.keys.dtype != query.dtype:
        return "it takes a cache of 8 bits or of the query's dtype"
    if cache.keys.shape[3] % _HEAD_UNIT or cache.values.shape[3] % _HEAD_UNIT:
        return f"it takes heads of a multiple of {_HEAD_UNIT}"
    if query.shape[1] > ROWS * cache.keys.shape[2]:
        return f"it takes at most {ROWS} query heads for each key head"
    size = attention.head_size(cache.keys, cache.values)
    tiles = min(query.shape[0], query.shape[0] // _height(query, cache) + 2 * table.shape[0])
    return limits.size_objection((tiles, ROWS, cache.keys.shape[2], size))


def _height(query: Any, cache: Any) -> int:
    return ROWS // (query.shape[1] // cache.keys.shape[2])


def _configure(call: Call) -> list[dict[str, int]]:
    size = attention.head_size(call.arrays[1].keys, call.arrays[1].values)
    return [{"sm": chips.chip_of(call).capability, "key_block": attention.key_block(call, size)}]


def _forward(
    query: jax.Array,
    cache: Any,
    page_table: jax.Array,
    lengths: jax.Array,
    *,
    sm: int,
    key_block: int,
    **options: Any,
) -> Any:
    from portakern._backends.cuda.mosaic import attention_forward, keys

    size = attention.head_size(cache.keys, cache.values)
    source = keys.Paged.of(cache, page_table, size, key_block)
    attend = functools.partial(attention_forward.attend_tiles, sm, source, options)
    results = attend_in_tiles(
        attend, query, lengths, options["query_lengths"], options["sinks"], _height(query, cache)
    )
    return results if options["return_residual"] else results[0]


KERNEL = Kernel(
    "paged_attention",
    name=tiling.NAME,
    forward=_forward,
    options=(
        "query_lengths",
        "scale",
        "local_window_size",
        "logits_soft_cap",
        "sinks",
        "return_residual",
        mods.SCORE,
        mods.MASK,
    ),
    supports=supports,
    configure=_configure,
    verify=True,
)
