"""Attention of tiles of queries over a paged cache, which reads only the pages that they see.

As in `attention_decode`, a page's keys of all heads are one block. The grid is one list of visits,
each of a tile to a few pages, and its length is data.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.blockwise import block_mask
from portakern._backends.blockwise.mods import MASK
from portakern._backends.blockwise.sizes import count, pad_to, round_up
from portakern._backends.tpu.chips import LANES, SUBLANES, Chip
from portakern._backends.tpu.pallas import diagonals, running_softmax
from portakern._backends.tpu.pallas.launch import Blocked, launch, nbytes
from portakern._backends.tpu.pallas.logits import Block, base_of
from portakern._backends.tpu.pallas.mods_by_token import ModsByToken
from portakern._backends.tpu.pallas.vectors import dot, lanes_from, positions
from portakern._backends.tpu.reads import Varies, reads_of
from portakern.extend import Mod, Tiles


class _Schedule(NamedTuple):
    """The scalars. Unless noted, they have an entry for each tile."""

    table: Any  # flat
    tile: Any  # of each visit
    table_row: Any  # where its sequence's entries begin
    first_visit: Any
    visits: Any
    start: Any  # the keys that it sees, counted in all heads
    stop: Any
    shift: Any = None  # with mods: the lane of a table at which the tile's first key lies
    page: Any = None  # of each visit, with `mask_mod`: its first, since some are skipped

    def entry(self, visit: Any, step_pages: int, page_keys: int) -> Any:
        """The place in its sequence of a visit's first page."""
        if self.page is not None:
            return self.page[visit]
        tile = self.tile[visit]
        done = (visit - self.first_visit[tile]) * step_pages
        return jax.lax.div(self.start[tile], page_keys) + done

    def lane(self, kind: Varies, visit: Any, step_pages: int, page_keys: int) -> Any:
        """Where a visit's first key lies in a mod's operand."""
        lane = self.entry(visit, step_pages, page_keys) * page_keys
        return lane + self.shift[self.tile[visit]] if kind is Varies.DIAGONAL else lane

    def only(self, shown: jax.Array, step_pages: int, page_keys: int) -> "_Schedule":
        """Visits only the runs of `step_pages` pages that are `shown`, [tiles, runs]."""
        first = positions(shown.shape, 1) * (step_pages * page_keys)
        shown &= (self.start[:, None] < first + step_pages * page_keys) & (
            first < self.stop[:, None]
        )
        shown |= (first == 0) & ~shown.any(1, keepdims=True)
        visits = shown.sum(1, dtype=jnp.int32)
        tile, run = (each.astype(jnp.int32) for each in jnp.nonzero(shown, size=shown.size))
        first_visit = jnp.cumsum(visits, dtype=jnp.int32) - visits
        return self._replace(
            tile=tile, first_visit=first_visit, visits=visits, page=run * step_pages
        )


