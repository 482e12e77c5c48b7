"""Where a model's weights lie, and so where its cache does."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from portakern.models._blocks.decoder import Decoder
from portakern.models._slots import slots


def pinned(value: Any, sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding):
        return value
    pin = jax.reshard if sharding.mesh.explicit_axes else jax.lax.with_sharding_constraint
    return pin(value, sharding)


def sharding_of(home: Any, axes: Any, leading: int) -> Any:
    """That of a cache which is split along the mesh's `axes`, after `leading` dimensions."""
    return home if axes is None else home.update(spec=PartitionSpec(*[None] * leading, axes))


def home_of(model: Decoder) -> Any:
    """The model's device, or all of its mesh."""
    sharding = jax.tree.leaves(model.embed)[0].sharding
    return (
        sharding.update(spec=PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding
    )


def mesh_axes(model: Decoder) -> dict[str | None, Any]:
    """The mesh's axes along which the weights are split, by the table's name for what is split."""
    if not isinstance(home_of(model), NamedSharding):
        return {}
    found: dict[str | None, Any] = {}
    for slot in slots(model):
        specs = (leaf.sharding.spec for leaf in jax.tree.leaves(slot.parameter.get_value()))
        if axes := next((axes for spec in specs for axes in spec if axes), None):
            found |= dict.fromkeys(filter(None, slot.axes), axes)
    return found
