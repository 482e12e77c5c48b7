"""How a weight of any rank is folded into the matrices [..., K, N] that are stored."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import PartitionSpec


@dataclasses.dataclass(frozen=True)
class View:
    """The way back from the matrices to the weight: K and N are split, and the axes are permuted.

    It holds no size that slicing the leaves could change.

    Attributes:
      inner_rows: the sizes of the axes that make up K, less the first.
      inner_columns: likewise for N.
      order: the permutation of the last axes. Any axes before those stay where they are.
    """

    inner_rows: tuple[int, ...] = ()
    inner_columns: tuple[int, ...] = ()
    order: tuple[int, ...] = ()

    def axes(self, matrix_rank: int) -> tuple[tuple[int, ...], ...]:
        """The weight's axes that stack the matrices, those that make up K, and those of N."""
        stored = tuple(map(int, np.argsort(self._permutation(matrix_rank))))
        columns = matrix_rank - 1 + len(self.inner_rows)
        return stored[: matrix_rank - 2], stored[matrix_rank - 2 : columns], stored[columns:]

    def shape(self, matrices: Sequence[int]) -> tuple[int, ...]:
        split = self._split(matrices)
        return tuple(split[axis] for axis in self._permutation(len(matrices)))

    def unfold(self, matrices: Any) -> Any:
        split = matrices.reshape(self._split(matrices.shape))
        return split.transpose(self._permutation(matrices.ndim))

    def matrix_spec(self, spec: PartitionSpec, matrix_rank: int) -> PartitionSpec:
        """A spec of the weight as one of its matrices."""
        stack, rows, columns = self.axes(matrix_rank)
        entries = dict(enumerate(spec))
        for first, *inner in (rows, columns):
            for axis in (axis for axis in inner if entries.get(axis) is not None):
                raise ValueError(
                    f"{spec} shards axis {axis} of a quantized weight that stores it inside axis "
                    f"{first}. Shard axis {first} instead."
                )
        return PartitionSpec(*map(entries.get, (*stack, rows[0], columns[0])))

    def _split(self, matrices: Sequence[int]) -> tuple[int, ...]:
        *stack, rows, columns = matrices
        first_row = rows // math.prod(self.inner_rows)
        first_column = columns // math.prod(self.inner_columns)
        return (*stack, first_row, *self.inner_rows, first_column, *self.inner_columns)

    def _permutation(self, matrix_rank: int) -> tuple[int, ...]:
        kept = matrix_rank + len(self.inner_rows) + len(self.inner_columns) - len(self.order)
        return (*range(kept), *(kept + axis for axis in self.order))


@dataclasses.dataclass(frozen=True)
class Folding:
    """A weight's shape, with the axes that stack its matrices and those that make up K."""

    shape: tuple[int, ...]
    stack: tuple[int, ...]
    rows: tuple[int, ...]

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(a for a in range(len(self.shape)) if a not in self.stack + self.rows)

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        rows, columns = (math.prod(self._sizes(axes)) for axes in (self.rows, self.columns))
        return (*self._sizes(self.stack), rows, columns)

    @property
    def view(self) -> View | None:
        """None if the weight is its own matrices."""
        order = np.argsort(self.stack + self.rows + self.columns)
        kept = int(np.cumprod(order == np.arange(len(order))).sum())
        moved = tuple(int(axis) - kept for axis in order[kept:])
        view = View(self._sizes(self.rows[1:]), self._sizes(self.columns[1:]), moved)
        return None if view == View() else view

    def matrix(self, weight: Any, index: tuple[int, ...]) -> Any:
        """The [K, N] at `index` in the stack, with no copy of the others."""
        picked = dict(zip(self.stack, index, strict=True))
        part = weight[tuple(picked.get(axis, slice(None)) for axis in range(weight.ndim))]
        order = np.argsort(np.argsort(self.rows + self.columns))
        return part.transpose(*map(int, order)).reshape(self.matrix_shape[-2:])

    def matrices(self, weight: Any) -> Any:
        return weight.transpose(self.stack + self.rows + self.columns).reshape(self.matrix_shape)

    def _sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)
