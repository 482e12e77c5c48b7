"""`paged_attention` on TPUs."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from portakern._backends.blockwise import mods
from portakern._backends.blockwise.sizes import count, distinct, round_up
from portakern._backends.tpu import chips, reads
from portakern._backends.tpu.chips import CHIPS, LANES, SUBLANES
from portakern.extend import Call, Kernel, Mod, attend_in_tiles

_MOST_HEAD_SIZE, _MOST_HEADS, _MOST_PAGE_KEYS = 1024, 256, 4096
_TILE_ROWS = 128  # With no more, a single token in a tile of its own still waits only for memory.
_STEP_KEYS, _MOST_STEP_PAGES = 2048, 16  # Keys are counted in all the heads.


def _supports(call: Call) -> str | None:
    query, cache, table, _ = call.arrays
    if reason := chips.objection(call, [query] if cache.format else [query, cache.keys]):
        return reason
    _, page_size, key_heads, _ = cache.keys.shape
    if max(query.shape[2], cache.values.shape[3]) > _MOST_HEAD_SIZE or query.shape[1] > _MOST_HEADS:
        return f"it takes up to {_MOST_HEADS} heads, of sizes up to {_MOST_HEAD_SIZE}"
    if (keys := page_size * key_heads) % SUBLANES or keys > _MOST_PAGE_KEYS:
        return (
            f"it takes pages of a multiple of {SUBLANES} keys up to {_MOST_PAGE_KEYS}, in all heads"
        )
    if reason := reads.objection(given := mods.given(call.options)):
        return reason
    if reads.Varies.PAIR in reads.kinds_in(given):
        return "its mods cannot read an array that has both the queries and the keys"
    if not _fits_in_vmem(call, step_pages=1):
        return "it has too large a page for the vector memory (VMEM)"
    if table.shape[1] * keys > 1 << 30 or not _configure(call):
        return "it has too large a page table for the scalar memory"
    return None


def _height(query: Any) -> int:
    return max(_TILE_ROWS // query.shape[1], 1)


def _fits_in_vmem(call: Call, step_pages: int) -> bool:
    query, cache, _, _ = call.arrays
    _, page_size, key_heads, _ = cache.keys.shape
    page_keys, rows = page_size * key_heads, round_up(_height(query) * query.shape[1], SUBLANES)
    sizes = [round_up(leaf.shape[3], LANES) for leaf in (cache.keys, cache.values)]
    lanes = round_up(page_keys, LANES)  # of a page's logits, and of its scales
    page = round_up(page_keys, 2 * SUBLANES) * sum(sizes) * cache.keys.dtype.itemsize
    page += 2 * 8 * lanes * 4 if cache.format else 0
    tile = rows * (sum(sizes) * query.dtype.itemsize + 3 * LANES * 4)
    # Pallas keeps two buffers of each block, so that it can copy the next one meanwhile.
    buffers = 2 * (step_pages * page + tile) + rows * (sizes[1] + 2 * LANES) * 4
    # The compiler may spill a step's logits and weights, and one page in float32.
    values = 2 * rows * step_pages * lanes * 4 + page_keys * max(sizes) * 4
    for kind in reads.kinds_in(mods.given(call.options)):
        # Along the keys there are two blocks, which are joined and rolled.
        buffers += rows * 4 * (2 * LANES if kind is reads.Varies.ROW else 8 * step_pages * lanes)
    return buffers + values <= CHIPS[chips.name_of(call)].vmem_budget


def _configure(call: Call) -> list[Mapping[str, Any]]:
    query, cache, table, _ = call.arrays
    (sequences, width), (_, page_size, key_heads, _) = table.shape, cache.keys.shape
    height = _height(query)
    tiles = min(query.shape[0], max(query.shape[0] // height + sequences, 2 * sequences))
    given, found = mods.given(call.options), []
    for keys in (_STEP_KEYS, _STEP_KEYS // 2):
        pages = max(min(keys // (page_size * key_heads), _MOST_STEP_PAGES, width), 1)
        while pages > 1 and not _fits_in_vmem(call, pages):
            pages //= 2
        per_tile = count(width, pages) * (1 + (mods.MASK in given)) + 5 + bool(given)
        if sequences * width + tiles * per_tile <= chips.MOST_SCALARS:
            found.append({"chip": chips.name_of(call), "height": height, "step_pages": pages})
    return distinct(found)


def _forward(
    query: jax.Array,
    cache: Any,
    page_table: jax.Array,
    lengths: jax.Array,
    *,
    query_lengths: Any,
    return_residual: bool,
    chip: str,
    height: int,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    **options: Any,
) -> Any:
    from portakern._backends.tpu.pallas import attention_paged

    options["mods"] = mods.given({mods.SCORE: score_mod, mods.MASK: mask_mod})
    attend = functools.partial(attention_paged.attend, cache, page_table, CHIPS[chip], **options)
    results = attend_in_tiles(attend, query, lengths, query_lengths, options["sinks"], height)
    return results if return_residual else results[0]


KERNEL = Kernel(
    "paged_attention",
    name="mosaic_tpu",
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
    supports=_supports,
    configure=_configure,
    verify=True,
)
