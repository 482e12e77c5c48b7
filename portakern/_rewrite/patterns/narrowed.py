"""Under a `compute_format`, the products that no other pattern takes."""

import math

import jax
import jax.numpy as jnp

from portakern._ops.compute_formats import BATCHED, CONVOLUTION, Choice
from portakern._rewrite import axes, formats
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Node, Role, Value
from portakern._rewrite.match import Leave, Match, Operands, Pattern, type_name
from portakern._rewrite.patterns.matmul import Product, as_matmul
from portakern._rewrite.terms import FLOATS, Term, attempt


def _check_is_asked(node: Node) -> None:
    if not formats.asked.get() or any(v.dtype not in FLOATS for v in (*node.inputs, *node.outputs)):
        raise Mismatch


def _find_product(term: Term) -> Match:
    """One whose weight is computed is a `matmul`. One of two batches can only be in bfloat16."""
    _check_is_asked(node := term.node)
    left, right, depth = term.multiplied()
    if not depth:
        raise Mismatch
    columns = axes.without(right.axes, left.axes)
    product = attempt(Product.read, term, columns) if columns else None
    if product and product.columns and not product.batch:
        if (choice := product.choice("matmul")).format is None:
            raise Leave(f"it stays {choice.remark}")
        return as_matmul(term, product)
    sizes = map(axes.size_of, (axes.without(left.axes, right.axes), depth, columns))
    return _in_bfloat16(term, formats.choose(BATCHED, [*sizes], *_operands(node), [node]))


def convolution_choice(node: Node) -> Choice:
    outputs = node.inputs[1].shape[node.params["dimension_numbers"].rhs_spec[0]]
    rows, depth = (math.prod(v.shape) // outputs for v in (node.outputs[0], node.inputs[1]))
    return formats.choose(CONVOLUTION, (rows, depth, outputs), *_operands(node), [node])


def _find_convolution(term: Term) -> Match:
    _check_is_asked(term.node)
    return _in_bfloat16(term, convolution_choice(term.node))


def _operands(node: Node) -> tuple[Value, list[Value]]:
    return node.inputs[0], node.inputs[1:]


def _in_bfloat16(term: Term, choice: Choice) -> Match:
    node = term.node
    if choice.format is None or any(value.role == Role.QUANTIZED for value in node.inputs):
        raise Leave(f"it stays {choice.remark}")

    def compute(operands: Operands) -> jax.Array:
        # A wider result would have a cotangent that makes both gradients' products wide.
        params = node.params | {"preferred_element_type": None}
        narrow = (jnp.asarray(operands[value]).astype(jnp.bfloat16) for value in node.inputs)
        return node.equation.primitive.bind(*narrow, **params)

    types = " by ".join(type_name(value.dtype, *value.shape) for value in node.inputs)
    return Match(term.value, node.inputs, compute, choice.after(types), op=node.name)


OTHER_PRODUCT = Pattern("matmul", ("dot_general",), _find_product)
OTHER_CONVOLUTION = Pattern("dense_conv", ("conv_general_dilated",), _find_convolution)
