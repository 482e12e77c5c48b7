"""The products that a weight meets, whether they are JAX's or inside one of the ops."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import registry
from portakern._dispatch.primitives import call_p
from portakern._dispatch.rules.computation import Computation, bare
from portakern._dispatch.rules.forward import Forward
from portakern._dispatch.rules.mapped import Mapped
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.graph import Graph, Node, Value, opened
from portakern._rewrite.quantized.tracked import Tracked

WEIGHTED_OPS = ("matmul", "gated_mlp", "ragged_dot", "linear_cross_entropy")


@dataclasses.dataclass(frozen=True)
class Product:
    """A `dot_general`, a `ragged_dot` or a convolution, of `x` with a weight.

    Attributes:
      free: the dimensions of `x` that the weight lacks.
      batch: the weight's labels that choose which rows of `x` a matrix meets.
      sizes: the rows in each group of a `ragged_dot`.
      windows: the convolution, unless its windows tile `x`, as a vision transformer's first's do.
        `x_layout` is then that of the windows laid side by side.
    """

    weight: Tracked
    x: Any
    x_layout: Layout
    free: Layout
    contracted: list[Axis]
    batch: list[Axis]
    result: Layout
    sizes: Any = None
    windows: Node | None = None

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
        params = node.params
        x_order, weight_order, result_order = params["dimension_numbers"]
        groups = params["feature_group_count"], params["batch_group_count"]
        if not isinstance(weight, Tracked) or groups != (1, 1) or 0 in node.outputs[0].shape:
            raise Mismatch
        columns, channels, *within = (weight.layout[d] for d in weight_order)
        counts = [node.outputs[0].shape[d] for d in result_order[2:]]
        examples, *patches = free = axes.fresh([node.inputs[0].shape[x_order[0]], *counts])
        x_layout = _placed(x_order, [examples, channels, *map(operator.add, patches, within)])
        result = _placed(result_order, [examples, columns, *patches])
        contracted, windows = axes.flat(channels, *within), None if _is_tiled(node) else node
        return cls(weight, x, x_layout, free, contracted, [], result, windows=windows)

    def check_folding(self) -> None:
        """A `Mismatch` unless it contracts exactly the rows of the stored matrices."""
        stack = axes.flat(self.weight.stack)
        if set(self.contracted) != set(axes.flat(self.weight.rows)):
            raise Mismatch
        if axes.without(self.batch, stack) or (self.sizes is not None and self.batch != stack):
            raise Mismatch

    def inputs(self, x: Any, *leading: Sequence[Axis]) -> Any:
        """`x` as [*leading, K], in the order of the stored rows."""
        x = x if self.windows is None else _side_by_side(self.windows, x)
        return axes.arrange(x, self.x_layout, (*leading, self.weight.rows))


def _is_tiled(convolution: Node) -> bool:
    params, (image, kernel) = convolution.params, (value.shape for value in convolution.inputs)
    x_order, weight_order, _ = params["dimension_numbers"]
    window = tuple(kernel[d] for d in weight_order[2:])
    return (
        {1, *params["lhs_dilation"], *params["rhs_dilation"]} == {1}
        and not any(map(any, params["padding"]))
        and tuple(params["window_strides"]) == window
        and all(image[d] % size == 0 for d, size in zip(x_order[2:], window, strict=True))
    )


def _side_by_side(convolution: Node, x: jax.Array) -> jax.Array:
    """An image that the convolution's windows tile. This is im2col, an axis at a time."""
    params = convolution.params
    x_order, weight_order, result_order = params["dimension_numbers"]
    for i, d in enumerate(x_order[2:]):
        size = convolution.inputs[1].shape[weight_order[2 + i]]
        count = convolution.outputs[0].shape[result_order[2 + i]]
        stride, dilation = params["window_strides"][i], params["rhs_dilation"][i]
        padding = [(0, 0, 0)] * x.ndim
        padding[d] = (*params["padding"][i], params["lhs_dilation"][i] - 1)
        x = jax.lax.pad(x, np.zeros((), x.dtype), padding)
        taps = [
            jax.lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, d)
            for start in range(0, size * dilation, dilation)
        ]
        x = jax.lax.collapse(jnp.stack(taps, d + 1), d, d + 2)
    return x


def _placed(dimensions: Sequence[int], groups: Sequence[tuple[Axis, ...]]) -> Layout:
    return tuple(groups[dimensions.index(dimension)] for dimension in range(len(groups)))


def weighted_op(node: Node) -> Computation:
    """What the node computes, if it calls an op that takes quantized weights, or a user's op."""
    call = _call_of(node)
    if not (is_users_op(node) or call.op.name in WEIGHTED_OPS) or call.with_residual:
        raise Mismatch
    return node.params["computation"]  # type: ignore[no-any-return]


def is_users_op(node: Node) -> bool:
    return not str(_call_of(node).op.__module__).startswith("portakern.")


def needs_floats(node: Node) -> bool:
    """Whether it calls a user's op that has a kernel, which spelling it out would bypass."""
    return is_users_op(node) and bool(registry.kernels(_call_of(node).op))


def _call_of(node: Node) -> Forward:
    call = node.params["computation"] if node.equation.primitive is call_p else None
    while isinstance(call, Mapped):
        call = call.of
    if not isinstance(call, Forward):
        raise Mismatch
    return call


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
