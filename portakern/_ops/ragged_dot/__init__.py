"""A matmul whose rows come in groups, each with its own weight."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from portakern._dispatch import BlockSize, dispatch
from portakern._dispatch.names import Name
from portakern._dispatch.op import BATCH
from portakern._dispatch.sharding.shards import per_shard
from portakern._ops import arguments as check
from portakern._ops.define import op
from portakern._ops.matmul import (
    depth_axis,
    input_gradient,
    is_rounded_by,
    multiply_adds,
    product,
    product_kind,
    rounded_for,
    weight_gradient,
)
from portakern._ops.matmul.kept import bilinear, from_bfloat16
from portakern._ops.matmul.rounding import check_compute_format
from portakern._ops.mixing import as_stored, is_mixed
from portakern._ops.ragged_dot import groups
from portakern._quant import QuantizedArray
from portakern._quant.inputs import check_input_format

_USUAL_TILE_ROWS = BlockSize(cpu=64, accelerator=256)
_MOST_TILE_ROWS = BlockSize(cpu=256, accelerator=512)
_ROWS = Name(f"{BATCH} rows", placed=True)
_EXPERTS = Name(groups.EXPERTS, placed=True, stays=True)


def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    *,
    input_format: str | None = None,
    compute_format: str | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """As `jax.lax.ragged_dot`, doing only its groups' work.

    >>> weights = jnp.stack([jnp.full((2, 1), 1.0), jnp.full((2, 1), 10.0)])
    >>> pk.ragged_dot(jnp.ones((4, 2)), weights, jnp.array([1, 2])).ravel().tolist()
    [2.0, 20.0, 20.0, 0.0]

    Args:
      lhs: floats [M, K].
      rhs: [E, K, N], floats or a `QuantizedArray`.
      group_sizes: integers [E]. The first `group_sizes[0]` rows meet `rhs[0]`, and so on. Rows past
        the last group give 0. A negative size counts as 0, and groups stop at row M.
      input_format: as in `matmul`.
      compute_format: as in `matmul`.
      out_sharding: the result's sharding over explicit mesh axes. By default its rows are sharded
        as those of `lhs`, and its columns as those of `rhs`.
      implementation: the kernel that must run, or None for the best one.

    Returns:
      [M, N], in the dtype of `lhs`.
    """
    check_input_format(input_format)
    check_compute_format(compute_format)
    if not isinstance(out_sharding, NamedSharding | PartitionSpec | None):
        raise ValueError(
            f"out_sharding must be a NamedSharding, a PartitionSpec or None, got {out_sharding!r}."
        )
    out = _checked(
        check.as_array("lhs", lhs),
        check.as_weight("rhs", rhs),
        check.as_indices("group_sizes", group_sizes),
        input_format,
        compute_format,
        check.as_name("implementation", implementation),
    )
    return out if out_sharding is None else jax.reshard(out, out_sharding)


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _checked(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    input_format: str | None,
    compute_format: str | None,
    implementation: str | None,
) -> jax.Array:
    check.check_float("lhs", lhs)
    check.check_weight_type("rhs", rhs)
    check.check_integer("group_sizes", group_sizes)
    if lhs.ndim != 2:
        raise ValueError(f"lhs must have shape (M, K), got {lhs.shape}.")
    if rhs.ndim != 3 or rhs.shape[1] != lhs.shape[1]:
        raise ValueError(
            f"rhs must have shape (E, {lhs.shape[1]}, N) to match lhs {lhs.shape}; got {rhs.shape}."
        )
    if group_sizes.shape != rhs.shape[:1]:
        raise ValueError(
            f"group_sizes must have shape {rhs.shape[:1]}, one for each weight of rhs {rhs.shape}; "
            f"got {group_sizes.shape}."
        )
    (sizes,) = per_shard(
        lambda sizes: [_sizes_within(sizes, lhs.shape[0])],
        [group_sizes],
        lambda: ([(None,)], [(None,)]),
    )
    if is_mixed(rhs):
        row_numbers = jnp.arange(lhs.shape[0], dtype=jnp.int32)
        experts = (jnp.cumsum(sizes)[:-1] <= row_numbers[:, None]).sum(-1)
        lhs, rhs = as_stored(lhs, rhs, experts) if sizes.size else (lhs, rhs._as_stored())
    if not is_rounded_by(compute_format, lhs, rhs):
        return _multiply(implementation, lhs, rhs, sizes, input_format=input_format)
    multiply = functools.partial(_multiply, implementation, compute_format=compute_format)

    def multiply_kept(lhs: jax.Array, *others: jax.Array) -> jax.Array:
        return from_bfloat16(multiply, [lhs], *others)  # 8 bits would need scales for each group.

    lhs = rounded_for(lhs, rhs, input_format).astype(lhs.dtype)
    return bilinear(multiply, multiply_kept, lhs, rhs, sizes)


def _multiply(
    implementation: str | None, lhs: jax.Array, rhs: Any, sizes: jax.Array, **formats: str | None
) -> jax.Array:
    return dispatch(
        RAGGED_DOT,
        implementation,
        lhs=lhs,
        rhs=rhs,
        group_sizes=sizes,
        **formats,
        row_numbers=jnp.arange(lhs.shape[0], dtype=jnp.int32),
        group_numbers=jnp.arange(rhs.shape[0], dtype=jnp.int32),
    )[0]


def _axes(rhs: Any, input_format: str | None, **_: Any) -> Any:
    depth = depth_axis("depth", rhs, input_format)
    stays = isinstance(rhs, QuantizedArray)
    weight = _EXPERTS, depth and Name(depth, stays=stays), Name("columns", stays=stays)
    numbers = {"row_numbers": (_ROWS,), "group_numbers": (_EXPERTS,)}
    return {"lhs": (_ROWS, depth), "rhs": weight, **numbers}, [(_ROWS, "columns")]


def _sizes_within(sizes: jax.Array, rows: Any) -> jax.Array:
    """int32 sizes that are not negative and sum to at most `rows`, however wild they were."""
    most = min(jnp.iinfo(sizes.dtype).max, jnp.iinfo(jnp.int32).max)
    limit = jnp.asarray(rows, jnp.int32)
    sizes = jnp.minimum(jnp.clip(sizes, 0, most).astype(jnp.int32), limit)
    ends = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, limit - a), sizes)
    return jnp.diff(ends, prepend=jnp.int32(0)) if sizes.size else sizes


@dataclasses.dataclass(frozen=True)
class _Tiles:
    """Each group's rows in tiles of one height. How many there are is known only at run time."""

    sizes: jax.Array
    rows: Any

    @property
    def height(self) -> int:
        if not isinstance(self.rows, int):
            return _USUAL_TILE_ROWS()
        mean = -(-self.rows // self.sizes.size)
        return min(1 << max(mean - 1, 0).bit_length(), _MOST_TILE_ROWS())

    @property
    def most(self) -> Any:
        bound = self.rows // self.height + self.sizes.size
        return min(bound, self.rows) if isinstance(bound, int) else bound

    @property
    def count(self) -> jax.Array:
        return self._per_group.sum()

    @property
    def _per_group(self) -> jax.Array:
        return -(-self.sizes // self.height)

    def locate(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A tile's group, its first row, and which of its rows [height, 1] are in the group."""
        before = jnp.cumsum(self._per_group) <= index
        group = jnp.minimum(before.sum(dtype=jnp.int32), self.sizes.size - 1)
        offset = (index - (self._per_group * before).sum(dtype=jnp.int32)) * self.height
        inside = offset + jnp.arange(self.height, dtype=jnp.int32)[:, None] < self.sizes[group]
        start = (self.sizes * before).sum(dtype=jnp.int32) + offset
        return group, start, inside & (index < self.count)

    def padded(self, array: jax.Array) -> jax.Array:
        return jnp.pad(array, ((0, self.height), (0, 0)))

    def take(self, padded: jax.Array, start: jax.Array, inside: jax.Array) -> jax.Array:
        return jnp.where(inside, jax.lax.dynamic_slice_in_dim(padded, start, self.height), 0)

    def put(self, padded: jax.Array, tile: jax.Array, start: jax.Array, inside: jax.Array) -> Any:
        old = jax.lax.dynamic_slice_in_dim(padded, start, self.height)
        tile = jnp.where(inside, tile.astype(padded.dtype), old)
        return jax.lax.dynamic_update_slice_in_dim(padded, tile, start, 0)


def _expert(rhs: Any, group: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, group, 0, False), rhs)


def _portable(
    lhs: jax.Array,
    rhs: Any,
    group_sizes: jax.Array,
    *,
    input_format: str | None = None,
    compute_format: str | None = None,
) -> Any:
    rows, columns = lhs.shape[0], rhs.shape[2]
    if 0 in (rows, group_sizes.size):
        return jnp.zeros((rows, columns), lhs.dtype)
    tiles = _Tiles(group_sizes, rows)
    lhs = tiles.padded(lhs)
    multiply = functools.partial(product, input_format=input_format, compute_format=compute_format)

    def step(out: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
        group, start, inside = tiles.locate(index)
        tile = jax.lax.cond(
            index < tiles.count,
            lambda: multiply(tiles.take(lhs, start, inside), _expert(rhs, group)),
            lambda: jnp.zeros((tiles.height, columns), check.accumulator(lhs, rhs)),
        )
        return tiles.put(out, tile, start, inside), None

    out = jnp.zeros((lhs.shape[0], columns), lhs.dtype)
    return jax.lax.scan(step, out, jnp.arange(tiles.most, dtype=jnp.int32))[0][:rows]


def _backward(
    cotangent: jax.Array,
    saved: Any,
    wanted: Collection[str],
    lhs: jax.Array,
    rhs: Any,
    group_sizes: jax.Array,
    input_format: str | None,
    compute_format: str | None,
) -> dict[str, jax.Array]:
    rows = lhs.shape[0]
    if 0 in (rows, group_sizes.size):
        return {name: jnp.zeros_like({"lhs": lhs, "rhs": rhs}[name]) for name in wanted}
    tiles = _Tiles(group_sizes, rows)
    lhs, cotangent = tiles.padded(lhs), tiles.padded(cotangent)

    def lhs_step(index: jax.Array, total: jax.Array) -> jax.Array:
        group, start, inside = tiles.locate(index)
        d_out = tiles.take(cotangent, start, inside)
        tile = input_gradient(d_out, _expert(rhs, group), compute_format=compute_format)
        return tiles.put(total, tile, start, inside)

    def rhs_step(index: jax.Array, total: jax.Array) -> jax.Array:
        group, start, inside = tiles.locate(index)
        inputs, d_out = (tiles.take(array, start, inside) for array in (lhs, cotangent))
        part = weight_gradient(inputs, d_out, total, input_format, compute_format=compute_format)
        return jax.lax.dynamic_update_index_in_dim(total, _expert(total, group) + part, group, 0)

    gradients, none = {}, jnp.zeros_like(tiles.count)
    if "lhs" in wanted:
        gradients["lhs"] = jax.lax.fori_loop(none, tiles.count, lhs_step, jnp.zeros_like(lhs))[
            :rows
        ]
    if "rhs" in wanted:
        total = jnp.zeros(rhs.shape, check.accumulator(lhs, rhs))
        gradients["rhs"] = jax.lax.fori_loop(none, tiles.count, rhs_step, total).astype(rhs.dtype)
    return gradients


def _even_groups(lhs: Any, rhs: Any, **_: Any) -> dict[str, np.ndarray]:
    rows, groups = np.arange(lhs.shape[0]), np.arange(rhs.shape[0])
    sizes = np.bincount(rows % len(groups), minlength=len(groups))
    return {"group_sizes": sizes, "row_numbers": rows, "group_numbers": groups}


RAGGED_DOT = op(
    _portable,
    name="ragged_dot",
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=ragged_dot,
    kind=product_kind,
    work=lambda lhs, rhs, **_: multiply_adds(lhs, rhs),
    stand_in=_even_groups,
    backward=_backward,
    result_types=lambda lhs, rhs, **_: [
        jax.ShapeDtypeStruct((lhs.shape[0], rhs.shape[2]), lhs.dtype)
    ],
    axes=_axes,
    localise=groups.localise,
    fold=groups.fold,
    on_shard=groups.on_shard,
)
