"""Estimates how XLA will shard a call, on a platform whose compiler cannot be asked.

Lowering comes before XLA propagates the shardings, so only those of the program's arguments are
known. A weight is recognised among them by its shape, and a batch by its leading sizes. A wrong
estimate moves data, and never changes a result.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from jax.sharding import PartitionSpec

from portakern._dispatch.names import is_batch, trait
from portakern._dispatch.op import HEADS, Axes, Site
from portakern._dispatch.rules.computation import Computation, Types, bare
from portakern._dispatch.rules.rewritten import call_of
from portakern._dispatch.sharding.shards import Assignment, assign_mesh_axes
from portakern._quant.sharding import units

Spec = tuple[tuple[str, ...], ...]  # the mesh axes of each dimension

_IN_DOUBT = (
    "under automatic sharding on this platform, the program's arguments do not show how its weight "
    "is sharded; use explicit sharding or shard_map"
)


@dataclasses.dataclass(frozen=True)
class Argument:
    """One of the program's sharded arguments."""

    shape: tuple[Any, ...]
    spec: Spec

    @classmethod
    def of(cls, shape: Sequence[Any], entries: Any) -> "Argument":
        """`entries` are as in a `PartitionSpec`."""
        spec = [(e,) if isinstance(e, str) else e if isinstance(e, tuple) else () for e in entries]
        return cls(tuple(shape), (*spec, *[()] * (len(shape) - len(spec))))


def estimate(
    computation: Computation, site: Site, types: Types, mesh: Any, arguments: Sequence[Argument]
) -> tuple[Site, Assignment | None]:
    """The site to choose a kernel for, and how to split the call if that site allows any."""
    types = [bare(t) for t in types]
    operand_axes, result_axes = computation.axes(types)
    arguments = [a for a in arguments if any(a.spec) and _axes_in(a.spec) <= set(mesh.shape)]
    operands = [(t, names) for t, names in zip(types, operand_axes, strict=True) if any(names)]
    batches = [
        (t, names, _leading_spec(t.shape, arguments))
        for t, names in operands
        if any(map(is_batch, names))
    ]
    taken = _axes_in(
        [e for _, ns, s in batches for n, e in zip(ns, s, strict=False) if is_batch(n)]
    )

    weights, is_sure = [], not mesh.empty
    for t, names in operands:
        if not any(map(is_batch, names)):
            specs = _weight_specs(t.shape, names, arguments, taken)
            is_sure &= len(specs) < 2 and None not in specs
            weights.append((t, names, next(filter(None, specs), ())))
    if mesh.empty or not (is_sure or call_of(computation).required):
        return dataclasses.replace(site, obstacle=_IN_DOUBT), None

    # Weights come first, since an activation's last dimensions are the less certain.
    known = [*weights, *batches]
    assigned = assign_mesh_axes(
        mesh,
        [t for t, _, _ in known],
        [PartitionSpec(*(entry or None for entry in spec)) for _, _, spec in known],
        [names for _, names, _ in known],
        result_axes,
    )
    return site, _with_unused_axes(assigned, mesh, operands, arguments)


def _leading_spec(shape: Sequence[Any], arguments: Sequence[Argument]) -> Spec:
    """That of the argument which begins most like `shape`, such as the tokens of a hidden state."""

    def shared(argument: Argument) -> Spec:
        equal = itertools.takewhile(bool, map(operator.eq, shape, argument.shape))
        rows = itertools.accumulate(argument.shape, operator.mul)  # The batch may be flattened.
        return argument.spec[: sum(equal) or shape[0] in rows]

    def likeness(spec: Spec) -> Any:
        return len(spec), list(map(bool, spec))

    return max(filter(any, map(shared, arguments)), key=likeness, default=())


def _weight_specs(
    shape: tuple[Any, ...], names: Axes, arguments: Sequence[Argument], taken: set[str]
) -> list[Spec | None]:
    """Each way in which it may be split, apart from the batch's mesh axes, which are `taken`.

    None stands for an argument that may be this weight, reshaped or transposed.
    """

    def usable(spec: Spec) -> Spec:
        pairs = zip(names, spec[-len(shape) :], strict=True)
        return tuple(e if trait(n, "stays") or taken.isdisjoint(e) else () for n, e in pairs)

    # A scan takes each layer's weight from a stack of them.
    if alike := [a.spec for a in arguments if shape in (a.shape, a.shape[1:])]:
        return list(dict.fromkeys(spec for spec in map(usable, alike) if any(spec)))
    rearranged = (
        a
        for a in arguments
        if len(shape) > 1 and math.prod(shape) in (math.prod(a.shape), math.prod(a.shape[1:]))
    )
    return [None] if any(_axes_in(a.spec) - taken for a in rearranged) else []


def _with_unused_axes(
    assigned: Assignment,
    mesh: Any,
    operands: Sequence[tuple[Any, Axes]],
    arguments: Sequence[Argument],
) -> Assignment:
    """Gives each to the heads, or else to the batch unless it is one that splits features."""
    counts: dict[str, list[Any]] = {}
    for t, names in operands:
        for name, size in zip(names, t.shape, strict=True):
            if name == HEADS or (name and is_batch(name)):
                counts.setdefault(name, []).append(units(name, size))
    of_features = _axes_in([entry for a in arguments for entry in a.spec[1:]])
    assigned = dict(assigned)
    for axis in mesh.axis_names:
        if axis in _axes_in(list(assigned.values())):
            continue
        for name in sorted(counts, key=lambda name: name != HEADS):
            mesh_axes = (*assigned.get(name, ()), axis)
            shards = math.prod(mesh.shape[each] for each in mesh_axes)
            suits = name == HEADS or axis not in of_features
            if suits and all(count % shards == 0 for count in counts[name]):
                assigned[name] = mesh_axes
                break
    return assigned


def _axes_in(entries: Sequence[tuple[str, ...]]) -> set[str]:
    return {axis for entry in entries for axis in entry}
