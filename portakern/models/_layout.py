"""Where a model's weights go: on one device, or sharded over a mesh."""

import dataclasses
import math
import operator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from portakern._quant import QuantizedArray
from portakern.device._detection import platform_of
from portakern.device._placement import Placement, placement
from portakern.models._slots import Role, Slot

_SHARDED = "sharded"


@dataclasses.dataclass(frozen=True)
class Layout:
    """The axes that a family's table names are split along `axes`, wherever they divide."""

    whole: Sharding
    axes: tuple[str, ...]

    @classmethod
    def of(cls, device: Placement) -> "Layout":
        sharding = placement(device)
        if not isinstance(sharding, NamedSharding):
            return cls(sharding, ())
        if isinstance(device, Mesh):
            axes = ("model",) if "model" in device.axis_names else device.axis_names[-1:]
        else:
            axes = tuple(jax.tree.leaves(tuple(sharding.spec)))
        return cls(sharding.update(spec=PartitionSpec()), axes)

    @property
    def local_device(self) -> jax.Device:
        return min(self.whole.addressable_devices, key=operator.attrgetter("id"))

    @property
    def _keeps_units(self) -> bool:
        """Only the CPU's kernels read them, and a mesh may cut the rows that share one."""
        return not isinstance(self.whole, NamedSharding) and platform_of(self.local_device) == "cpu"

    def as_kept(self, value: Any) -> Any:
        """A weight with the leaves that it has on these devices."""
        is_changed = isinstance(value, QuantizedArray) and not self._keeps_units
        return value._with_float_scales() if is_changed else value

    def place(self, value: Any, slot: Slot, settings: Any) -> Any:
        """Sends each device its own part of a host array or a `QuantizedArray`."""
        if not isinstance(self.whole, NamedSharding):
            return jax.device_put(value, self.whole)
        mesh = self.whole.mesh
        shards = math.prod(mesh.shape[axis] for axis in self.axes)
        quantized = isinstance(value, QuantizedArray)
        names: list[str | None] = [None] * value.ndim
        axes = slot.axes
        if quantized and slot.role in (Role.EMBEDDING, Role.POSITIONS):
            axes = axes[::-1]
        for index, axis in enumerate(axes):
            # A head must stay whole, and with the heads that share its keys.
            if axis is not None and getattr(settings, axis, 0) % shards == 0:
                names[index] = _SHARDED
                break

        leaves, tree = jax.tree.flatten(value)
        leaf_names = value._leaf_axes(tuple(names)) if quantized else [tuple(names)]
        pairs = list(zip(leaves, leaf_names, strict=True))
        even = all(
            leaf.shape[n.index(_SHARDED)] % shards == 0 for leaf, n in pairs if _SHARDED in n
        )

        def send(leaf: Any, names: tuple[str | None, ...]) -> jax.Array:
            spec = PartitionSpec(
                *(self.axes if name and even and self.axes else None for name in names)
            )
            sharding = NamedSharding(mesh, spec)
            return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

        return jax.tree.unflatten(tree, [send(leaf, names) for leaf, names in pairs])
