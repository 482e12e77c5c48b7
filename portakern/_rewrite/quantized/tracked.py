"""A weight on its way from the arguments to its uses, through reshapes, casts and indexing."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from portakern._quant.view import Folding
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.constants import Constants
from portakern._rewrite.graph import Node
from portakern._rewrite.terms import FLOATS

SCALINGS = ("div", "mul", "neg")
_UNCHANGED = ("copy", "name", "portakern_untrainable", "pvary", "reshard", "sharding_constraint")
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["matrices"],
    meta_fields=["layout", "stack", "rows", "columns", "first_column", "factor", "source"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Tracked:
    """Stands for an array that holds some of a weight's matrices, in any arrangement.

    Attributes:
      matrices: a tree whose leaves have a leading axis for each label in `stack`.
      layout: the labels of the array's dimensions.
      stack, rows, columns: the labels, in the order in which they are stored.
      first_column: where in each matrix the array's columns start.
      factor: a number by which the code has multiplied the matrices.
      source: whatever tells the weights apart.
    """

    matrices: Any
    layout: Layout
    stack: tuple[Axis, ...] = ()
    rows: tuple[Axis, ...] = ()
    columns: tuple[Axis, ...] = ()
    first_column: int = 0
    factor: float = 1.0
    source: Any = None

    @classmethod
    def of(cls, matrices: Any, folding: Folding, source: Any = None) -> Self:
        layout = axes.fresh(folding.shape)
        stack, rows, columns = (
            tuple(label for axis in group for label in layout[axis])
            for group in (folding.stack, folding.rows, folding.columns)
        )
        matrices = _restacked(matrices, len(folding.stack), [label.size for label in stack])
        return cls(matrices, layout, stack, rows, columns, source=source)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def flat_stack(self) -> Any:
        """`matrices` with exactly one leading axis."""
        return _restacked(self.matrices, len(self.stack), [axes.size_of(self.stack)])

    def arranged(self, matrices: Any) -> Any:
        """The array, from the values of the whole matrices [..., K, N]."""
        used = matrices[..., self.first_column : self.first_column + axes.size_of(self.columns)]
        return axes.arrange(self.scaled(used), (self.stack, self.rows, self.columns), self.layout)

    def scaled(self, array: Any) -> Any:
        """Applies `factor` to what is linear in the stored values."""
        return array if self.factor == 1 else array * self.factor

    def reshaped(self, shape: Sequence[int]) -> Self:
        return self.replace(layout=axes.regroup(axes.flat(*self.layout), shape))

    def sliced(self, dimension: int, start: Any, size: int) -> Self:
        """As `dynamic_slice_in_dim`."""
        labels, columns = axes.flat(self.layout[dimension]), axes.flat(self.columns)
        (new,) = axes.fresh([size])
        if isinstance(start, int) and labels == columns[: len(labels)]:
            inner = columns[len(labels) :]
            first = self.first_column + start * axes.size_of(inner)
            return self.relabelled(dimension, new, columns=(*new, *inner), first_column=first)
        axis = self._stack_axis(dimension)
        cut = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, axis), self)
        return cut._picked(dimension, axis, new)

    def taken(self, dimension: int, indices: Any, labels: Sequence[Axis]) -> Self:
        """The dimension becomes `labels`, those of `indices`, which are clamped."""
        axis = self._stack_axis(dimension)
        cut = jax.tree.map(lambda x: jnp.take(x, indices.ravel(), axis, mode="clip"), self)
        whole = (Axis(indices.size, tuple(labels)),) if labels else ()
        return cut._picked(dimension, axis, whole)

    def scanned(self) -> Self:
        """Its leaves have the first dimension first, and the rest describes one slice."""
        if not self.layout[0]:
            return jax.tree.map(lambda x: x[None], self.replace(layout=self.layout[1:]))
        axis = self._stack_axis(0)
        rest = self.replace(layout=self.layout[1:], stack=_spliced(self.stack, axis, ()))
        return jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), rest)

    def relabelled(self, dimension: int, labels: Iterable[Axis], **changes: Any) -> Self:
        return self.replace(layout=_spliced(self.layout, dimension, [tuple(labels)]), **changes)

    def _stack_axis(self, dimension: int) -> int:
        for axis, label in enumerate(self.stack):
            if axes.flat([label]) == axes.flat(self.layout[dimension]):
                return axis
        raise Mismatch

    def _picked(self, dimension: int, axis: int, new: tuple[Axis, ...]) -> Self:
        picked = self.relabelled(dimension, new, stack=_spliced(self.stack, axis, new))
        return picked if new else jax.tree.map(lambda x: x.squeeze(axis), picked)


def _spliced(items: tuple[Any, ...], index: int, new: Iterable[Any]) -> tuple[Any, ...]:
    return (*items[:index], *new, *items[index + 1 :])


def _restacked(matrices: Any, count: int, sizes: list[int]) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape((*sizes, *leaf.shape[count:])), matrices)


def follow(node: Node, operands: Sequence[Any]) -> list[Tracked]:
    """The results of a node that hands on a weight, or parts of it. Any other is a `Mismatch`."""
    if node.name in SCALINGS:
        return [_times_a_number(node, operands)]
    weight, params = operands[0], node.params
    if not isinstance(weight, Tracked):
        raise Mismatch
    if node.name in _UNCHANGED or (
        node.name == "convert_element_type" and node.outputs[0].dtype in FLOATS
    ):
        return [weight]
    if node.name == "stop_gradient":
        return [jax.lax.stop_gradient(weight)]
    if node.name == "transpose":
        return [weight.replace(layout=tuple(weight.layout[d] for d in params["permutation"]))]
    if node.name in _RESHAPES and not (node.name == "reshape" and params["dimensions"]):
        return [weight.reshaped(node.outputs[0].shape)]
    if node.name == "gather":
        gather = Gather.read(node)
        indices, labels = gather.indices(operands), axes.flat(*gather.labels)
        taken = weight.taken(gather.dimension, indices, labels)
        return [taken.replace(layout=gather.layout(weight.layout))]
    parts = []
    for output, ranges in zip(node.outputs, _ranges(node, operands), strict=True):
        part = weight
        for dimension, (start, size) in ranges.items():
            if size == 0:
                raise Mismatch
            if size != node.inputs[0].shape[dimension]:
                part = part.sliced(dimension, start, size)
        parts.append(part.reshaped(output.shape))
    return parts


def _times_a_number(node: Node, operands: Sequence[Any]) -> Tracked:
    """As `w / 8` is. The number must be known now."""
    side = int(node.name == "mul" and not isinstance(operands[0], Tracked))
    weight = operands[side]
    number = -1.0 if node.name == "neg" else Constants().number(node.inputs[1 - side])
    if not isinstance(weight, Tracked) or node.inputs[side].shape != node.outputs[0].shape:
        raise Mismatch
    if not number or not math.isfinite(number):
        raise Mismatch
    return weight.replace(factor=weight.factor * (1 / number if node.name == "div" else number))


def _ranges(node: Node, operands: Sequence[Any]) -> list[dict[int, tuple[Any, int]]]:
    """For each result, its start and its size along the dimensions that may be cut."""
    params, shape = node.params, node.outputs[0].shape if node.outputs else ()
    if node.name == "slice" and set(params["strides"] or [1]) == {1}:
        return [dict(enumerate(zip(map(int, params["start_indices"]), shape, strict=True)))]
    if node.name == "dynamic_slice":
        return [dict(enumerate(zip(operands[1:], shape, strict=True)))]
    if node.name == "unstack":
        return [{params["axis"]: (index, 1)} for index in range(len(node.outputs))]
    if node.name == "split":
        sizes = list(map(int, params["sizes"]))
        return [{params["axis"]: (sum(sizes[:i]), size)} for i, size in enumerate(sizes)]
    raise Mismatch


class Gather(NamedTuple):
    """A `gather` or a `dynamic_slice` that picks single places along one dimension."""

    node: Node
    dimension: int
    labels: Layout  # of the indices

    @classmethod
    def read(cls, node: Node) -> "Gather":
        if node.name not in ("gather", "dynamic_slice"):
            raise Mismatch
        sizes = node.params["slice_sizes"]
        cut = [d for d, size in enumerate(node.inputs[0].shape) if size != sizes[d]]
        if len(cut) != 1 or sizes[cut[0]] != 1 or 0 in node.outputs[0].shape:
            raise Mismatch
        if node.name == "dynamic_slice":
            return cls(node, cut[0], ())
        numbers = node.params["dimension_numbers"]
        if numbers.operand_batching_dims or cut[0] not in numbers.start_index_map:
            raise Mismatch
        return cls(node, cut[0], axes.fresh(node.inputs[1].shape[:-1]))

    @property
    def fills(self) -> bool:
        """Whether an index out of range gives a fill value. Otherwise it is clamped."""
        return self.node.params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP

    def indices(self, operands: Sequence[Any]) -> Any:
        if self.node.name == "dynamic_slice":
            return operands[1 + self.dimension]
        place = self.node.params["dimension_numbers"].start_index_map.index(self.dimension)
        return None if operands[1] is None else operands[1][..., place]

    def layout(self, operand: Layout) -> Layout:
        """The result's, given the operand's."""
        kept = _spliced(operand, self.dimension, [()])
        if self.node.name == "dynamic_slice":
            return kept
        numbers = self.node.params["dimension_numbers"]
        slices = iter(g for d, g in enumerate(kept) if d not in numbers.collapsed_slice_dims)
        places, rank = iter(self.labels), len(self.node.outputs[0].shape)
        return tuple(next(slices if d in numbers.offset_dims else places) for d in range(rank))
