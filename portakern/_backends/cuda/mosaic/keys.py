"""How blocks of keys and values reach shared memory: from whole arrays, or through a page table."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.cuda.mosaic import inline, vectors
from portakern._backends.cuda.mosaic.launch import Program, side_by_side
from portakern._backends.cuda.mosaic.visibility import Visits

Compute = Callable[[Callable[..., Any]], None]  # as `Program.stream` takes it
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """`size` is that of a head once padded, and `block` counts the keys of a step."""

    length: int
    heads: int
    value_size: int
    size: int
    block: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    key: Any
    value: Any
    sizes: Sizes = dataclasses.field(metadata=_STATIC)
    stages: int = dataclasses.field(metadata=_STATIC)
    cleans: bool = dataclasses.field(default=False, metadata=_STATIC)

    @classmethod
    def of(cls, key: Any, value: Any, size: int, block: int, stages: int) -> Self:
        return cls(key, value, Sizes(*value.shape[1:], size, block), stages)  # type: ignore[call-arg]

    def prepared(self, program: Program, lengths: Any, *, is_read_once: bool) -> Self:
        """Values that are read once are cleaned in the kernel: a pass over them would cost more."""
        value = self.value if is_read_once else cleaned(self.value, lengths)
        length = program.whole_blocks(self.sizes.length, self.sizes.block)
        key, value = (side_by_side(a, length, self.sizes.size) for a in (self.key, value))
        cleans = is_read_once and lengths is not None
        return dataclasses.replace(self, key=key, value=value, cleans=cleans)

    def scratch(self, program: Program, dtype: Any) -> list[Any]:
        return []

    def stream(
        self, program: Program, compute: Compute, visits: Visits, sequence: Any, head: Any
    ) -> None:
        def cleaning(loop: Any) -> None:
            def cleaned_loop(step: Any, carry: Any) -> Any:
                def cleaned_step(indices: Any, fetched: Any, carry: Any) -> Any:
                    count = visits.end_key - visits.block(indices[0]) * self.sizes.block
                    _clean(program, fetched["value"], count)
                    return step(indices, fetched, carry)

                return loop(cleaned_step, carry)

            compute(cleaned_loop)

        shape = (None, self.sizes.block, self.sizes.size)
        sources = {
            name: (getattr(self, name), shape, lambda step: (sequence, visits.block(step), head))
            for name in ("key", "value")
        }
        program.stream(
            cleaning if self.cleans else compute,
            sources,
            small=visits.sources(),
            steps=(visits.count,),
            stages=self.stages,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Paged:
    """Pages go through registers, where codes are expanded, so they may be of any size.

    `cache` has flat leaves. Other thread blocks on the multiprocessor hide the wait.
    """

    cache: Any
    table: Any
    sizes: Sizes = dataclasses.field(metadata=_STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, cache: Any, table: jax.Array, size: int, block: int) -> Self:
        _, page_size, heads, value_size = cache.values.shape
        sizes = Sizes(table.shape[1] * page_size, heads, value_size, size, block)
        table = jnp.clip(table, 0, cache.pages - 1).ravel()
        return cls(jax.tree.map(jnp.ravel, cache), table, sizes, cache.keys.shape)

    def scratch(self, program: Program, dtype: Any) -> list[Any]:
        return [program.tile((self.sizes.block, self.sizes.size), dtype)] * 2

    def stream(
        self,
        program: Program,
        compute: Compute,
        visits: Visits,
        sequence: Any,
        head: Any,
        *scratch: Any,
    ) -> None:
        tiles = dict(zip(("key", "value"), scratch, strict=True))
        shape, dtype = tiles["key"].shape, tiles["key"].dtype
        layout, page_size = _in_lines(shape, dtype), self.shape[1]

        def fill(block: Any) -> None:
            wanted = block * shape[0] + vectors.indices(shape, 0, layout)
            # A key that no row sees may hold anything.
            is_seen = (visits.first_key <= wanted) & (wanted < visits.end_key)
            position = jnp.minimum(wanted, self.sizes.length - 1)
            entry = sequence * (self.sizes.length // page_size) + lax.div(position, page_size)
            page = inline.gather(self.table, entry, layout)
            row = (page * page_size + lax.rem(position, page_size)) * self.sizes.heads + head
            found = {
                "key": self._rows(
                    self.cache.keys, self.cache.key_scales, self.shape[3], row, layout
                ),
                "value": self._rows(
                    self.cache.values, self.cache.value_scales, self.sizes.value_size, row, layout
                ),
            }
            for name, tile in tiles.items():
                tile[...] = jnp.where(is_seen, found[name], 0).astype(dtype)
            program.fence()

        def loop(step: Any, carry: Any) -> Any:
            def filled_step(index: Any, carry: Any) -> Any:
                fill(visits.block(index))
                return step((index,), tiles, carry)

            return lax.fori_loop(0, visits.count, filled_step, carry)

        compute(loop)

    def _rows(self, codes: Any, scales: Any, size: int, row: jax.Array, layout: Any) -> jax.Array:
        column = vectors.indices(row.shape, 1, layout)
        is_padded = size < row.shape[1]
        index = row * size + (lax.rem(column, size) if is_padded else column)
        values = inline.gather(codes, index, layout, in_runs=True)
        if scales is not None:
            values = values.astype(jnp.int32)
            values = vectors.from_e4m3(values << 24) if codes.dtype == jnp.uint8 else values
            values = values.astype(jnp.float32) * inline.gather(scales, row, layout)
        return jnp.where(column < size, values, 0) if is_padded else values


def cleaned(array: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Zeros past each length, where a NaN would survive a weight of 0."""
    if lengths is None:
        return array
    inside = jnp.arange(array.shape[1], dtype=jnp.int32) < lengths[:, None]
    return jnp.where(inside[:, :, None, None], array, 0)


def _clean(program: Program, values: Any, count: Any) -> None:
    """Zeros the rows from `count` on, in shared memory."""

    @pl.when(count < values.shape[0])
    def _() -> None:
        inside = vectors.indices(values.shape, 0, _in_lines(values.shape, values.dtype)) < count
        values[...] = jnp.where(inside, values[...], 0)
        program.fence()


def _in_lines(shape: tuple[int, ...], dtype: Any) -> Any:
    """The layout in which each thread has runs of 16 bytes, and neighbours fill a cache line."""
    return plgpu.Layout.SMEM_GMEM_COPY(shape, dtype, 128)
