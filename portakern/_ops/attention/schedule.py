"""Which queries meet which keys on each shard of a sequence, and when.

Where the same mesh axes split the queries and the keys, the keys go round a ring, one hop a step.
Under a causal mask, late queries see more keys than early ones. So each shard first swaps the
second half of its part with the shard opposite. Of the 2n chunks, it then holds chunk r and chunk
2n - 1 - r for some rank r, and has the same work as every other shard at every step.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.rules.splits import Split


@dataclasses.dataclass(frozen=True)
class Chunk:
    """`size` positions, from `offset` in a shard's arrays and from `start` in the sequence."""

    offset: Any
    start: Any
    size: int


@dataclasses.dataclass(frozen=True)
class Pair:
    """The work of one call of a kernel.

    Attributes:
      number: its place among the shard's pairs.
      aligned: the queries and the keys are known to have the same positions.
      earlier: every key is known to come before every query.
    """

    number: Any
    rows: Chunk
    columns: Chunk
    aligned: bool = False
    earlier: bool = False


@dataclasses.dataclass(frozen=True)
class Side:
    """The queries or the keys, of which each shard has `length`, as two chunks if `halved`."""

    split: Split
    length: int
    halved: bool

    def rank(self, shard: Any) -> Any:
        return jnp.minimum(2 * shard, 2 * self.split.count - 1 - 2 * shard)

    def chunk(self, shard: Any, part: Any) -> Chunk:
        if not self.halved:
            return Chunk(0, shard * self.length, self.length)
        half, rank = self.length // 2, self.rank(shard)
        number = jnp.where(part == 0, rank, 2 * self.split.count - 1 - rank)
        return Chunk(part * half, number * half, half)

    def arranged(self, array: jax.Array, axis: int) -> jax.Array:
        """A shard's own part of the sequence, turned into its chunks."""
        if not self.halved:
            return array
        first, second = jnp.split(array, 2, axis)
        return jnp.concatenate(self._in_order(first, self._swapped(second)), axis)

    def restored(self, array: jax.Array, axis: int) -> jax.Array:
        if not self.halved:
            return array
        first, second = self._in_order(*jnp.split(array, 2, axis))
        return jnp.concatenate([first, self._swapped(second)], axis)

    def _swapped(self, half: jax.Array) -> jax.Array:
        return self.split.send(half, lambda shard: -1 - shard)

    def _in_order(self, own: jax.Array, other: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_early = 2 * self.split.index() < self.split.count
        return jnp.where(is_early, own, other), jnp.where(is_early, other, own)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """At each of the `hops`, a shard has the keys of the shard that is so many places before it."""

    queries: Side
    keys: Side
    hops: range
    # Query i and key i have the same position.
    is_square: bool

    @classmethod
    def of(cls, queries: Split, keys: Split, arguments: Mapping[str, Any]) -> "Schedule":
        """`arguments` are one shard's."""
        rows, columns = arguments["query"].shape[1], arguments["key"].shape[1]
        is_ring, window = queries == keys, arguments["local_window_size"]
        is_square = is_ring and rows == columns and isinstance(arguments["query_offset"], int)
        hops = range(keys.count if is_ring else 1)
        balances = arguments["is_causal"] and queries.count > 1
        if window and is_square and isinstance(rows, int):
            left, right = window[0], 0 if arguments["is_causal"] else window[1]
            near = range(min(-right // rows, 0), max(-(-left // rows), 0) + 1)
            if len(near) < len(hops):
                hops, balances = near, False
        sizes = (rows, columns) if is_ring else (rows,)
        halved = balances and all(isinstance(size, int) and size % 2 == 0 for size in sizes)
        return cls(
            Side(queries, rows, halved), Side(keys, columns, halved and is_ring), hops, is_square
        )

    @property
    def is_ring(self) -> bool:
        return self.queries.split == self.keys.split

    @property
    def is_partial(self) -> bool:
        """Whether other shards see the same queries against other keys."""
        return not self.is_ring and self.keys.split.count > 1

    @property
    def most_pairs(self) -> int:
        return 4 * len(self.hops)

    def pairs(self, hop: Any, query_shard: Any, key_shard: Any) -> list[Pair]:
        """`hop` is a Python integer at the first step, and is traced at the later ones."""
        source = (key_shard - hop) % self.keys.split.count
        parts: Any
        if not (self.is_square and self.keys.halved):
            halves = (range(1 + side.halved) for side in (self.queries, self.keys))
            parts = [(row, column, {}) for row, column in itertools.product(*halves)]
        elif isinstance(hop, int):
            parts = [(0, 0, {"aligned": True}), (1, 1, {"aligned": True})]
            parts += [(1, 0, {"earlier": True})]
        else:
            # Of the other two, one is hidden whole, and so is the early queries by the late keys.
            both = (self.keys.rank(source) > self.queries.rank(query_shard)).astype(jnp.int32)
            parts = [(1, 0, {"earlier": True}), (both, both, {"earlier": True})]
        return [
            Pair(
                4 * (hop - self.hops.start) + i,
                self.queries.chunk(query_shard, row),
                self.keys.chunk(source, column),
                **known,
            )
            for i, (row, column, known) in enumerate(parts)
        ]

    def go_round(
        self, visit: Callable[..., Any], keys: Any, staying: Any, travelling: Any
    ) -> tuple[Any, Any]:
        """Updates two states with `visit(pair, keys, staying, travelling)`, for every pair.

        The second state goes round with the keys, and ends on the shard that owns them.
        """
        shards = self.queries.split.index(), self.keys.split.index()

        def onward(arrays: Any, places: int = 1) -> Any:
            return self.keys.split.send(arrays, lambda shard: shard + places)

        def work(hop: Any, keys: Any, *states: Any) -> Any:
            for pair in self.pairs(hop, *shards):
                states = visit(pair, keys, *states)
            return states

        def step(hop: Any, carried: Any) -> Any:
            keys, staying, travelling = carried
            # The next keys do not wait for this step's work, so they can travel during it.
            return onward(keys), *work(hop, keys, staying, onward(travelling))

        first, last = self.hops[0], self.hops[-1]
        keys = onward(keys, first)
        states = work(first, keys, staying, travelling)
        if last > first:
            bounds = jnp.int32(first + 1), jnp.int32(last + 1)
            _, *states = jax.lax.fori_loop(*bounds, step, (onward(keys), *states))
        return states[0], onward(states[1], -last)
