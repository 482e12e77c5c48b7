"""Keeps quantized weights apart on a mesh, and gives results the types that floats would."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Node, Value, opened
from portakern._rewrite.quantized.tracked import Tracked


def typed_as(value: Value, function: Callable[[Any], Any], operands: Any) -> jax.Array:
    """`function(operands)`, as `value`. XLA shards what is in between, since leaves are packed."""
    sharding = value.aval.sharding
    if explicit := sharding.mesh.explicit_axes:
        function = jax.sharding.auto_axes(function, axes=explicit, out_sharding=sharding)
    return varying_as(value, function(operands).astype(value.dtype))


def unsharded(function: Callable[[Any], Any], array: Any) -> Any:
    """`function(array)`, which need not follow the rules of explicit sharding. It is replicated."""
    mesh = jax.typeof(array).sharding.mesh
    if not mesh.explicit_axes:
        return function(array)
    whole = NamedSharding(mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(mesh):
        free = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)
        return jax.jit(free)(array)


def sharded_as(value: Value, array: jax.Array) -> jax.Array:
    """Gives a concrete array the explicit sharding of `value`."""
    spec = value.aval.sharding.spec
    if not any(spec):
        return array
    return jax.reshard(array, NamedSharding(array.sharding.mesh, spec))  # type: ignore[attr-defined]


def varying_as(value: Value, array: jax.Array) -> jax.Array:
    missing = value.aval.mat.varying - jax.typeof(array).mat.varying
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def constrained(results: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    """Applies a `jit`'s `out_shardings`."""

    def constrain(result: Any, sharding: Any) -> Any:
        if not isinstance(sharding, NamedSharding):
            return result
        is_explicit = sharding.mesh.are_all_axes_explicit
        return (jax.reshard if is_explicit else jax.lax.with_sharding_constraint)(result, sharding)

    return [constrain(*pair) for pair in zip(results, shardings, strict=True)]


def shard_map(
    node: Node, body: Callable[..., list[Any]], operands: list[Any], expand: Callable[[int], Any]
) -> Sequence[Any]:
    """A weight that cannot be cut as the floats were is expanded."""
    mesh, specs, given = node.params["mesh"], list(node.params["in_specs"]), []
    for index, (operand, inner) in enumerate(
        zip(operands, opened(node.params["jaxpr"]).invars, strict=True)
    ):
        if isinstance(operand, Tracked):
            with contextlib.suppress(Mismatch):
                weight, specs[index] = _cut(operand, specs[index], inner.aval.shape, mesh)
                given.append(weight)
                continue
        given.append(expand(index))
    return jax.shard_map(
        lambda *shards: tuple(body(*shards)),
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=node.params["out_specs"],
        check_vma=node.params["check_vma"],
        axis_names=node.params["newly_manual_axes"],
    )(*given)


def _cut(weight: Tracked, spec: Any, shard: tuple[int, ...], mesh: Any) -> tuple[Tracked, Tracked]:
    """The weight with one shard's labels, and the same tree of specs."""
    groups = [axes.flat(g) for g in (*([a] for a in weight.stack), weight.rows, weight.columns)]
    entries: list[Any] = [None] * len(groups)
    is_whole = axes.size_of(weight.columns) == weight.matrices.shape[-1]
    for dimension, entry in enumerate(spec):
        labels = axes.flat(weight.layout[dimension])
        if shard[dimension] == axes.size_of(labels):
            continue
        places = [i for i, group in enumerate(groups) if group[: len(labels)] == labels]
        if not (places and is_whole):
            raise Mismatch
        inner = axes.size_of(labels) // shard[dimension]
        # The shards share out the major labels, and the minor ones stay whole.
        _, kept = axes.regroup(labels, (inner, shard[dimension]))
        groups[places[0]], entries[places[0]] = [*kept, *groups[places[0]][len(labels) :]], entry
        weight = weight.relabelled(dimension, kept)
    try:
        shardings = weight.matrices.leaf_shardings(NamedSharding(mesh, PartitionSpec(*entries)))
    except ValueError as error:
        raise Mismatch from error
    *stack, rows, columns = map(tuple, groups)
    stacked = tuple(Axis(axes.size_of(group), group) for group in stack)
    if not all(stack):
        raise Mismatch
    matrices = weight.matrices
    if mesh.are_all_axes_explicit:
        matrices = jax.reshard(matrices, shardings)
    weight = weight.replace(matrices=matrices, stack=stacked, rows=rows, columns=columns)
    return weight, weight.replace(matrices=jax.tree.map(lambda s: s.spec, shardings))
