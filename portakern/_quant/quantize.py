"""Rounds a float weight to a format."""

import dataclasses
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._quant import formats, hadamard, layout
from portakern._quant.array import QuantizedArray
from portakern._quant.formats import Format
from portakern._quant.gradient import without_gradient
from portakern._quant.scales import Groups

_NAMED_GROUPS = {"channel": (sys.maxsize, 1), "tensor": (sys.maxsize, sys.maxsize)}
_FITS = {None: Groups.symmetric, "integer": Groups.with_zero_points, "float": Groups.with_offsets}


def quantize(
    w: Any,
    format: str,
    *,
    group_size: int | tuple[int, int] | str | None = None,
    zero_point: str | None = None,
    second_level: bool = False,
    rotation: int | None = None,
) -> QuantizedArray:
    """Quantizes a weight, with one scale for each group of rows in each column.

    >>> pk.quantize(jnp.ones((64, 16)), "int4").nbytes
    576

    Args:
      w: floats [..., K, N], of any size.
      format: "int1" to "int8", "fp8_e4m3" ("fp8"), "fp8_e5m2", "fp6_e2m3" ("fp6"), "fp6_e3m2",
        "fp4_e2m1" ("fp4"), "mxfp4", "mxfp8", "nvfp4" or "nf4".
      group_size: the rows that share a scale; None is the format's own size. A pair is a block of
        rows by columns. "channel" gives one scale a column, and "tensor" one a matrix.
      zero_point: for the integer formats. None is symmetric, "integer" keeps zero exact, and
        "float" adds any offset to each group.
      second_level: stores each scale as an e4m3 byte, under one float32 for the matrix. "nvfp4"
        always does.
      rotation: a block size for `hadamard`, which spreads outliers along K before rounding. The ops
        rotate their input to match, and `dequantize` undoes it.

    Returns:
      A pytree with `.dequantize()`, `.shape` and `.nbytes`, on the device of `w`.

    Raises:
      ValueError: if `w` holds NaN or infinity. Under `jit`, that group's values are not finite.
      TypeError: if a derivative in `w` is taken through the result.
    """
    recipe = Recipe.of(format, group_size, zero_point, second_level, rotation)
    if isinstance(w, QuantizedArray):
        raise ValueError(f"w is already quantized, as {w}. Pass w.dequantize() to round it again.")
    w = w if isinstance(w, jax.Array) else np.asarray(w)
    if w.ndim < 2 or not jnp.issubdtype(w.dtype, jnp.floating):
        raise ValueError(f"w must be floats of shape [..., K, N], got {w.dtype}{list(w.shape)}.")
    quantized, finite = quantize_unchecked(w, recipe)
    if not isinstance(finite, jax.core.Tracer) and not finite:
        raise ValueError("w holds NaN or infinity, which cannot be quantized.")
    return quantized


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The checked arguments of `quantize`."""

    row: Format
    block: tuple[int, int]
    zero_point: str | None
    second_level: bool
    rotation: int | None

    @classmethod
    def of(
        cls,
        format: Any,
        group_size: Any = None,
        zero_point: Any = None,
        second_level: Any = False,
        rotation: Any = None,
    ) -> "Recipe":
        row = formats.lookup(format)
        if not isinstance(zero_point, str | None) or zero_point not in _FITS:
            raise ValueError(f"zero_point must be None, 'integer' or 'float', got {zero_point!r}.")
        if zero_point is not None and not row.is_integer:
            raise ValueError(f"zero_point needs one of int1 to int8, but format is {format!r}.")
        if not isinstance(second_level, bool):
            raise ValueError(f"second_level must be True or False, got {second_level!r}.")
        if second_level and row.power_scales:
            raise ValueError(f"second_level does not go with {format}'s power-of-two scales.")
        if rotation is not None:
            rotation = hadamard.check_block_size("rotation", rotation, 0, "")
        block = _block(row.group_size if group_size is None else group_size)
        return cls(row, block, zero_point, second_level or row.second_level, rotation)


def _block(group_size: Any) -> tuple[int, int]:
    if isinstance(group_size, str) and group_size in _NAMED_GROUPS:
        return _NAMED_GROUPS[group_size]
    sizes = group_size if isinstance(group_size, tuple | list) else (group_size, 1)
    if len(sizes) != 2 or not all(
        isinstance(size, int | np.integer) and not isinstance(size, bool) and size > 0
        for size in sizes
    ):
        raise ValueError(
            "group_size must be a positive integer, a pair of them, 'channel', 'tensor' or None, "
            f"got {group_size!r}."
        )
    return int(sizes[0]), int(sizes[1])


@functools.partial(jax.jit, static_argnames=("recipe", "transposed"))
def quantize_unchecked(
    w: Any, recipe: Recipe, transposed: bool = False, importance: jax.Array | None = None
) -> tuple[QuantizedArray, jax.Array]:
    """Also says whether all of `w` was finite. With `transposed`, `w` is [..., N, K].

    `importance` [K] weighs each stored row's squared error where a scale is searched for.
    """
    w = without_gradient(w, not recipe.row.power_scales)
    rows, columns = w.shape[:-3:-1] if transposed else w.shape[-2:]
    if recipe.rotation is not None:
        hadamard.check_block_size("rotation", recipe.rotation, rows, "the weight's rows")
    width, group_size, padding = layout.plan(rows, columns, recipe.block[0])
    tiles = _Tiles(recipe, rows, group_size, importance)
    count, column_axis = (columns + padding[1]) // width, w.ndim - (2 if transposed else 1)
    w = jnp.pad(w, [(0, padding[1] if axis == column_axis else 0) for axis in range(w.ndim)])

    # A tile at a time, so that the temporaries stay in the cache.
    def each_tile(function: Any, *stacked: Any) -> Any:
        def visit(inputs: Any) -> Any:
            tile = jax.lax.dynamic_slice_in_dim(w, inputs[0] * width, width, column_axis)
            return function(tiles.grouped(tile.mT if transposed else tile), *inputs[1:])

        if not count:
            empty = jnp.zeros((0, *w.shape[:-2], rows, width))
            return jax.vmap(lambda tile, *rest: function(tiles.grouped(tile), *rest))(
                empty, *stacked
            )
        return jax.lax.map(visit, (jnp.arange(count), *stacked))

    bounds = outer = None
    if recipe.second_level or recipe.block[1] > 1:
        bounds = each_tile(tiles.bounds)
    if bounds is not None and recipe.second_level:
        outer = _outer_scales(bounds, recipe.row)
    if bounds is not None and recipe.block[1] > 1 and count:
        bounds = _shared_bounds(bounds, columns, recipe.block[1])
    leaves, finite = each_tile(tiles.quantize, bounds, outer)
    leaves = {name: jnp.moveaxis(leaf, 0, -3) for name, leaf in leaves.items()}
    leaves |= {"group_size": group_size, "padding": padding, "rotation": recipe.rotation}
    return QuantizedArray(format=recipe.row.name, **leaves), finite.all()


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """The steps for one tile of columns."""

    recipe: Recipe
    rows: int
    group_size: int
    importance: jax.Array | None

    @property
    def _real(self) -> np.ndarray | None:
        if not (extra := -self.rows % self.group_size):
            return None
        return (np.arange(self.rows + extra) < self.rows).reshape(-1, self.group_size, 1)

    def grouped(self, tile: jax.Array) -> jax.Array:
        tile = tile.astype(jnp.float32)
        if self.recipe.rotation is not None:
            tile = hadamard.rotate(tile.mT, self.recipe.rotation).mT
        sizes = -(-self.rows // self.group_size), self.group_size, tile.shape[-1]
        return _pad_rows(tile, self.group_size).reshape(*tile.shape[:-2], *sizes)

    def bounds(self, groups: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each group's lowest and highest weight; NaN if any is not finite."""
        finite = jnp.isfinite(groups).all(-2, keepdims=True)
        lowest = groups.min(-2, keepdims=True, where=self._real, initial=np.inf)
        highest = groups.max(-2, keepdims=True, where=self._real, initial=-np.inf)
        return jnp.where(finite, lowest, jnp.nan), jnp.where(finite, highest, jnp.nan)

    def quantize(self, values: jax.Array, bounds: Any, outer: Any) -> tuple[dict[str, Any], Any]:
        row, is_shared = self.recipe.row, self.recipe.block[1] > 1
        lowest, highest = self.bounds(values) if bounds is None else bounds
        importance = self.importance
        if importance is not None:
            importance = _pad_rows(importance[:, None], self.group_size)
            importance = importance.reshape(-1, self.group_size, 1)
        groups = Groups(row, values, self._real, lowest, highest, is_shared, outer, importance)
        fit = _FITS[self.recipe.zero_point](groups)
        *leading, count, size, width = values.shape
        codes = groups.codes(**fit).astype(jnp.uint32) & (1 << row.bits) - 1
        codes = codes.reshape(*leading, count * size, width)[..., : self.rows, :]
        fit |= {} if outer is None else {"outer_scales": outer}
        leaves = {name: leaf[..., 0, :] for name, leaf in fit.items()}
        leaves["codes"] = layout.pack(_pad_rows(codes, layout.ROW_BLOCK), row.bits)
        return leaves, jnp.isfinite(highest).all()


