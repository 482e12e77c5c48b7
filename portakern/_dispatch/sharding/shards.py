"""Runs a call once a shard when its operands are explicitly sharded or vary under `shard_map`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from portakern._compat import vmapped_mesh_axes
from portakern._dispatch.names import trait
from portakern._dispatch.op import BATCH, Axes
from portakern._dispatch.rules.computation import Arrays
from portakern._dispatch.rules.splits import Split, Splits
from portakern._quant.sharding import units

# The mesh axes that each named dimension is split over.
Assignment = dict[str | None, tuple[str, ...]]


def mesh_of(types: Sequence[Any]) -> Any:
    meshes = (t.sharding.mesh for t in types)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def per_shard(
    function: Callable[..., Arrays],
    args: Arrays,
    axes: Callable[[], tuple[Sequence[Axes], Sequence[Axes]]],
) -> Arrays:
    """Calls `function` on unsharded operands that all vary over the same mesh axes.

    `axes` gives the `Axes` of the operands and results. A dimension without a name is gathered.
    """
    return per_split(lambda _, *shards: function(*shards), args, axes)


def per_split(
    function: Callable[..., Arrays],
    args: Arrays,
    axes: Callable[[], tuple[Sequence[Axes], Sequence[Axes]]],
) -> Arrays:
    """`per_shard`, for a function that first takes the `Splits` of the named dimensions."""
    types = [jax.typeof(arg) for arg in args]
    mesh = mesh_of(types)
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    explicit = {name for name, kind in kinds if kind == AxisType.Explicit}
    if explicit and (vmapped := vmapped_mesh_axes()):
        # The batching rule splits the call over these, and over all if nothing else is sharded.
        sharded = any(entry for t in types for entry in _entries(t.sharding.spec))
        explicit = explicit - vmapped if sharded else set()

    if not explicit:
        return list(function({}, *vary_alike(args)))

    operand_axes, result_axes = axes()
    layout = mesh, types, [t.sharding.spec for t in types], operand_axes, result_axes
    assigned = assign_mesh_axes(*layout)

    def local(*shards: Any) -> list[Any]:
        results = function(splits_of(mesh, assigned), *vary_alike(shards))
        return summed(results, result_axes, assigned)

    in_specs = tuple(spec_for(names, assigned) for names in operand_axes)
    args = [jax.reshard(a, NamedSharding(mesh, s)) for a, s in zip(args, in_specs, strict=True)]
    out_specs = [spec_for(names, assigned) for names in result_axes]
    results = jax.shard_map(
        local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=explicit
    )(*args)
    # Tokens that travelled to a weight go back to where they were.
    if (usual := assign_mesh_axes(*layout, weights_stay=False)) == assigned:
        return results
    return jax.reshard(results, [NamedSharding(mesh, spec_for(n, usual)) for n in result_axes])


def splits_of(mesh: Any, assigned: Assignment) -> Splits:
    splits = {str(n): Split(axes, tuple(mesh.shape.items())) for n, axes in assigned.items()}
    return {name: split for name, split in splits.items() if split.count > 1}


def spec_for(names: Axes, assigned: Assignment) -> PartitionSpec:
    return PartitionSpec(*(assigned.get(name) for name in names))


def summed(results: Arrays, result_axes: Sequence[Axes], assigned: Assignment) -> list[Any]:
    """Adds up the shards of each result along the mesh axes that split none of its dimensions."""

    def total(result: Any, names: Axes) -> Any:
        own = {axis for name in names for axis in assigned.get(name, ())}
        every = dict.fromkeys(axis for axes in assigned.values() for axis in axes)
        over = tuple(axis for axis in every if axis not in own)
        if not over:
            return result
        wide = jnp.promote_types(result.dtype, jnp.float32)
        return jax.lax.psum(result.astype(wide), over).astype(result.dtype)

    return [total(*pair) for pair in zip(results, result_axes, strict=True)]


def assign_mesh_axes(
    mesh: Any,
    types: Sequence[Any],
    specs: Sequence[Any],
    operand_axes: Sequence[Axes],
    result_axes: Sequence[Axes],
    *,
    weights_stay: bool = True,
) -> Assignment:
    """Each named dimension keeps the first sharding that all dimensions of its name can take.

    `types` and `specs` are the operands', and may go on with the results'.
    """
    axes = [*operand_axes, *result_axes][: len(types)]
    dimensions = [
        (name, units(name, size), entry)
        for t, spec, names in zip(types, specs, axes, strict=True)
        for name, size, entry in itertools.zip_longest(names, t.shape, _entries(spec))
        if name is not None
    ]

    def rank(name: str) -> tuple[bool, ...]:
        """Where two want one mesh axis, the batch has it, unless a weight says that it stays."""
        stays = weights_stay and trait(name, "stays")
        return not stays, not name.startswith(BATCH), bool(trait(name, "beside"))

    dimensions.sort(key=lambda dimension: rank(dimension[0]))
    assigned: Assignment = {}
    for name, _, entry in dimensions:
        if not entry or name in assigned:
            continue
        mesh_axes = entry if isinstance(entry, tuple) else (entry,)
        free = all(set(mesh_axes).isdisjoint(taken) for taken in assigned.values())
        if not set(mesh_axes).isdisjoint(shared := assigned.get(trait(name, "beside"), ())):
            mesh_axes, free = shared, True
        shards = math.prod(mesh.shape[axis] for axis in mesh_axes)
        if free and all(size % shards == 0 for other, size, _ in dimensions if other == name):
            assigned[name] = mesh_axes
    return assigned


def _entries(spec: Any) -> tuple[Any, ...]:
    # A spec with reduced axes refuses to be iterated.
    return tuple(getattr(spec, "partitions", spec))


def vary_alike(args: Arrays) -> Arrays:
    union = frozenset().union(*(jax.typeof(arg).manual_axis_type.varying for arg in args))
    return [varying(arg, union) for arg in args]


def varying(array: Any, mesh_axes: frozenset[Any]) -> Any:
    # The cast transposes to the sum over shards that a replicated weight's gradient needs.
    missing = mesh_axes - jax.typeof(array).manual_axis_type.varying
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array