def attend(
    cache: Any,
    table: jax.Array,
    chip: Chip,
    queries: jax.Array,
    tiles: Tiles,
    *,
    step_pages: int,
    scale: Any,
    local_window_size: tuple[int, int] | None,
    logits_soft_cap: float | None,
    sinks: Any,
    mods: Mapping[str, Mod],
) -> tuple[jax.Array, jax.Array]:
    """The results and the residuals of `queries` [tiles, height, N, H]."""
    tile_count, height, heads, size = queries.shape
    pages, page_size, key_heads, value_size = cache.values.shape
    page_keys, width = page_size * key_heads, table.shape[1]

    def as_rows(array: jax.Array) -> jax.Array:
        return pad_to(array.reshape(len(array), height * heads, -1), 1, SUBLANES)

    first, end = (x * key_heads for x in _seen(tiles, height, width * page_size, local_window_size))
    stop = end.max(1)
    start = jnp.minimum(jnp.where(first < end, first, 2**30).min(1), stop)
    # A tile that sees nothing is still visited, to be written.
    visits = jnp.maximum(-((start // page_keys + (-stop // page_keys)) // step_pages), 1)
    most = tile_count * count(width, step_pages)
    schedule = _Schedule(
        jnp.clip(table, 0, pages - 1).ravel(),
        jnp.repeat(jnp.arange(tile_count, dtype=jnp.int32), visits, total_repeat_length=most),
        tiles.sequence * width,
        jnp.cumsum(visits, dtype=jnp.int32) - visits,
        visits,
        start,
        stop,
        shift=_shifts(mods, tiles) * key_heads if mods else None,
    )
    if MASK in mods:
        sizes = width * page_size, step_pages * page_size
        shown = block_mask.shown_to_tiles(mods[MASK], tiles, height, *sizes)
        schedule = schedule.only(shown, step_pages, page_keys)
    by_token = ModsByToken(height, heads, key_heads, round_up(step_pages * page_keys, LANES))

    def by_tile(array: Any) -> Blocked:
        return array, pl.BlockSpec(
            (None, *array.shape[1:]), lambda v, _, tile, *__: (tile[v], 0, 0)
        )

    def page_at(offset: int, visit: Any, *scalars: Any) -> Any:
        """Past a tile's last page comes that page again, which is masked."""
        plan = _Schedule(*scalars)
        tile = plan.tile[visit]
        last = jax.lax.div(jnp.maximum(plan.stop[tile] - 1, 0), page_keys)
        entry = jnp.minimum(plan.entry(visit, step_pages, page_keys) + offset, last)
        return plan.table[plan.table_row[tile] + entry], 0, 0

    def by_pages(leaf: Any, *shape: int) -> Any:
        specs = (
            pl.BlockSpec((None, *shape), functools.partial(page_at, i)) for i in range(step_pages)
        )
        return None if leaf is None else [(leaf.reshape(pages, *shape), spec) for spec in specs]

    def read(kind: Varies, operand: jax.Array) -> list[Blocked]:
        """A visit's keys begin anywhere, and so lie in two blocks of an operand."""
        if kind is Varies.ROW:
            laid = by_token.rows(block_mask.of_tiles(operand, tiles, height))
            return [by_tile(jnp.broadcast_to(laid, (tile_count, *laid.shape[1:])))]
        if kind is Varies.DIAGONAL:
            laid = by_token.diagonal(operand, jnp.zeros(1, jnp.int32), operand.shape[4] + height)
        else:
            laid = by_token.keys(operand)

        def block_at(offset: int, visit: Any, *scalars: Any) -> Any:
            plan = _Schedule(*scalars)
            sequence = jax.lax.div(plan.table_row[plan.tile[visit]], width) if len(laid) > 1 else 0
            block = jax.lax.div(plan.lane(kind, visit, step_pages, page_keys), by_token.lanes)
            return sequence, 0, jnp.minimum(block + offset, laid.shape[2] // by_token.lanes - 1)

        shape = None, laid.shape[1], by_token.lanes
        return [(laid, pl.BlockSpec(shape, functools.partial(block_at, i))) for i in range(2)]

    own_head = jnp.arange(heads, dtype=jnp.int32) // (heads // key_heads)
    limits = jnp.stack(jnp.broadcast_arrays(first[..., None], end[..., None], own_head), -1)
    sinks = jnp.asarray(-jnp.inf if sinks is None else sinks, jnp.float32) * base_of(mods).unit
    query = as_rows(queries)
    rows = query.shape[1]
    out = jax.ShapeDtypeStruct((tile_count, rows, value_size), query.dtype)
    logits = most * step_pages * page_keys * rows
    results = launch(
        functools.partial(_kernel, key_heads, logits_soft_cap, mods),
        "attention_paged",
        chip,
        grid=(schedule.visits.sum(dtype=jnp.int32),),
        parallel=0,
        cost=pl.CostEstimate(2 * logits * (size + value_size), logits, nbytes(query, cache, out)),
        scalars=[each for each in schedule if each is not None],
        inputs={
            "query": by_tile(query),
            "limits": by_tile(as_rows(limits)),
            "keys": by_pages(cache.keys, page_keys, size),
            "values": by_pages(cache.values, page_keys, value_size),
            "key_scales": by_pages(cache.key_scales, 1, page_keys),
            "value_scales": by_pages(cache.value_scales, 1, page_keys),
            "scale": (jnp.full(1, scale, jnp.float32), pl.BlockSpec(memory_space=pltpu.SMEM)),
            "sinks": (
                as_rows(jnp.broadcast_to(sinks, (1, height, heads)))[0],
                pl.BlockSpec((rows, 1), lambda *_: (0, 0)),
            ),
            "reads": {name: [read(*each) for each in reads_of(mod)] for name, mod in mods.items()},
        },
        outputs={
            "out": by_tile(out),
            "residual": by_tile(jax.ShapeDtypeStruct((tile_count, rows, 1), jnp.float32)),
        },
        scratch=running_softmax.scratch(rows, value_size),
    )
    return (
        results["out"][:, : height * heads].reshape(tile_count, height, heads, value_size),
        results["residual"][:, : height * heads].reshape(tile_count, height, heads),
    )


def _seen(tiles: Tiles, height: int, reach: int, window: Any) -> tuple[jax.Array, jax.Array]:
    """Each query's first token and the one after its last, [tiles, height]; zeros for none."""
    left, right = window or (2**30, 0)
    offsets = jnp.arange(height, dtype=jnp.int32)[None]
    own = jnp.clip(tiles.position, -height, 2**30)[:, None] + offsets
    first, end = jnp.maximum(own - left, 0), jnp.minimum(own + min(right, 0) + 1, reach)
    sees = (first < end) & (offsets < tiles.size[:, None])
    return jnp.where(sees, first, 0), jnp.where(sees, end, 0)


def _shifts(mods: Mapping[str, Mod], tiles: Tiles) -> jax.Array:
    """Where each tile's first token reads a table for the first key. The mods agree on that."""
    for mod in mods.values():
        if mod.diagonal:
            return jnp.maximum(diagonals.first_index(mod)[0].at[tiles.row].get(mode="clip"), 0)
    return jnp.zeros_like(tiles.row)


def _levels(stored: jax.Array) -> jax.Array:
    if stored.dtype == jnp.uint8:
        stored = jax.lax.bitcast_convert_type(stored, jnp.float8_e4m3fn)
    return stored.astype(jnp.float32)


def _kernel(
    key_heads: int,
    soft_cap: float | None,
    mods: Mapping[str, Mod],
    *scalars: Any,
    query: Any,
    limits: Any,
    keys: Any,
    values: Any,
    key_scales: Any,
    value_scales: Any,
    scale: Any,
    sinks: Any,
    reads: Any,
    out: Any,
    residual: Any,
    **running: Any,
) -> None:
    plan, visit, page_keys = _Schedule(*scalars), pl.program_id(0), keys[0].shape[0]
    tile = plan.tile[visit]
    step, start, stop = visit - plan.first_visit[tile], plan.start[tile], plan.stop[tile]
    offsets = [(plan.entry(visit, len(keys), page_keys) + i) * page_keys for i in range(len(keys))]
    # Codes are exact in bfloat16.
    dtype = query.dtype if key_scales else jnp.promote_types(query.dtype, keys[0].dtype)

    base = base_of(mods)

    def by_page(kind: Varies, refs: Any) -> list[jax.Array]:
        """What a mod reads for each of the visit's pages."""
        if kind is Varies.ROW:
            return [refs[0][...]] * len(keys)
        lanes = refs[0].shape[1]
        both = [jnp.broadcast_to(ref[...], (query.shape[0], lanes)) for ref in refs]
        first = jax.lax.rem(plan.lane(kind, visit, len(keys), page_keys), lanes)
        own = pltpu.roll(jnp.concatenate(both, 1), jax.lax.rem(2 * lanes - first, 2 * lanes), 1)[
            :, :lanes
        ]
        return [lanes_from(own, page * page_keys, page_keys) for page in range(len(keys))]

    def logits_in(page: int, values_read: Mapping[str, Any]) -> jax.Array:
        index = positions((1, page_keys), 1, offsets[page])
        seen = (limits[:, 0:1] <= index) & (index < limits[:, 1:2])
        seen &= limits[:, 2:3] == running_softmax.head_of(index, key_heads)
        own = _levels(keys[page][...]).astype(dtype) if key_scales else keys[page][...]
        products = dot(query[...], own, (1, 1))
        products = products * key_scales[page][...] if key_scales else products
        block = Block(mods, lambda name: [each[page] for each in values_read[name]])
        return jnp.where(block.seen(seen), block.logits(products, scale[0], soft_cap), -jnp.inf)

    def without_junk(block: jax.Array, axis: int, page: int) -> jax.Array:
        """An unfilled place may hold NaN, which a weight of 0 would not remove."""
        index = positions(block.shape, axis, offsets[page])
        return jnp.where((start <= index) & (index < stop), block, 0)

    pl.when(step == 0)(lambda: running_softmax.start(sinks, **running))

    @pl.when(start < stop)
    def _visit() -> None:
        values_read = {
            name: list(map(by_page, (kind for kind, _ in reads_of(mod)), reads[name]))
            for name, mod in mods.items()
        }
        logits = [logits_in(page, values_read) for page in range(len(keys))]
        weights = running_softmax.weigh(base, logits, **running)
        for page, own in enumerate(weights):
            own = own * without_junk(value_scales[page][...], 1, page) if value_scales else own
            block = without_junk(_levels(values[page][...]), 0, page)
            running["weighted"][...] += dot(own.astype(dtype), block.astype(dtype))

    pl.when(step == plan.visits[tile] - 1)(
        lambda: running_softmax.finish(base, out, residual, **running)
    )
