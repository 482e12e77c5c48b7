"""Where a `QuantizedArray` can be cut, and what a cut of [..., K, N] means for its leaves."""

import math
from typing import Any, Self

import jax
from jax.sharding import NamedSharding, PartitionSpec

from portakern._quant import layout
from portakern._quant.units import UNIT_ROWS


class InUnits(str):
    """The name of a dimension that consists of `count` units, none of which may be cut."""

    units: Any

    def __new__(cls, name: str, count: Any) -> Self:
        self = super().__new__(cls, name)
        vars(self).update(getattr(name, "__dict__", {}), units=count)  # It keeps any traits.
        return self


def units(name: str | None, size: Any) -> Any:
    """What the number of a dimension's shards must divide."""
    return name.units if isinstance(name, InUnits) else size


def leaf_axes(w: Any, axes: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Carries the names of the dimensions over to each leaf, less those that cannot be cut."""
    *leading, rows, columns = axes
    count, rest = divmod(w.shape[-2], math.lcm(_row_unit(w), UNIT_ROWS if w._unit_leaves else 1))
    rows = None if rows is None or rest or w.row_order is not None else InUnits(rows, count)
    columns = None if w.padding[1] else columns
    grouped = (*leading, columns, rows, None)
    leaves = [
        *((leaf, grouped) for leaf in (w.codes, *w._group_leaves, w.zero_points)),
        (w.outer_scales, (*leading, columns, None, None)),
        (w.row_order, (*leading, None)),
        *((leaf, grouped) for leaf in w._unit_leaves),
    ]
    return [names for leaf, names in leaves if leaf is not None]


def leaf_shardings(w: Any, sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding | PartitionSpec):
        raise ValueError(f"sharding must be a NamedSharding or a PartitionSpec, got {sharding!r}.")
    mesh: Any = jax.sharding.get_abstract_mesh()
    spec: Any = sharding
    if isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh, sharding.spec
    if len(spec) > w.ndim:
        raise ValueError(f"sharding {spec} has more dimensions than {w}.")
    entries = {str(i): entry for i, entry in enumerate(spec)}
    cuts_units = False
    for dimension, entry in enumerate(spec):
        sizes = [mesh.shape.get(axis) for axis in jax.tree.leaves(entry)]
        shards = None if None in sizes else math.prod(sizes)
        if shards != 1 and (reason := _objection(w, dimension - w.ndim, shards or 1)):
            raise ValueError(f"{w} cannot be sharded as {spec}: {reason}.")
        cuts_units |= dimension == w.ndim - 2 and w.shape[-2] % ((shards or 1) * UNIT_ROWS) != 0

    axes = leaf_axes(w, tuple(map(str, range(w.ndim))))
    if cuts_units:  # Units are few, and are the last leaves. Each shard gets all of its columns'.
        cut = len(axes) - len(jax.tree.leaves(w._unit_leaves))
        axes[cut:] = [(*names[:-2], None, None) for names in axes[cut:]]
    specs = [PartitionSpec(*map(entries.get, names)) for names in axes]
    if isinstance(sharding, NamedSharding):
        return jax.tree.unflatten(jax.tree.structure(w), [sharding.update(spec=s) for s in specs])
    return jax.tree.unflatten(jax.tree.structure(w), specs)


def _row_unit(w: Any) -> int:
    return math.lcm(w.group_size, layout.ROW_BLOCK, w.rotation or 1)


def _objection(w: Any, dimension: int, shards: int) -> str | None:
    size = w.shape[dimension]
    if dimension == -1 and size % (shards * w.codes.shape[-1]):
        return f"each shard needs whole tiles of {w.codes.shape[-1]} columns"
    if dimension == -2 and w.row_order is not None:
        return "its rows are stored in another order, so only its columns can be sharded"
    if dimension == -2 and size % (shards * _row_unit(w)):
        return f"each shard needs a multiple of {_row_unit(w)} rows"
    return f"{shards} shards do not divide {size}" if size % shards else None
