"""Brings a stack of weights into VMEM a block at a time, and expands quantized ones there."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.blockwise.sizes import count
from portakern._backends.tpu.chips import LANES
from portakern._backends.tpu.pallas.launch import Blocked
from portakern._backends.tpu.pallas.vectors import chunk_at, dot, trimmed
from portakern._backends.tpu.weights import Blocks, run_of
from portakern.extend import FORMATS, Integers, Minifloats, QuantizedArray, untile

_FLOAT16 = Minifloats(5, 10, 65504.0)  # a TPU cannot load these, but can load their bits
_GROUPED = ("scales", "zero_points", "offsets")


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads weights [E, K, N].

    Attributes:
      dtype: of what they are multiplied by.
      flipped: a float weight is stored as [E, N, K].
      interleaved: 4-bit rows are left in the order of their bits; see `interleave`.
    """

    w: Any
    blocks: Blocks
    dtype: Any
    flipped: bool = False
    interleaved: bool = False

    @property
    def depth(self) -> int:
        return self.w.shape[2 if self.flipped else 1]

    @property
    def columns(self) -> int:
        return self.w.shape[1 if self.flipped else 2]

    @property
    def steps(self) -> tuple[int, int]:
        """How many blocks there are, down and across."""
        return count(self.depth, self.blocks.depth), count(self.columns, self.blocks.columns)

    @property
    def chunks(self) -> int:
        return self.blocks.columns // self.blocks.chunk

    def inputs(self, locate: Callable[..., tuple[Any, Any, Any]]) -> dict[str, Blocked]:
        """`locate` takes a grid step to its weight, and its block down and across."""
        w, blocks = self.w, self.blocks
        if not isinstance(w, QuantizedArray):
            return {"values": (w, self.spec(locate))}

        def blocked(leaf: jax.Array, rows: int) -> Blocked:
            def index(*step: Any) -> tuple[Any, ...]:
                weight, down, across = locate(*step)
                return weight, across, down if rows > 1 else 0, 0

            shape = (None, blocks.columns // LANES, rows, LANES)
            return _in_whole_lanes(leaf), pl.BlockSpec(shape, index)

        found = {"codes": blocked(w.codes, blocks.depth * FORMATS[w.format].bits // 32)}
        run = run_of(w)
        for name in (*_GROUPED, "outer_scales"):
            if (leaf := getattr(w, name)) is None:
                continue
            if leaf.dtype == jnp.float16:
                leaf = jax.lax.bitcast_convert_type(leaf, jnp.int16)
            if run and name in _GROUPED:
                found[name] = blocked(jnp.repeat(leaf, w.group_size // run, 2), blocks.depth // run)
            else:
                found[name] = blocked(leaf[:, :, :1], 1)
        return found

    def spec(self, locate: Callable[..., tuple[Any, Any, Any]]) -> pl.BlockSpec:
        """For a float weight, or its gradient."""
        order = -1 if self.flipped else 1

        def index(*step: Any) -> tuple[Any, ...]:
            weight, *block = locate(*step)
            return weight, *block[::order]

        return pl.BlockSpec((None, *(self.blocks.depth, self.blocks.columns)[::order]), index)

    def where(self, chunk: Any) -> tuple[Any, Any]:
        """A chunk's index in a block of `spec`."""
        columns = chunk_at(chunk, self.blocks.chunk)
        return (columns, slice(None)) if self.flipped else (slice(None), columns)

    def times(self, x: jax.Array, refs: Any, down: Any, across: Any, chunk: Any) -> jax.Array:
        """[rows, depth] by a chunk of the block. `x` must be 0 past K."""
        return dot(x, self._load(refs, down, across, chunk, False), (1, int(self.flipped)))

    def times_transposed(self, y: jax.Array, refs: Any, down: Any, across: Any, chunk: Any) -> Any:
        """[rows, chunk] by the transpose of a chunk of the block. `y` must be 0 past N."""
        return dot(y, self._load(refs, down, across, chunk, True), (1, int(not self.flipped)))

    def _load(self, refs: Any, down: Any, across: Any, chunk: Any, transposed: bool) -> jax.Array:
        """What lies past the end of the axis that is summed over comes out finite."""
        blocks = self.blocks
        if isinstance(self.w, QuantizedArray):
            tiles = blocks.chunk // LANES
            parts = [self._tile(refs, down, across, chunk * tiles + i) for i in range(tiles)]
            return jnp.concatenate(parts, 1)
        values = refs["values"][self.where(chunk)]
        if transposed:
            start = across * blocks.columns + chunk * blocks.chunk
            return trimmed(values, int(not self.flipped), start, self.columns, blocks.columns)
        return trimmed(values, int(self.flipped), down * blocks.depth, self.depth, blocks.depth)

    def _tile(self, refs: Any, down: Any, across: Any, tile: Any) -> jax.Array:
        row, run, blocks = FORMATS[self.w.format], run_of(self.w), self.blocks
        # Levels are exact in bfloat16, so a product there rounds just as one in float32 would.
        is_narrow = self.dtype == refs["scales"].dtype == jnp.bfloat16 and len(refs) == 2
        is_narrow &= isinstance(row.numbers, Integers) and run != 8
        dtype = jnp.bfloat16 if is_narrow else jnp.float32

        def factor(name: str) -> jax.Array:
            leaf = refs[name][tile]
            if leaf.dtype == jnp.int16:
                leaf = _FLOAT16.decode(leaf.astype(jnp.int32) & 0xFFFF)
            leaf = row.decode_scales(leaf)
            if self.columns % blocks.columns:
                start = across * blocks.columns + tile * LANES
                leaf = trimmed(leaf, 1, start, self.columns, blocks.columns)
            if run and name in _GROUPED:
                runs = blocks.depth // run
                leaf = trimmed(leaf, 0, down * runs, count(self.depth, run), runs)
            return leaf

        def spread(leaf: jax.Array) -> jax.Array:
            if run is None:
                return leaf.astype(dtype)
            wide = jnp.broadcast_to(leaf[:, None], (len(leaf), run, LANES))
            return wide.reshape(blocks.depth, LANES).astype(dtype)

        values = self._levels(refs["codes"][tile], dtype)
        if "zero_points" in refs:
            values -= spread(factor("zero_points"))
        scales = factor("scales")
        values *= spread(scales * factor("outer_scales") if "outer_scales" in refs else scales)
        if "offsets" in refs:
            values += spread(factor("offsets"))
        return values.astype(self.dtype)

    def _levels(self, words: jax.Array, dtype: Any) -> jax.Array:
        numbers = FORMATS[self.w.format].numbers
        # A TPU packs consecutive rows into a word just as the layout does, so these casts are free.
        narrow, signs = (jnp.int4, 0x88888888) if numbers.bits == 4 else (jnp.int8, 0x80808080)
        if numbers.bits == 4 and not self.interleaved:
            words = _swap_bits(_swap_bits(words, 0x00F000F0, 4), 0x0000FF00, 8)
        if isinstance(numbers, Integers):
            return pltpu.bitcast(words ^ jnp.uint32(signs), narrow).astype(dtype)
        codes = pltpu.bitcast(words, narrow).astype(jnp.int32) & (1 << numbers.bits) - 1
        return numbers.decode(codes)


def interleave(x: jax.Array) -> jax.Array:
    """Orders each 8 columns as a word's 4-bit codes are: 0, 4, 1, 5, 2, 6, 3, 7.

    For a few rows, that is cheaper than putting the weight in order.
    """
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % 8)))
    return x.reshape(len(x), -1, 2, 4).mT.reshape(x.shape)


def _swap_bits(words: jax.Array, mask: int, distance: int) -> jax.Array:
    """Swaps the bits under `mask` with those `distance` above them."""
    different = (words ^ (words >> distance)) & jnp.uint32(mask)
    return words ^ different ^ (different << distance)


def _in_whole_lanes(leaf: jax.Array) -> jax.Array:
    """Joins tiles that are narrower than a vector. It copies the leaf, still packed."""
    if leaf.shape[-1] == LANES:
        return leaf
    flat = untile(leaf)
    flat = jnp.pad(flat, ((0, 0), (0, 0), (0, -flat.shape[2] % LANES)))
    return flat.reshape(*flat.shape[:2], -1, LANES).swapaxes(1, 2)
