"""Runs a call once a shard when its operands are explicitly sharded or vary under `shard_map`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from portakern._compat import vmapped_mesh_axes
from portakern._dispatch.computation import Arrays
from portakern._dispatch.op import BATCH, Axes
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
    types = [jax.typeof(arg) for arg in args]
    mesh = mesh_of(types)
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    explicit = {name for name, kind in kinds if kind == AxisType.Explicit}
    if explicit and (vmapped := vmapped_mesh_axes()):
        # The batching rule splits the call over these, and over all if nothing else is sharded.
        sharded = any(entry for t in types for entry in _entries(t.sharding.spec))
        explicit = explicit - vmapped if sharded else set()

    if not explicit:
        return list(function(*_vary_alike(args)))

    operand_axes, result_axes = axes()
    assigned = assign_mesh_axes(
        mesh, types, [t.sharding.spec for t in types], operand_axes, result_axes
    )

    def local(*shards: Any) -> list[Any]:
        return summed(function(*_vary_alike(shards)), result_axes, assigned)

    in_specs = tuple(spec_for(names, assigned) for names in operand_axes)
    args = [jax.reshard(a, NamedSharding(mesh, s)) for a, s in zip(args, in_specs, strict=True)]
    out_specs = [spec_for(names, assigned) for names in result_axes]
    return jax.shard_map(
        local, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=explicit
    )(*args)


def spec_for(names: Axes, assigned: Assignment) -> PartitionSpec:
    return PartitionSpec(*(assigned.get(name) for name in names))


def summed(results: Arrays, result_axes: Sequence[Axes], assigned: Assignment) -> list[Any]:
    """Adds up the shards of each result along the sharded names that it lacks."""

    def total(result: Any, names: Axes) -> Any:
        over = tuple(axis for name in assigned if name not in names for axis in assigned[name])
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
    # Where two want one mesh axis, it is the weight that is gathered, and not the batch.
    dimensions.sort(key=lambda dimension: not dimension[0].startswith(BATCH))
    assigned: Assignment = {}
    for name, _, entry in dimensions:
        if not entry or name in assigned:
            continue
        mesh_axes = entry if isinstance(entry, tuple) else (entry,)
        shards = math.prod(mesh.shape[axis] for axis in mesh_axes)
        free = all(set(mesh_axes).isdisjoint(taken) for taken in assigned.values())
        if free and all(size % shards == 0 for other, size, _ in dimensions if other == name):
            assigned[name] = mesh_axes
    return assigned


def _entries(spec: Any) -> tuple[Any, ...]:
    # A spec with reduced axes refuses to be iterated.
    return tuple(getattr(spec, "partitions", spec))


def _vary_alike(args: Arrays) -> Arrays:
    # The cast transposes to the sum over shards that a replicated weight's gradient needs.
    varying = [jax.typeof(arg).manual_axis_type.varying for arg in args]
    union = frozenset().union(*varying)
    return [
        jax.lax.pcast(arg, tuple(union - own), to="varying") if own != union else arg
        for arg, own in zip(args, varying, strict=True)
    ]
