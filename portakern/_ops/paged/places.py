"""Refuses a batch whose tokens have no place in the cache, where its values can be seen."""

from typing import Any

import jax
import numpy as np

from portakern._ops.paged.cache import PagedCache


def check_places(
    batch: dict[str, Any], rows: Any, cache: PagedCache, window: tuple[int, int] | None
) -> None:
    """The batch's shapes must have been checked.

    Args:
      batch: the page table and the lengths, of which any may be traced.
      rows: how many new tokens were given.
      cache: its pages are those that the table may name.
      window: the places that the call uses, left and right of each new token. None is all to its
        left. Other entries of the table may hold anything.
    """
    width = batch["page_table"].shape[1]
    if not all(isinstance(size, int) for size in (rows, width, cache.pages, cache.page_size)):
        return
    lengths = _values(batch["lengths"])
    if lengths is not None and (past := lengths > width * cache.page_size).any():
        raise ValueError(
            f"lengths[{past.argmax()}] is {lengths[past][0]}, but a row of page_table holds "
            f"{width * cache.page_size} tokens, in {width} pages of {cache.page_size}. Give the "
            "table more columns."
        )
    if "query_lengths" not in batch:
        new = None if lengths is None else np.minimum(lengths, 1)
    elif (new := _values(batch["query_lengths"])) is not None and new.clip(0).sum() > rows:
        raise ValueError(
            f"query_lengths adds up to {new.clip(0).sum()} new tokens, but only {rows} were given."
        )
    if lengths is None or new is None:
        return
    if (short := new > lengths.clip(0)).any():
        raise ValueError(
            f"lengths[{short.argmax()}] is {lengths[short][0]}, but query_lengths says that "
            f"{new[short][0]} of its tokens are new. lengths must include the new tokens."
        )
    if (table := _values(batch["page_table"])) is None:
        return
    left, right = window or (lengths, 0)
    first, end = (lengths - new - left).clip(0)[:, None], (lengths + min(right, 0))[:, None]
    starts = np.arange(width) * cache.page_size
    used = (new[:, None] > 0) & (first < end) & (first < starts + cache.page_size) & (starts < end)
    if (stray := used & ((table < 0) | (table >= cache.pages))).any():
        sequence, entry = np.argwhere(stray)[0]
        raise ValueError(
            f"page_table[{sequence}, {entry}] is {table[sequence, entry]}, and a sequence of "
            f"{lengths[sequence]} tokens uses that entry. The cache has pages 0 to "
            f"{cache.pages - 1}."
        )


def _values(array: Any) -> np.ndarray | None:
    """None if it is traced, or if another process holds some of it."""
    if isinstance(array, jax.core.Tracer):
        return None
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return None
    return np.atleast_1d(jax.device_get(array)).astype(np.int64)
