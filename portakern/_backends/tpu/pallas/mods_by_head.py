"""How the mods' operands reach the kernels for many queries, and how their gradients come back.

A block of rows is then one head's. As in `attention_layout.py`, a block of logits is [keys, rows].
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from portakern._backends.blockwise import block_mask
from portakern._backends.blockwise.elementwise import held_as
from portakern._backends.blockwise.mods import MASK, SCORE, leading_shape
from portakern._backends.blockwise.sizes import count, pad_to, round_up
from portakern._backends.tpu.chips import LANES
from portakern._backends.tpu.pallas import diagonals
from portakern._backends.tpu.pallas.launch import Blocked
from portakern._backends.tpu.pallas.logits import Block
from portakern._backends.tpu.pallas.vectors import chunk_at, for_each
from portakern._backends.tpu.problem import Blocks, Problem
from portakern._backends.tpu.reads import STATES_PER_WORD, Varies, reads_of
from portakern.extend import Mod

_ALONG_KEYS = Varies.COLUMN, Varies.PAIR


class Place(NamedTuple):
    """Where a block of rows is. `queries` counts the blocks of its head."""

    batch: Any
    head: Any
    queries: Any

    def among(self, shape: Sequence[int]) -> tuple[Any, Any]:
        """The batch and the head, in an array that may broadcast along them."""
        return self.batch if shape[0] > 1 else 0, self.head if shape[1] > 1 else 0


class Keys(NamedTuple):
    """A block of keys: its number in the sequence, and its slice of the span that is held."""

    number: Any
    held: Any


@dataclasses.dataclass(frozen=True)
class ModsByHead:
    problem: Problem
    blocks: Blocks

    @property
    def query_blocks(self) -> int:
        return count(self.problem.query.shape[1], self.blocks.rows)

    @property
    def _keys(self) -> int:
        return round_up(self.problem.key.shape[1], self.blocks.span)

    def place(self, batch: Any, key_head: Any, row_block: Any) -> Place:
        head = key_head * self.problem.group + jax.lax.div(row_block, self.query_blocks)
        return Place(batch, head, jax.lax.rem(row_block, self.query_blocks))

    def inputs(self, span_at: Callable[..., Any]) -> dict[str, list[Blocked]]:
        """Each mod's reads. `span_at` is an index map that gives the span of keys."""

        def blocked(mod: Mod, kind: Varies, operand: jax.Array) -> Blocked:
            dtype = held_as(operand.dtype)
            if kind is Varies.PAIR and operand.dtype in (jnp.bool_, jnp.bfloat16):
                dtype = jnp.dtype(jnp.int8 if operand.dtype == jnp.bool_ else jnp.bfloat16)
            laid = self._laid_out(mod, kind, operand.astype(dtype))
            return self._blocked(kind, laid, span_at)

        mods = self.problem.mods.items()
        return {name: [blocked(mod, *read) for read in reads_of(mod)] for name, mod in mods}

    def block(self, refs: Mapping[str, Sequence[Any]], place: Any, keys: Keys) -> Block:
        """In a kernel. `refs` are those of `inputs`."""

        def value(kind: Varies, ref: Any) -> jax.Array:
            if kind is not Varies.DIAGONAL:
                return ref[keys.held] if kind in _ALONG_KEYS else ref[...]
            shape = diagonals.VECTOR_ROWS, LANES
            window = [jnp.broadcast_to(ref[row], shape) for row in self._window(place, keys)]
            return diagonals.spread(jnp.concatenate(window, 1), self.blocks.keys)

        def read(name: str) -> list[jax.Array]:
            kinds = (kind for kind, _ in reads_of(self.problem.mods[name]))
            return list(map(value, kinds, refs[name]))

        return Block(self.problem.mods, read)

    def _laid_out(self, mod: Mod, kind: Varies, operand: jax.Array) -> jax.Array:
        """[B, N, keys, queries], padded. A table is reversed, and folded into rows of `LANES`."""
        queries = self.query_blocks * self.blocks.rows
        if kind is Varies.DIAGONAL:
            first = diagonals.first_index(mod)[:, 0] - (queries - 1)
            strip = diagonals.strip(operand, first, self._keys + queries)
            return strip[..., ::-1].reshape(*strip.shape[:2], -1, LANES)
        laid = jnp.swapaxes(operand, 2, 3)
        if kind in _ALONG_KEYS:
            laid = pad_to(laid, 2, self._keys, mode="edge")
        return laid if kind is Varies.COLUMN else pad_to(laid, 3, queries, mode="edge")

    def _blocked(self, kind: Varies, array: Any, span_at: Callable[..., Any]) -> Blocked:
        by_keys, by_rows = kind in _ALONG_KEYS, kind in (Varies.ROW, Varies.PAIR)

        def index(*step: Any) -> tuple[Any, ...]:
            place = self.place(*step[:3])
            inner = span_at(*step) if by_keys else 0, place.queries if by_rows else 0
            return *place.among(array.shape), *inner

        height = self.blocks.span if by_keys else array.shape[2]
        width = self.blocks.rows if by_rows else array.shape[3]
        return array, pl.BlockSpec((None, None, height, width), index)

    def _window(self, place: Place, keys: Keys) -> list[Any]:
        """The rows of a folded table that a block reads."""
        rows, size = self.blocks.rows // LANES, self.blocks.keys // LANES
        first = self._keys // LANES + place.queries * rows - (keys.number + 1) * size
        return [pl.ds(first + i, 1) for i in range(size + rows)]


