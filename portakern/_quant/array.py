"""The pytree that holds a quantized weight."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from portakern._quant import layout
from portakern._quant.formats import FORMATS
from portakern._quant.hadamard import rotate
from portakern._quant.labels import OPTIONAL_LEAVES, label_of
from portakern._quant.misuse import NotAnArray
from portakern._quant.sharding import leaf_axes, leaf_shardings
from portakern._quant.view import Folding, View

_LEAVES = ("codes", "scales", *OPTIONAL_LEAVES)
STATIC = ("format", "group_size", "padding", "rotation", "view", "float_dtype")
_FLOATS = ("float32", "bfloat16", "float16")
_LEAF_DTYPES = {
    "codes": ("uint32",),
    "scales": (*_FLOATS, "uint8"),
    "zero_points": ("int8",),
    "offsets": _FLOATS,
    "outer_scales": ("float32",),
    "row_order": ("int32", "int64"),
    **dict.fromkeys(("scale_multiples", "offset_multiples"), ("int8",)),
    **dict.fromkeys(("scale_units", "offset_units"), ("float16",)),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray(NotAnArray):
    """A weight of shape [..., K, N], with a scale for each group of rows in each column.

    Make one with `quantize`. The shape follows the leaves, so that it stays right when `vmap`,
    `scan` or `shard_map` slices them. A code's level `q` stands for
    `(q - zero_point) * scale * outer_scale + offset`, less the parts that are None.

    `quantize_weights` also makes them of weights with other axes. Those are stored as [..., K, N]
    too, while `shape`, `dequantize` and `leaf_shardings` speak of the weight as it was.

    Attributes:
      codes: uint32 [..., tiles, words, tile width].
      scales: [..., tiles, groups, tile width]; float32, bfloat16, float16, or bytes that hold
        e8m0 in the MX formats and e4m3 in the others.
      format: the number format's name.
      group_size: the rows that share a scale. The last group may be shorter.
      padding: the rows and the columns that are stored beyond K and N.
      zero_points: int8 in the shape of `scales`.
      offsets: floats in the shape of `scales`. A weight never has these and zero points too.
      outer_scales: float32 [..., tiles, 1, tile width].
      row_order: int32 [..., K]. Stored row `i` is the weight's row `row_order[i]`.
      rotation: the size of the Hadamard blocks that rotated the rows before they were rounded.
      view: how the stored matrices unfold into the weight, or None if they are the weight.
      float_dtype: the name of `dtype`.
    """

    codes: Any
    scales: Any
    format: str
    group_size: int
    padding: tuple[int, int]
    zero_points: Any = None
    offsets: Any = None
    outer_scales: Any = None
    row_order: Any = None
    rotation: int | None = None
    view: View | None = None
    float_dtype: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, tiles, _, width = self.codes.shape
        shape = (*leading, self._stored_rows - self.padding[0], tiles * width - self.padding[1])
        return shape if self.view is None else self.view.shape(shape)

    @property
    def dtype(self) -> Any:
        """That of the float array which a function under `accelerate` sees in its place."""
        return jnp.dtype(self.float_dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    def dequantize(self, dtype: Any = jnp.float32) -> jax.Array:
        """The values as an array, with any rotation or reordering undone."""
        return _dequantize(self, jnp.dtype(dtype))

    def leaf_shardings(self, sharding: NamedSharding | PartitionSpec) -> Any:
        """Turns a sharding of [..., K, N] into one for each leaf, in a tree like this one.

        The result goes wherever JAX takes shardings or specs: `jax.device_put`, `in_shardings`,
        `in_specs`.

        >>> w = pk.quantize(jnp.ones((64, 32)), "int4")
        >>> tuple(w.leaf_shardings(jax.P(None, "model")).codes)
        ('model', None, None)

        Raises:
          ValueError: if a shard would not hold whole tiles of columns and whole groups of rows.
        """
        if self.view is None or not isinstance(sharding, NamedSharding | PartitionSpec):
            return leaf_shardings(self, sharding)
        spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
        if len(spec) > self.ndim:
            raise ValueError(f"sharding {spec} has more dimensions than {self}.")
        spec = self.view.matrix_spec(spec, self._matrices.ndim)
        folded = sharding.update(spec=spec) if isinstance(sharding, NamedSharding) else spec
        return leaf_shardings(self._matrices, folded)._replace(view=self.view)

    def __repr__(self) -> str:
        shape = list(self.shape) if getattr(self.codes, "ndim", 0) >= 3 else "[?]"
        return f"QuantizedArray({self.format}{shape}, group_size={self.group_size})"

    @functools.cached_property
    def _label(self) -> str:
        """It is static data of the pytree, since a map may fill the leaves that are None."""
        return label_of(self)

    @property
    def _matrices(self) -> "QuantizedArray":
        """The weight as [..., K, N], which the methods below and every kernel take it to be."""
        return self if self.view is None else self._replace(view=None)

    @property
    def _folding(self) -> Folding:
        stack, rows, _ = (self.view or View()).axes(self._matrices.ndim)
        return Folding(self.shape, stack, rows)

    @property
    def _stored_rows(self) -> int:
        return self.codes.shape[-2] * 32 // FORMATS[self.format].bits

    @property
    def _group_leaves(self) -> tuple[Any, Any]:
        """The scales and the offsets, as they are held."""
        return self.scales, self.offsets

    @property
    def _unit_leaves(self) -> tuple[Any, ...]:
        return ()

    @property
    def _is_mixed(self) -> bool:
        """Whether the stored rows are not the weight's own. Kernels never get such a weight."""
        return self.rotation is not None or self.row_order is not None

    def _check_dtypes(self, name: str) -> None:
        for field, dtypes in _LEAF_DTYPES.items():
            if (leaf := vars(self).get(field)) is None:
                continue
            if jax.dtypes.canonicalize_dtype(leaf.dtype).name not in dtypes:
                raise ValueError(
                    f"{name} is {self}, whose {field} are {leaf.dtype}, not {' or '.join(dtypes)}. "
                    "A cast spoils a quantized weight. To cast the rest of a tree, skip such "
                    "weights, with is_leaf=lambda x: isinstance(x, pk.QuantizedArray) in the map."
                )

    def _check_leaves(self, name: str) -> None:
        """Leaves that were sliced by hand, or by `shard_map`, may no longer fit each other."""
        self._check_dtypes(name)
        if self.view is not None:
            raise ValueError(
                f"{name} is {self} from pk.quantize_weights, which stores its axes in another "
                "order. Call the function through pk.accelerate."
            )
        *leading, tiles, words, width = self.codes.shape
        if not isinstance(words, int):
            return
        expected = (*leading, tiles, -(-self.shape[-2] // self.group_size), width)
        scales, _ = self._group_leaves
        if words % FORMATS[self.format].bits or scales.shape != expected:
            raise ValueError(
                f"{name} has codes {self.codes.shape} and scales {scales.shape}, which are "
                f"not whole blocks and groups of {self}. To shard it, use its leaf_shardings()."
            )

    def _replace(self, **changes: Any) -> "QuantizedArray":
        return dataclasses.replace(self, **changes)

    def _as_stored(self) -> "QuantizedArray":
        """The weight whose rows are the stored ones. Its input must be mixed as they were."""
        return self._replace(row_order=None, rotation=None)

    def _with_float_scales(self) -> "QuantizedArray":
        """The same weight, if it is not a `CompactArray`, or else one whose scales are leaves."""
        return self

    def _scales_and_offsets(self, pick: Callable[[Any, int], Any]) -> tuple[Any, Any]:
        """`pick` takes some groups' values from a leaf, given how many groups share each value."""
        return pick(self.scales, 1), pick(self.offsets, 1)

    def _unmix(self, values: jax.Array) -> jax.Array:
        """Undoes the rotation and the row order, for float32 [..., any number of vectors, K]."""
        if self.row_order is not None:
            values = reorder(values, jnp.argsort(self.row_order)[..., None, :])
        return values if self.rotation is None else rotate(values, self.rotation)

    def _leaf_axes(self, axes: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        return leaf_axes(self, axes)

    def _rows(self, start: Any, count: int) -> jax.Array:
        """`count` stored rows from `start`, both in whole blocks, as float32 [..., count, N]."""
        return layout.untile(self._tile_rows(start, count))[..., : self.shape[-1]]

    def _tile_rows(self, start: Any, count: int) -> jax.Array:
        row, block = FORMATS[self.format], layout.ROW_BLOCK
        words = jax.lax.dynamic_slice_in_dim(
            self.codes, start // block * row.bits, count // block * row.bits, -2
        )
        levels = row.numbers.decode(layout.unpack(words, row.bits))
        # The longest run of rows that never straddles two groups.
        run = math.gcd(self.group_size, block)
        groups = (start + run * jnp.arange(count // run)) // self.group_size

        def per_run(leaf: Any, shared_by: int = 1) -> Any:
            if leaf is None:
                return None
            return jnp.take(leaf, groups // shared_by, axis=-2, mode="clip")[..., None, :]

        scales, offsets = self._scales_and_offsets(per_run)
        values = levels.reshape(*levels.shape[:-2], count // run, run, levels.shape[-1])
        if self.zero_points is not None:
            values -= per_run(self.zero_points).astype(jnp.float32)
        scales = row.decode_scales(scales)
        values *= scales if self.outer_scales is None else scales * self.outer_scales[..., None, :]
        if offsets is not None:
            values += offsets.astype(jnp.float32)
        return values.reshape(levels.shape)

    def _columns(self, indices: Any) -> jax.Array:
        """Columns of a [K, N] weight as float32 [*indices.shape, K], reading no others."""
        self._check_dtypes("the weight")
        tiles, lanes = jnp.divmod(indices, self.codes.shape[-1])
        picked = jax.tree.map(lambda leaf: leaf[tiles, :, lanes][..., None], self._as_stored())
        values = picked._tile_rows(0, self._stored_rows)[..., : self.shape[0], 0]
        return self._unmix(values[..., None, :])[..., 0, :] if self._is_mixed else values


_leaves_of, _static_of = operator.attrgetter(*_LEAVES), operator.attrgetter(*STATIC, "_label")


def _flatten_with_keys(w: QuantizedArray) -> tuple[list[tuple[Any, Any]], Any]:
    keys = map(jax.tree_util.GetAttrKey, (w._label, *_LEAVES[1:]))
    return list(zip(keys, _leaves_of(w), strict=True)), _static_of(w)


def _unflatten(static: Any, leaves: Any) -> QuantizedArray:
    w = object.__new__(QuantizedArray)
    vars(w).update(zip((*_LEAVES, *STATIC, "_label"), (*leaves, *static), strict=True))
    return w


jax.tree_util.register_pytree_with_keys(
    QuantizedArray, _flatten_with_keys, _unflatten, lambda w: (_leaves_of(w), _static_of(w))
)


def reorder(x: jax.Array, order: jax.Array) -> jax.Array:
    if order.ndim == 1:
        return jnp.take(x, order, axis=-1, mode="clip")
    return jnp.take_along_axis(x, jnp.broadcast_to(order, x.shape), -1, mode="clip")


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(weight: QuantizedArray, dtype: Any) -> jax.Array:
    weight._check_dtypes("the weight")
    if weight.view is not None:
        return weight.view.unfold(_dequantize(weight._matrices, dtype))
    values = weight._rows(0, weight._stored_rows)[..., : weight.shape[-2], :]
    return (weight._unmix(values.mT).mT if weight._is_mixed else values).astype(dtype)
