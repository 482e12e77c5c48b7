"""Hands a tracked, quantized weight to the op that can use it as it is."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import dispatch
from portakern._dispatch.rules.computation import Computation
from portakern._dispatch.rules.forward import Forward
from portakern._ops.gated_mlp import gated_mlp
from portakern._ops.matmul import matmul
from portakern._ops.mixing import as_stored
from portakern._ops.ragged_dot import ragged_dot
from portakern._quant import QuantizedArray
from portakern._rewrite import axes
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Node
from portakern._rewrite.match import Leave, precision_of
from portakern._rewrite.quantized.products import WEIGHTED_OPS, Product
from portakern._rewrite.quantized.tracked import Gather, Tracked, follow
from portakern._rewrite.terms import FLOATS

# Each op that takes an `input_format`, with its arguments that may be quantized.
_OPS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "matmul": (matmul, ("w",)),
    "gated_mlp": (gated_mlp, ("gate", "up", "down")),
    "ragged_dot": (ragged_dot, ("rhs",)),
}


def multiply(node: Node, input_format: str | None, operands: Sequence[Any]) -> jax.Array:
    """A `Product` that contracts the weight's rows."""
    product = Product.read(node, operands)
    weight, dtypes = product.weight, (product.x.dtype, node.outputs[0].dtype)
    if any(dtype not in FLOATS for dtype in dtypes):
        raise Mismatch
    try:
        precision = precision_of(node)
    except Leave as reason:
        raise Mismatch from reason
    x, result = product.x.astype(jnp.promote_types(*dtypes)), product.free
    if weight.factor != 1 and x.dtype == jnp.float16:  # The factor may bring a sum into range.
        x = x.astype(jnp.float32)
    with precision():
        if product.sizes is None and not weight.stack:
            w, skipped = _covering(weight, weight.matrices)
            y = matmul(product.inputs(x, *product.free), w, input_format=input_format)
        else:
            sizes, rows = product.sizes, axes.flat(*product.free)
            if sizes is None:
                sizes = jnp.full(axes.size_of(weight.stack), axes.size_of(rows), jnp.int32)
                rows = [*weight.stack, *rows]
            (w, skipped), result = _covering(weight, weight.flat_stack()), (tuple(rows),)
            y = ragged_dot(product.inputs(x, rows), w, sizes, input_format=input_format)
    return axes.arrange(weight.scaled(y[..., skipped:]), (*result, weight.columns), product.result)


def call_op(computation: Computation, input_format: str | None, operands: Sequence[Any]) -> Any:
    """An op's results, if each weight among its operands is arranged as it is stored."""
    if not isinstance(computation, Forward) or computation.op.name not in WEIGHTED_OPS:
        raise Mismatch
    op, given = computation.op, computation.arguments(operands)
    function, names = _OPS.get(op.name, (None, ("w",)))
    for name in (name for name, value in given.items() if isinstance(value, Tracked)):
        if name not in names:
            raise Mismatch
        given[name] = _as_operand(given[name], given.get("transposed", False))
    with jax.default_matmul_precision(computation.precision):
        if function is None:
            given["x"], given["w"] = as_stored(given["x"], given["w"])
            return dispatch(
                op, computation.required, **given | {"transposed": False, "compute_format": None}
            )
        given = op.localise(**given)
        options = {name: given[name] for name in op.options if name != "transposed"}
        options["input_format"] = options["input_format"] or input_format
        arrays = (given[name] for name in op.arrays)
        return [function(*arrays, **options, implementation=computation.required)]


def look_up(gather: Gather, operands: Sequence[Any]) -> jax.Array:
    """Reads only the columns that are asked for, or only the matrices."""
    table, node = operands[0], gather.node
    if not isinstance(table, Tracked):
        raise Mismatch
    if not table.stack and axes.flat(table.layout[gather.dimension]) == axes.flat(table.columns):
        last = axes.size_of(table.columns) - 1
        indices = gather.indices(operands)
        wide = indices if indices.dtype.itemsize >= 4 else indices.astype(jnp.int32)
        values = table.matrices._columns(jnp.clip(wide, 0, last) + table.first_column)
        values = table.scaled(values)
        values = axes.arrange(values, (*gather.labels, table.rows), gather.layout(table.layout))
    elif gather.fills:
        (picked,) = follow(node, operands)
        values = picked.arranged(picked.matrices.dequantize())
    else:
        raise Mismatch
    if not gather.fills:
        return values
    dimensions = list(node.params["dimension_numbers"].start_index_map)
    limits = np.subtract(node.inputs[0].shape, node.params["slice_sizes"])[dimensions]
    inside = ((operands[1] >= 0) & (operands[1] <= limits.astype(np.int32))).all(-1)
    inside = axes.arrange(inside, gather.labels, gather.layout(table.layout), compact=True)
    fill = node.params["fill_value"]
    return jnp.where(inside, values, jnp.nan if fill is None else fill)


def _as_operand(weight: Tracked, transposed: bool) -> QuantizedArray:
    layout = weight.layout[::-1] if transposed else weight.layout
    stored = (weight.stack, weight.rows, weight.columns)
    if [axes.flat(group) for group in ((), *layout)[-3:]] != list(map(axes.flat, stored)):
        raise Mismatch
    w, skipped = _covering(weight, weight.flat_stack() if len(layout) == 3 else weight.matrices)
    if skipped or weight.factor != 1:
        raise Mismatch
    return w


def _covering(weight: Tracked, w: QuantizedArray) -> tuple[QuantizedArray, int]:
    """The tiles that hold the columns in use, and how many others come before those."""
    width, end = w.codes.shape[-1], weight.first_column + axes.size_of(weight.columns)
    if not weight.first_column and end == w.shape[-1]:
        return w, 0
    tiles = slice(weight.first_column // width, -(-end // width))
    cut = jax.tree.map(lambda leaf: leaf[..., tiles, :, :], w._replace(row_order=None))
    padding = (w.padding[0], -end % width)
    cut = cut._replace(padding=padding, row_order=w.row_order)
    return cut, weight.first_column % width
