"""How a named dimension is split over a mesh, as one shard's program sees it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes of one dimension. With none, the dimension is whole.

    Attributes:
      axes: their names, from the major one.
      mesh: the name and size of each of the mesh's axes.
    """

    axes: tuple[str, ...] = ()
    mesh: tuple[tuple[str, int], ...] = ()

    @property
    def count(self) -> int:
        return math.prod(size for axis, size in self.mesh if axis in self.axes)

    def index(self) -> Any:
        return jax.lax.axis_index(self.axes) if self.axes else 0

    def send(self, arrays: Any, target: Callable[[int], int]) -> Any:
        """Each shard sends its arrays to the shard `target(index)`, modulo the count."""
        # jax versions disagree on how `ppermute` numbers axes that are not in the mesh's order.
        own = {axis: size for axis, size in self.mesh if axis in self.axes}
        grid = np.arange(self.count).reshape(list(own.values()))
        numbers = grid.transpose([list(own).index(axis) for axis in self.axes]).ravel().tolist()
        pairs = [(numbers[i], numbers[target(i) % self.count]) for i in range(self.count)]
        if all(source == destination for source, destination in pairs):
            return arrays
        return jax.lax.ppermute(arrays, tuple(own), pairs)


# By the dimension's name. Those that are whole are left out.
Splits = Mapping[str, Split]
