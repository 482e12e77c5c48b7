"""`activation(x @ up + bias) @ down`, in float32."""

import dataclasses

import jax
import jax.numpy as jnp

from portakern._ops.mlp import mlp
from portakern._rewrite import axes
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Node, Role
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    at_most,
    check_private,
    is_on_mesh,
    precision_of,
)
from portakern._rewrite.patterns.gated_mlp import Formula, _Hidden
from portakern._rewrite.patterns.matmul import Product
from portakern._rewrite.terms import Term, either_order

# The kernel lays both weights out whole, which pays only for many rows and modest weights.
_FEW_ROWS, _LARGEST_WEIGHT = 127, 1 << 21


@dataclasses.dataclass
class _BiasedHidden(_Hidden):
    """A branch is a product, or that plus a bias."""

    def read(self, term: Term, user: Node) -> Formula:
        if _product_and_bias(term) is None:
            return super().read(term, user)
        if not any(known.same(term) for known in self.branches):
            self.branches.append(term)
        return lambda values: values[0]


def _product_and_bias(term: Term) -> tuple[Term, Term] | None:
    for product, bias in either_order(term, "add"):
        if product.op == "dot_general" and bias.source.value.role == Role.STORED:
            return product, bias.source
    return None


def _find(term: Term) -> Match:
    """An MLP that the op cannot take is two `matmul`s, so nothing is reported as left."""
    try:
        return _match(term)
    except Leave as reason:
        raise Mismatch from reason


def _match(term: Term) -> Match:
    down, hidden = Product.read(term), _BiasedHidden()
    if down.batch or not down.columns or down.x.op not in ("div", "max", "mul"):
        raise Mismatch
    formula = hidden.read(down.x, down.node)
    if len(hidden.branches) != 1 or hidden.obstacles:
        raise Mismatch
    product, bias = _product_and_bias(hidden.branches[0]) or (hidden.branches[0], None)
    up, units = Product.read(product, down.depth), set(axes.flat(down.depth))
    operands = [up.x, up.weight, down.weight, *([bias] if bias else [])]
    inputs = [operand.value for operand in operands]
    if (
        up.batch
        or set(axes.flat(up.columns)) != units
        or (bias and set(bias.axes) != units)
        or any(each.dtype != jnp.float32 for each in (*operands, product.core, term))
        or {up.weight.value.role, down.weight.value.role} != {Role.STORED}
        or at_most(axes.size_of(axes.flat(*down.rows)), _FEW_ROWS)
        or not all(at_most(axes.size_of(p.weight.axes), _LARGEST_WEIGHT) for p in (up, down))
        or is_on_mesh(*inputs)
    ):
        raise Mismatch
    activation, _ = hidden.activation(lambda values: formula(values[:1]) * values[1])
    check_private([up.node.outputs[0]], term.value, inputs, "the hidden values")
    precision = precision_of(up.node, down.node)

    def compute(arrays: Operands) -> jax.Array:
        x = arrays.arranged(up.x, *down.rows, up.depth)
        first = arrays.arranged(up.weight, up.depth, down.depth)
        added = arrays.arranged(bias, down.depth) if bias else jnp.zeros(first.shape[1], x.dtype)
        with precision():
            y = mlp(x, first, added, down.matrix(arrays), activation=activation)
        return axes.arrange(y, (*down.rows, tuple(down.columns)), term.layout)

    return Match(term.value, inputs, compute, f"{activation}, by {up.description}")


MLP = Pattern("mlp", ("dot_general",), _find)
