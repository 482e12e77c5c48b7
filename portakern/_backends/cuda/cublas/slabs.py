"""Expands a weight once, a slab of columns at a time, and multiplies all the rows by each.

A slab of columns gives its part of the result whole, where a slab of rows would add to all of it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cuda.cublas import operands
from portakern._backends.cuda.cublas.operands import Operand
from portakern.extend import QuantizedArray

_MOST_EXPERTS = 8  # in one product, in which each is padded to the rows of the largest
_LEAST_HEIGHT, _MOST_HEIGHT = 16, 512


@dataclasses.dataclass(frozen=True)
class Products:
    """The products of one call.

    Attributes:
      dtype: that of the op's activations, in which the weight is expanded.
      slab: the most elements to expand at a time.
      eight_bit: whether to multiply a rounded input's levels by the weight's, where that is exact.
      group_sizes: for a weight [E, K, N], the rows that meet each expert.
    """

    dtype: Any
    slab: int
    eight_bit: bool
    group_sizes: jax.Array | None = None

    def forward(
        self, x: jax.Array, w: QuantizedArray, input_format: str | None, dtype: Any = jnp.float32
    ) -> jax.Array:
        """`x @ w` as `dtype`."""
        flat = x.reshape(-1, x.shape[-1])
        level_type = operands.level_type(w, input_format, self.dtype) if self.eight_bit else None
        if input_format and level_type is not None:
            rows = operands.input_levels(flat, input_format)
            expand = functools.partial(operands.weight_levels, dtype=level_type)
        else:
            rows = operands.input_values(flat, w, input_format, self.dtype)
            expand = functools.partial(operands.weight_values, dtype=self.dtype)
        parts: list[jax.Array] = []
        for tiles in self._spans(w):
            # XLA may then neither expand every slab first, nor keep one for a later call.
            w, rows, parts = jax.lax.optimization_barrier((w, rows, parts))
            parts.append(self._part(rows, w, tiles, expand, dtype, transposed=False))
        return jnp.concatenate(parts, -1).reshape(*x.shape[:-1], w.shape[-1])

    def backward(self, y: jax.Array, w: QuantizedArray, dtype: Any = jnp.float32) -> jax.Array:
        """`y @ w.T` as `dtype`. No gradient is rounded to 8 bits."""
        rows = operands.input_values(y.reshape(-1, y.shape[-1]), w, None, self.dtype)
        expand = functools.partial(operands.weight_values, dtype=self.dtype)
        spans, width, total = self._spans(w), w.codes.shape[-1], None
        wide = jnp.float32 if len(spans) > 1 else dtype
        for tiles in spans:
            w, rows, total = jax.lax.optimization_barrier((w, rows, total))
            columns = Operand(rows.values[:, tiles.start * width : tiles.stop * width], rows.scales)
            part = self._part(columns, w, tiles, expand, wide, transposed=True)
            total = part if total is None else total + part
        assert total is not None
        return total.astype(dtype).reshape(*y.shape[:-1], w.shape[-2])

    def _spans(self, w: QuantizedArray) -> list[slice]:
        """Runs of whole tiles of columns, as even as they can be."""
        tiles, _, width = w.codes.shape[-3:]
        count = math.ceil(tiles / max(self.slab // (w.shape[-2] * width), 1))
        return [slice(tiles * i // count, tiles * (i + 1) // count) for i in range(count)]

    def _part(
        self,
        rows: Operand,
        w: QuantizedArray,
        tiles: slice,
        expand: Callable[[QuantizedArray], Operand],
        dtype: Any,
        transposed: bool,
    ) -> jax.Array:
        def multiplier(w: QuantizedArray) -> Callable[[Operand], jax.Array]:
            part = _columns(w, tiles)
            if self.group_sizes is not None:
                # A vector has one layout. XLA would else transpose every expert before the loop.
                codes = jax.lax.optimization_barrier(part.codes.ravel())
                part = dataclasses.replace(part, codes=codes.reshape(part.codes.shape))
            # Fused into the product, the expansion would be repeated for each tile of rows.
            slab = jax.lax.optimization_barrier(expand(part))
            return functools.partial(operands.multiply, w=slab, dtype=dtype, transposed=transposed)

        if self.group_sizes is None:
            return multiplier(w)(rows)
        experts, *shape = jax.eval_shape(lambda w: _columns(w, tiles), w).shape
        most = min(max(self.slab // math.prod(shape), 1), _MOST_EXPERTS)
        together = max(count for count in range(1, most + 1) if experts % count == 0)
        out = jnp.zeros((len(rows.values), shape[not transposed]), dtype)
        return _grouped(out, rows, w, self.group_sizes, together, multiplier)


def _columns(w: QuantizedArray, tiles: slice) -> QuantizedArray:
    part = jax.tree.map(lambda leaf: leaf[..., tiles, :, :], w)
    is_last = tiles.stop == w.codes.shape[-3]
    return dataclasses.replace(part, padding=(w.padding[0], w.padding[1] * is_last))


def _grouped(
    out: jax.Array,
    rows: Operand,
    w: QuantizedArray,
    sizes: jax.Array,
    together: int,
    multiplier: Callable[[QuantizedArray], Callable[[Operand], jax.Array]],
) -> jax.Array:
    """Expands a few experts at a time, and gives them their rows in tiles of one height."""
    count = len(out)
    height = 1 << (math.ceil(count / len(sizes)) - 1).bit_length()
    height = min(max(height, _LEAST_HEIGHT), _MOST_HEIGHT)
    starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes
    nowhere = count + jnp.arange(together * height, dtype=jnp.int32).reshape(together, height)

    def experts(index: jax.Array, out: jax.Array) -> jax.Array:
        some, their_starts, their_sizes = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, index * together, together),
            (w, starts[:, None], sizes[:, None]),
        )
        multiply = multiplier(some)

        def tile(index: jax.Array, out: jax.Array) -> jax.Array:
            places = index * height + jnp.arange(height, dtype=jnp.int32)
            numbers = jnp.where(places < their_sizes, their_starts + places, nowhere)
            taken = jax.tree.map(lambda leaf: jnp.take(leaf, numbers, 0, mode="clip"), rows)
            return out.at[numbers].set(multiply(taken), mode="drop", unique_indices=True)

        return jax.lax.fori_loop(jnp.int32(0), -(-their_sizes.max() // height), tile, out)

    return jax.lax.fori_loop(0, len(sizes) // together, experts, out)