def _pad_rows(tile: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(tile, [(0, 0)] * (tile.ndim - 2) + [(0, -tile.shape[-2] % multiple), (0, 0)])


def _outer_scales(bounds: tuple[jax.Array, jax.Array], row: Format) -> jax.Array:
    """Makes each matrix's largest scale the largest e4m3. Bounds are [tiles, ..., G, 1, width]."""
    magnitudes = jnp.maximum(-bounds[0], bounds[1])
    largest = magnitudes.max((0, -3, -1), keepdims=True, initial=0)
    largest = jnp.where(jnp.isnan(magnitudes).any((0, -3, -1), keepdims=True), jnp.nan, largest)
    shape = (*magnitudes.shape[:-3], 1, *magnitudes.shape[-2:])
    return jnp.broadcast_to(largest / (row.numbers.highest * formats.E4M3.highest), shape)


def _shared_bounds(bounds: tuple[jax.Array, jax.Array], columns: int, run: int) -> Any:
    """Widens each group's bounds to those of its run of columns."""
    run = min(run, columns)

    def shared(tiled: jax.Array, reduce: Any) -> jax.Array:
        spread = jnp.moveaxis(tiled, 0, -2)
        *leading, count, width = spread.shape
        real = np.minimum(np.arange(columns + -columns % run), columns - 1).reshape(-1, run)
        runs = reduce(spread.reshape(*leading, count * width)[..., real], -1)
        each = runs[..., np.minimum(np.arange(count * width), columns - 1) // run]
        return jnp.moveaxis(each.reshape(spread.shape), -2, 0)

    return shared(bounds[0], jnp.min), shared(bounds[1], jnp.max)