@dataclasses.dataclass(frozen=True)
class Skips:
    """What `mask_mod` shows, as scalars that begin at `offset` in a kernel's schedule.

    Each block of rows has the span to fetch in place of each span, and then the states of the
    blocks of keys, packed.
    """

    mods: ModsByHead
    offset: int

    @property
    def _spans(self) -> int:
        return self.mods._keys // self.mods.blocks.span

    def table(self) -> jax.Array:
        problem, blocks = self.mods.problem, self.mods.blocks
        shape = problem.query.shape[1], problem.key.shape[1]
        states = block_mask.states(problem.mods[MASK], shape, (blocks.rows, blocks.keys))
        states = pad_to(states, 3, per_span := blocks.span // blocks.keys)
        spans = block_mask.next_shown(block_mask.any_in_blocks(states > 0, per_span))
        fields = pad_to(states, 3, STATES_PER_WORD).reshape(*spans.shape[:3], -1, STATES_PER_WORD)
        shifts = 2 * jax.lax.broadcasted_iota(jnp.int32, fields.shape, 4)
        return jnp.concatenate([spans, (fields << shifts).sum(4, dtype=jnp.int32)], 3).ravel()

    def span(self, schedule: Any, place: Place, span: Any) -> Any:
        return schedule[self._entry(place) + span]

    def state(self, schedule: Any, place: Place, block: Any) -> Any:
        word = schedule[self._entry(place) + self._spans + jax.lax.div(block, STATES_PER_WORD)]
        return (word >> 2 * jax.lax.rem(block, STATES_PER_WORD)) & 3

    def _entry(self, place: Place) -> Any:
        shape = leading_shape(self.mods.problem.mods[MASK])
        batch, head = place.among(shape)
        words = count(self.mods._keys // self.mods.blocks.keys, STATES_PER_WORD)
        rows = (batch * shape[1] + head) * self.mods.query_blocks + place.queries
        return self.offset + rows * (self._spans + words)


@dataclasses.dataclass(frozen=True)
class Gradients:
    """Those of `score_mod`'s `reads`. A kernel gives each head's terms for one span of keys."""

    mods: ModsByHead
    reads: Sequence[int]

    @property
    def _wanted(self) -> list[tuple[Varies, jax.Array]]:
        return [reads_of(self.mods.problem.mods[SCORE])[read] for read in self.reads]

    def _lay_out(self, kind: Varies, operand: jax.Array) -> jax.Array:
        return self.mods._laid_out(self.mods.problem.mods[SCORE], kind, operand)

    def zeros(self) -> list[jax.Array]:
        """The totals over all spans, laid out as the operands are."""
        return [jnp.zeros(self._lay_out(*read).shape, jnp.float32) for read in self._wanted]

    def outputs(self) -> list[Blocked]:
        batch, _, heads, _ = self.mods.problem.query.shape

        def output(kind: Varies, operand: jax.Array) -> Blocked:
            *_, height, width = self._lay_out(kind, operand).shape
            height = self.mods.blocks.span if kind in _ALONG_KEYS else height
            terms = jax.ShapeDtypeStruct((batch, heads, height, width), jnp.float32)
            return self.mods._blocked(kind, terms, lambda *_: 0)

        return [output(*read) for read in self._wanted]

    def clear(self, refs: Sequence[Any], place: Any) -> None:
        """In a kernel, before a block of rows. All of a head's add to some of the outputs."""
        size = self.mods.blocks.keys

        def clear_keys(ref: Any, block: Any) -> None:
            ref[chunk_at(block, size)] = jnp.zeros((size, ref.shape[1]), ref.dtype)

        def clear_all(kind: Varies, ref: Any) -> None:
            if kind in _ALONG_KEYS:
                for_each(ref.shape[0] // size, functools.partial(clear_keys, ref))
            else:
                ref[...] = jnp.zeros_like(ref)

        for (kind, _), ref in zip(self._wanted, refs, strict=True):
            is_new = kind in (Varies.ROW, Varies.PAIR) or place.queries == 0
            pl.when(is_new)(functools.partial(clear_all, kind, ref))

    def add(self, refs: Sequence[Any], place: Any, keys: Keys, terms: Sequence[jax.Array]) -> None:
        """In a kernel. `terms` are the gradients of the values that a block read."""
        for (kind, _), ref, term in zip(self._wanted, refs, terms, strict=True):
            if kind is Varies.ROW:
                ref[...] += term.sum(0, keepdims=True)
            elif kind is Varies.COLUMN:
                ref[keys.held] += term.sum(1, keepdims=True)
            elif kind is Varies.PAIR:
                ref[keys.held] = term
            else:
                window = diagonals.summed(term)
                for i, row in enumerate(self.mods._window(place, keys)):
                    ref[row] += window[:, i * LANES : (i + 1) * LANES]

    def with_span(self, totals: Sequence[Any], terms: Sequence[Any], span: Any) -> list[jax.Array]:
        """Adds a kernel's results to the totals."""

        def added(read: tuple[Varies, Any], total: jax.Array, term: jax.Array) -> jax.Array:
            term = term.sum([axis for axis in (0, 1) if total.shape[axis] == 1], keepdims=True)
            if read[0] not in _ALONG_KEYS:
                return total + term
            return jax.lax.dynamic_update_slice_in_dim(total, term, span * term.shape[2], 2)

        return list(map(added, self._wanted, totals, terms))

    def of_operands(self, totals: Sequence[jax.Array]) -> tuple[jax.Array, ...] | None:
        if (mod := self.mods.problem.score_mod) is None:
            return None
        found = list(map(jnp.zeros_like, mod.operands))
        for read, (kind, operand), total in zip(self.reads, self._wanted, totals, strict=True):
            lay_out = functools.partial(self._lay_out, kind)
            (gradient,) = jax.vjp(lay_out, operand.astype(jnp.float32))[1](total)
            found[mod.reads[read].operand] += gradient.astype(operand.dtype)
        return tuple(found)
