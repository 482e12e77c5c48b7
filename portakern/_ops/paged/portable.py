"""Paged attention in plain JAX, in loops that run only as far as the tokens go.

Single tokens are taken several sequences at a time, and prompts a tile at a time. Each goes through
the keys that it sees in blocks, with a running softmax.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import BlockSize
from portakern._ops import arguments as check
from portakern._ops.attention.checks import POSITION_LIMIT
from portakern._ops.attention.mods import Mod
from portakern._ops.attention.portable import finite, nonzero
from portakern._ops.paged.batch import Tiles, query_tiles
from portakern._ops.paged.cache import LEVELS, PagedCache

_SEQUENCES = BlockSize(cpu=4, accelerator=32)
_TOKENS = BlockSize(cpu=32, accelerator=256)
_KEYS = BlockSize(cpu=128, accelerator=512)

# Takes the number of steps, a bound on it that is known when tracing, the step and its state.
Loop = Callable[[jax.Array, Any, Callable[[Any, Any], Any], Any], Any]


def attend(
    query: jax.Array,
    cache: PagedCache,
    page_table: jax.Array,
    lengths: jax.Array,
    *,
    query_lengths: jax.Array | None = None,
    scale: Any = None,
    local_window_size: tuple[int, int] | None = None,
    logits_soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    return_residual: bool = False,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    dtype = check.accumulator(query)
    sinks = jnp.full(query.shape[1], -jnp.inf, dtype) if sinks is None else sinks.astype(dtype)
    window = local_window_size or (POSITION_LIMIT, 0)
    arrays = query, cache, page_table, lengths, query_lengths, jnp.asarray(scale, dtype), sinks
    out, residual = _attend(_Problem(*arrays, score_mod, mask_mod, window, logits_soft_cap))
    return (out, jax.lax.stop_gradient(residual)) if return_residual else out


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Problem:
    query: jax.Array
    cache: PagedCache
    page_table: jax.Array
    lengths: jax.Array
    query_lengths: jax.Array | None
    scale: jax.Array
    sinks: jax.Array
    score_mod: Mod | None
    mask_mod: Mod | None
    window: tuple[int, int] = dataclasses.field(metadata={"static": True})
    soft_cap: float | None = dataclasses.field(metadata={"static": True})

    @property
    def reach(self) -> Any:
        return self.page_table.shape[1] * self.cache.page_size

    def solve(self, loop: Loop) -> tuple[jax.Array, jax.Array]:
        rows, heads, _ = self.query.shape
        out = jnp.zeros((rows, heads, self.cache.values.shape[3]), self.scale.dtype)
        results = out, jnp.broadcast_to(self.sinks, (rows, heads))
        if 0 not in (rows, heads, *self.page_table.shape):
            cut = functools.partial(query_tiles, rows, self.lengths, self.query_lengths)
            singles = cut(1, True if self.query_lengths is None else self.query_lengths == 1)
            singles = jax.tree.map(lambda field: field[: self.lengths.shape[0]], singles)
            # Sequences that go together then end together.
            order = jnp.argsort(jnp.where(singles.size > 0, -singles.position, POSITION_LIMIT))
            singles = jax.tree.map(lambda field: field[order], singles)
            results = self._sweep(loop, results, singles, 1, _SEQUENCES())
            if self.query_lengths is not None and rows != 1:
                height = _TOKENS() if not isinstance(rows, int) else min(_TOKENS(), rows)
                results = self._sweep(loop, results, cut(height, self.query_lengths > 1), height, 1)
        return results[0].astype(self.query.dtype), results[1]

    def _sweep(self, loop: Loop, results: Any, tiles: Tiles, height: int, width: int) -> Any:
        """Takes `width` tiles at a time."""
        size = tiles.size.shape[0]
        width = min(width, size) if isinstance(size, int) else width
        offsets = jnp.arange(height, dtype=jnp.int32)

        def step(index: jax.Array, results: Any) -> Any:
            which = index * width + jnp.arange(width, dtype=jnp.int32)
            some = Tiles(*(field.at[which].get(mode="fill", fill_value=0) for field in tiles))
            is_token = offsets < some.size[:, None]
            rows = jnp.where(is_token, some.row[:, None] + offsets, self.query.shape[0])
            positions = jnp.where(is_token, some.position[:, None] + offsets, -1)
            query = self.query.at[rows].get(mode="fill", fill_value=0)
            found = self._attend_tiles(loop, query, some.sequence, rows, positions)
            return tuple(
                a.at[rows].set(b, mode="drop") for a, b in zip(results, found, strict=True)
            )

        needed = (tiles.size > 0).sum(dtype=jnp.int32)
        return loop(-(-needed // width), -(-size // width), step, results)

    def _attend_tiles(
        self, loop: Loop, query: Any, sequences: Any, rows: Any, positions: Any
    ) -> Any:
        """The results and residuals of `query` [tiles, height, N, H]."""
        block = min(_KEYS(), self.reach) if isinstance(self.reach, int) else _KEYS()
        first = jnp.maximum(positions - self.window[0], 0)
        end = jnp.clip(positions + min(self.window[1], 0) + 1, 0, self.reach)
        begin = jnp.where(first < end, first, self.reach).min(1, keepdims=True)
        stop = jnp.where(first < end, end, 0).max(1, keepdims=True)
        shape = query.shape[:3]
        query = query.reshape(*shape[:2], self.cache.keys.shape[2], -1, query.shape[3])

        def step(index: jax.Array, state: Any) -> Any:
            peak, total, weighted = state
            places = begin + index * block + jnp.arange(block, dtype=jnp.int32)
            keys, values = self._read(sequences, places, places < stop)
            logits = self._einsum("btkgh,bskh->bkgts", query, keys) * self.scale
            if self.soft_cap is not None:
                logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
            seen = (first[..., None] <= places[:, None]) & (places[:, None] < end[..., None])
            cut = functools.partial(_block_of, sequences, rows, places)
            seen, grouped = seen[:, None], logits.shape
            logits = logits.reshape(shape[0], shape[2], *grouped[3:])
            if self.score_mod is not None:
                logits = jnp.broadcast_to(jax.tree.map(cut, self.score_mod)(logits), logits.shape)
            if self.mask_mod is not None:
                seen &= jax.tree.map(cut, self.mask_mod)()
            logits = jnp.where(seen, logits, -jnp.inf).reshape(grouped)
            new_peak = jnp.maximum(peak, jax.lax.stop_gradient(logits).max(-1))
            weights = jnp.exp(logits - finite(new_peak)[..., None])
            decay = jnp.exp(peak - finite(new_peak))
            added = self._einsum("bkgts,bskv->bkgtv", weights, values)
            return new_peak, total * decay + weights.sum(-1), weighted * decay[..., None] + added

        sinks = self.sinks.reshape(*query.shape[2:4], 1)
        sinks = jnp.broadcast_to(sinks, (shape[0], *query.shape[2:4], shape[1]))
        peak = jax.lax.stop_gradient(sinks)
        weighted = jnp.zeros((*peak.shape, self.cache.values.shape[3]), peak.dtype)
        initial = peak, jnp.exp(sinks - finite(peak)), weighted
        steps = -(-(stop - begin).max() // block)
        peak, total, weighted = loop(steps, -(-self.reach // block), step, initial)
        out = jnp.moveaxis(weighted / nonzero(total)[..., None], 3, 1).reshape(*shape, -1)
        residual = jax.lax.stop_gradient(finite(peak) + jnp.log(total))
        return out, jnp.moveaxis(residual, 3, 1).reshape(shape)

    def _read(self, sequences: Any, places: Any, is_filled: Any) -> tuple[jax.Array, jax.Array]:
        """Keys and values [tiles, places, K, size]. A weight of 0 would not remove a NaN."""
        entry, within = jnp.divmod(places, self.cache.page_size)
        pages = self.page_table.at[sequences[:, None], entry].get(mode="clip")

        def read(leaf: jax.Array) -> jax.Array:
            found = leaf.at[pages, within].get(mode="clip", wrap_negative_indices=False)
            if self.cache.format and leaf.dtype == self.cache.keys.dtype:
                found = found.view(LEVELS[self.cache.format])
            return jnp.where(is_filled[..., None, None], found.astype(self.scale.dtype), 0)

        found = jax.tree.map(read, self.cache)
        if self.cache.format is None:
            return found.keys, found.values
        return found.keys * found.key_scales, found.values * found.value_scales

    def _einsum(self, subscripts: str, left: jax.Array, right: jax.Array) -> jax.Array:
        is_narrow = self.query.dtype == self.cache.keys.dtype == jnp.bfloat16
        dtype = jnp.bfloat16 if is_narrow else self.scale.dtype
        left, right = left.astype(dtype), right.astype(dtype)
        return jnp.einsum(subscripts, left, right, preferred_element_type=self.scale.dtype)


def _block_of(sequences: Any, rows: Any, places: Any, operand: jax.Array) -> jax.Array:
    """A mod's operand for some tiles, as [tiles, N, height, places, ...]."""
    heads = jnp.arange(operand.shape[1], dtype=jnp.int32)[None, :, None, None]
    indices = sequences[:, None, None, None], heads, rows[:, None, :, None], places[:, None, None]
    zero = jnp.zeros((1, 1, 1, 1), jnp.int32)
    index = tuple(zero if n == 1 else i for i, n in zip(indices, operand.shape, strict=False))
    return operand.at[index].get(mode="clip")


@jax.custom_jvp
def _attend(problem: _Problem) -> tuple[jax.Array, jax.Array]:
    return problem.solve(lambda steps, _, step, state: jax.lax.fori_loop(0, steps, step, state))


@_attend.defjvp
def _differentiated(primals: Any, tangents: Any) -> Any:
    """A loop of unknown length cannot be transposed, so this one runs to the bound and skips."""

    def loop(steps: jax.Array, bound: Any, step: Any, state: Any) -> Any:
        @jax.checkpoint
        def guarded(state: Any, index: jax.Array) -> Any:
            return jax.lax.cond(index < steps, lambda: step(index, state), lambda: state), None

        return jax.lax.scan(guarded, state, jnp.arange(bound, dtype=jnp.int32))[0]

    return jax.jvp(lambda problem: problem.solve(loop), primals, tangents)
