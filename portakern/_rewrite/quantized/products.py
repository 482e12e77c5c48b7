"""The products that a weight meets, whether they are JAX's or inside one of the ops."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax

from portakern._dispatch.computation import Computation, bare
from portakern._dispatch.forward import Forward
from portakern._dispatch.mapped import Mapped
from portakern._dispatch.primitives import call_p
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.graph import Graph, Node, Value, opened
from portakern._rewrite.quantized.tracked import Tracked

_WEIGHTED_OPS = ("matmul", "gated_mlp", "ragged_dot", "linear_cross_entropy")


@dataclasses.dataclass(frozen=True)
class Product:
    """A `dot_general`, a `ragged_dot` or a convolution by patches, of `x` with a weight.

    Attributes:
      free: the dimensions of `x` that the weight lacks.
      batch: the weight's labels that choose which rows of `x` a matrix meets.
      sizes: the rows in each group of a `ragged_dot`.
    """

    weight: Tracked
    x: Any
    x_layout: Layout
    free: Layout
    contracted: list[Axis]
    batch: list[Axis]
    result: Layout
    sizes: Any = None

    @classmethod
    def read(cls, node: Node, operands: Sequence[Any]) -> "Product":
        """If both operands are weights, the right one counts, and `x` is `Tracked` too."""
        if node.name == "ragged_dot_general":
            return cls._ragged(node, *operands)
        if node.name == "conv_general_dilated":
            return cls._by_patches(node, *operands)
        if node.name != "dot_general":
            raise Mismatch
        side = int(isinstance(operands[1], Tracked))
        weight, (contracted, batch) = operands[side], node.params["dimension_numbers"]
        layouts = [list(axes.fresh(value.shape)) for value in node.inputs]
        layouts[side] = list(weight.layout)
        shared = [(*contracted[i], *batch[i]) for i in range(2)]
        for ours, theirs in zip(shared[side], shared[1 - side], strict=True):
            layouts[1 - side][theirs] = weight.layout[ours]
        free = [tuple(g for d, g in enumerate(layouts[i]) if d not in shared[i]) for i in range(2)]
        batched = [weight.layout[d] for d in batch[side]]
        return cls(
            weight,
            operands[1 - side],
            tuple(layouts[1 - side]),
            free[1 - side],
            axes.flat(*(weight.layout[d] for d in contracted[side])),
            axes.flat(*batched),
            (*batched, *free[0], *free[1]),
        )

    @classmethod
    def _ragged(cls, node: Node, x: Any, weight: Any, sizes: Any) -> "Product":
        numbers = node.params["ragged_dot_dimension_numbers"]
        (inputs, depth), batch = numbers.dot_dimension_numbers
        is_usual = [len(value.shape) for value in node.inputs] == [2, 3, 1] and not any(batch)
        if not (is_usual and isinstance(weight, Tracked) and tuple(inputs) == (1,)):
            raise Mismatch
        if len(numbers.rhs_group_dimensions) != 1 or node.params["group_offset"] is not None:
            raise Mismatch
        dimensions = (*numbers.rhs_group_dimensions, *depth)
        groups, rows, columns = (weight.layout[d] for d in (*dimensions, 3 - sum(dimensions)))
        free = axes.fresh(node.inputs[0].shape[:1])
        labels = axes.flat(rows), axes.flat(groups)
        return cls(weight, x, (*free, rows), free, *labels, (*free, columns), sizes)

    @classmethod
    def _by_patches(cls, node: Node, x: Any, weight: Any) -> "Product":
        """A convolution whose windows tile its input, as a vision transformer's first does."""
        params, (image, kernel) = node.params, (value.shape for value in node.inputs)
        x_order, weight_order, result_order = params["dimension_numbers"]
        window = tuple(kernel[d] for d in weight_order[2:])
        counts = [node.outputs[0].shape[d] for d in result_order[2:]]
        ones = (params["feature_group_count"], params["batch_group_count"])
        if not (
            isinstance(weight, Tracked)
            and {*ones, *params["lhs_dilation"], *params["rhs_dilation"]} == {1}
            and not any(map(any, params["padding"]))
            and tuple(params["window_strides"]) == window
            and [image[d] for d in x_order[2:]] == list(map(operator.mul, counts, window))
        ):
            raise Mismatch
        columns, channels, *within = (weight.layout[d] for d in weight_order)
        examples, *patches = free = axes.fresh([image[x_order[0]], *counts])
        x_layout = _placed(x_order, [examples, channels, *map(operator.add, patches, within)])
        result = _placed(result_order, [examples, columns, *patches])
        return cls(weight, x, x_layout, free, axes.flat(channels, *within), [], result)

    def check_folding(self) -> None:
        """A `Mismatch` unless it contracts exactly the rows of the stored matrices."""
        stack = axes.flat(self.weight.stack)
        if set(self.contracted) != set(axes.flat(self.weight.rows)):
            raise Mismatch
        if axes.without(self.batch, stack) or (self.sizes is not None and self.batch != stack):
            raise Mismatch

    def inputs(self, x: Any, *leading: Sequence[Axis]) -> Any:
        """`x` as [*leading, K], in the order of the stored rows."""
        return axes.arrange(x, self.x_layout, (*leading, self.weight.rows))


def _placed(dimensions: Sequence[int], groups: Sequence[tuple[Axis, ...]]) -> Layout:
    return tuple(groups[dimensions.index(dimension)] for dimension in range(len(groups)))


def weighted_op(node: Node) -> Computation:
    """What the node computes, if it calls an op that takes quantized weights."""
    if node.equation.primitive is not call_p:
        raise Mismatch
    inner = computation = node.params["computation"]
    while isinstance(inner, Mapped):
        inner = inner.of
    if not isinstance(inner, Forward) or inner.op.name not in _WEIGHTED_OPS or inner.with_residual:
        raise Mismatch
    return computation


def spelled_out(node: Node) -> Graph:
    """Such an op in plain JAX, where its products can be seen."""
    jaxpr = _traced(weighted_op(node), tuple(bare(value.aval) for value in node.inputs))
    arguments = [Value(variable.aval) for variable in opened(jaxpr).invars]
    return Graph(jaxpr, arguments, (node.equation, *node.callers))


@functools.lru_cache(maxsize=64)
def _traced(computation: Computation, types: tuple[Any, ...]) -> Any:
    return jax.make_jaxpr(functools.partial(_plain, computation))(*types)


def _plain(computation: Any, *arrays: Any) -> Sequence[Any]:
    if isinstance(computation, Mapped):
        mapped = tuple(0 if flag else None for flag in computation.mapped)
        return jax.vmap(functools.partial(_plain, computation.of), mapped)(*arrays)
    given = computation.op.localise(**computation.arguments(arrays))
    # Its portable form goes a tile at a time, which would hide most of an expert's rows.
    if computation.op.name == "ragged_dot" and isinstance(given["rhs"], jax.Array):
        lhs = given["lhs"]
        return [jax.lax.ragged_dot(lhs, given["rhs"].astype(lhs.dtype), given["group_sizes"])]
    return computation.define(arrays)
