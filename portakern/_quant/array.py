"""The pytree that holds a quantized weight."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._quant import layout
from portakern._quant.formats import FORMATS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray:
    """A weight of shape [..., K, N], with a scale for each group of rows in each column.

    Make one with `quantize`. The shape follows the leaves, so that it stays right when `vmap`,
    `scan` or `shard_map` slices them.

    Attributes:
      codes: uint32 [..., tiles, words, tile width].
      scales: [..., tiles, groups, tile width].
      format: the number format's name.
      group_size: the rows that share a scale. The last group may be shorter.
      padding: the rows and the columns that are stored beyond K and N.
    """

    codes: Any
    scales: Any
    format: str = dataclasses.field(metadata={"static": True})
    group_size: int = dataclasses.field(metadata={"static": True})
    padding: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, tiles, _, width = self.codes.shape
        return (*leading, self._stored_rows - self.padding[0], tiles * width - self.padding[1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    def dequantize(self, dtype: Any = jnp.float32) -> jax.Array:
        """The values as an array. They are exact in float32."""
        return _dequantize(self, jnp.dtype(dtype))

    def __repr__(self) -> str:
        shape = list(self.shape) if getattr(self.codes, "ndim", 0) >= 3 else "[?]"
        return f"QuantizedArray({self.format}{shape}, group_size={self.group_size})"

    @property
    def _stored_rows(self) -> int:
        return self.codes.shape[-2] * 32 // FORMATS[self.format].bits

    def _leaf_axes(self, axes: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        """Carries the names of the dimensions [..., K, N] over to each leaf."""
        *leading, rows, columns = axes
        # The rows can be cut only between whole groups of whole blocks.
        uneven = self.group_size % layout.ROW_BLOCK or self.shape[-2] % self.group_size
        return [(*leading, None if self.padding[1] else columns, None if uneven else rows, None)] * 2

    def _rows(self, start: Any, count: int) -> jax.Array:
        """`count` stored rows from `start`, both in whole blocks, as float32 [..., count, N]."""
        return layout.untile(self._tile_rows(start, count))[..., : self.shape[-1]]

    def _tile_rows(self, start: Any, count: int) -> jax.Array:
        row = FORMATS[self.format]
        per_word = 32 // row.bits
        words = jax.lax.dynamic_slice_in_dim(self.codes, start // per_word, count // per_word, -2)
        levels = (layout.unpack(words, row.bits) - row.zero_code).astype(jnp.float32)
        # The longest run of rows that never straddles two groups.
        run = math.gcd(self.group_size, layout.ROW_BLOCK)
        groups = (start + run * jnp.arange(count // run)) // self.group_size
        scales = jnp.take(self.scales, groups, axis=-2, mode="clip").astype(jnp.float32)
        runs = levels.reshape(*scales.shape[:-1], run, scales.shape[-1])
        return (runs * scales[..., None, :]).reshape(levels.shape)

    def _columns(self, indices: Any) -> jax.Array:
        """Columns of a [K, N] weight as float32 [*indices.shape, K], reading no others."""
        tiles, lanes = jnp.divmod(indices, self.codes.shape[-1])
        picked = jax.tree.map(lambda leaf: leaf[tiles, :, lanes][..., None], self)
        return picked._tile_rows(0, self._stored_rows)[..., : self.shape[0], 0]


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(weight: QuantizedArray, dtype: Any) -> jax.Array:
    return weight._rows(0, weight._stored_rows)[..., : weight.shape[-2], :].astype(dtype)
