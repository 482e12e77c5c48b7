"""A packed batch: which rows are whose, and where they stand in their sequences."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._ops import arguments as check
from portakern._ops.attention import checks
from portakern._ops.attention.checks import POSITION_LIMIT


class Tiles(NamedTuple):
    """Runs of one sequence's new tokens. Each field is int32 [tiles].

    Attributes:
      sequence: whose they are.
      row: the first one's row in the packed batch.
      position: the first one's position in its sequence. It may lie outside the page table.
      size: how many there are. Tiles that the batch does not need come last, and have 0.
    """

    sequence: jax.Array
    row: jax.Array
    position: jax.Array
    size: jax.Array


def query_tiles(
    rows: int, lengths: jax.Array, query_lengths: jax.Array | None, height: int, chosen: Any = True
) -> Tiles:
    """Cuts a packed batch of `rows` into tiles of up to `height` tokens, in order.

    It takes the sequences for which `chosen`, booleans [B], is True. There must be some sequence.
    """
    batch = lengths.shape[0]
    if query_lengths is None:
        own = jnp.arange(batch, dtype=jnp.int32)
        return Tiles(own, own, lengths - 1, jnp.ones_like(own))
    # A sum that stops at `rows` cannot overflow.
    ends = jax.lax.associative_scan(
        lambda a, b: jnp.minimum(a + b, rows), jnp.minimum(query_lengths, rows)
    )
    counts = jnp.diff(ends, prepend=0)
    tiles = jnp.where(chosen, -(-counts // height), 0)
    tile_ends = jnp.cumsum(tiles, dtype=jnp.int32)
    most = rows if height == 1 else jax.core.min_dim(rows, rows // height + batch)
    index = jnp.arange(most, dtype=jnp.int32)
    own = (index[:, None] >= tile_ends[:-1]).sum(1, dtype=jnp.int32)
    skipped = (index - (tile_ends - tiles)[own]) * height
    count = jnp.where(index < tile_ends[-1], jnp.minimum(counts[own] - skipped, height), 0)
    row, position = (ends - counts)[own] + skipped, (lengths - query_lengths)[own] + skipped
    return Tiles(own, jnp.where(count > 0, row, 0), jnp.where(count > 0, position, 0), count)


def attend_in_tiles(
    attend: Callable[[jax.Array, Tiles], tuple[jax.Array, jax.Array]],
    query: jax.Array,
    lengths: jax.Array,
    query_lengths: jax.Array | None,
    sinks: jax.Array | None,
    height: int,
) -> tuple[jax.Array, jax.Array]:
    """`paged_attention`'s result and residual, from a function that takes whole tiles.

    `attend(queries, tiles)` gets [tiles, tokens, N, H] and gives both in that layout. A tile has
    `height` tokens, or one if most of the batch is single tokens. Those past its size see nothing.
    """
    rows, sequences = query.shape[0], lengths.shape[0]
    if query_lengths is None or rows <= 2 * sequences or height <= 1:
        tiles = query_tiles(rows, lengths, query_lengths, 1)
        # Each row is then a tile, in its own place, so nothing is copied.
        every = Tiles(*(jnp.pad(field, (0, rows - len(field))) for field in tiles))
        out, residual = attend(query[:, None], every)
        return out[:, 0], residual[:, 0]
    tiles, offsets = query_tiles(rows, lengths, query_lengths, height), jnp.arange(height)[None]
    places = jnp.where(offsets < tiles.size[:, None], tiles.row[:, None] + offsets, rows)
    out, residual = attend(query.at[places].get(mode="fill", fill_value=0), tiles)
    sources = (
        jnp.full(rows, places.size).at[places.ravel()].set(jnp.arange(places.size), mode="drop")
    )
    out, residual = (
        x.reshape(places.size, *x.shape[2:]).at[sources].get(mode="fill", fill_value=0)
        for x in (out, residual)
    )
    unseeing = -jnp.inf if sinks is None else sinks.astype(residual.dtype)[None]
    return out, jnp.where(sources[:, None] < places.size, residual, unseeing)


def as_batch(page_table: Any, lengths: Any, query_lengths: Any) -> dict[str, Any]:
    batch = {"page_table": page_table, "lengths": lengths}
    batch |= {} if query_lengths is None else {"query_lengths": query_lengths}
    return {name: check.as_indices(name, value) for name, value in batch.items()}


def normalised(batch: dict[str, Any], rows: Any, page_size: int, whose: str) -> dict[str, Any]:
    """Makes them int32, with lengths from 0 to `POSITION_LIMIT`. `whose` has the `rows`."""
    table = batch["page_table"]
    check.check_integer("page_table", table)
    if table.ndim != 2:
        raise ValueError(
            f"page_table must be laid out as (sequences, pages a sequence), got {table.shape}."
        )
    if isinstance(reach := table.shape[1] * page_size, int) and reach > POSITION_LIMIT:
        raise ValueError(
            f"page_table must span fewer than 2**30 tokens, got {table.shape[1]} pages of "
            f"{page_size}."
        )
    sequences = table.shape[0]
    if "query_lengths" not in batch and rows != sequences and rows < sequences:
        raise ValueError(
            f"{whose} has {rows} rows for the {sequences} sequences of page_table. Without "
            "query_lengths, each sequence needs one."
        )
    lengths = {
        name: jnp.maximum(checks.per_sequence(name, array, sequences), 0)
        for name, array in batch.items()
        if name != "page_table"
    }
    return {"page_table": checks.narrowed(table), **lengths}
