"""A product with a weight, in any einsum spelling."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from portakern._ops.compute_formats import Choice
from portakern._ops.matmul import matmul, matmul_transposed
from portakern._ops.ragged_dot import ragged_dot
from portakern._rewrite import axes, formats
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.graph import Node, Role
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    at_most,
    float_type,
    is_on_mesh,
    precision_of,
    type_name,
)
from portakern._rewrite.terms import Term


@dataclasses.dataclass(frozen=True)
class Product:
    """`x @ weight`, where `x` has the labels `rows` and `depth`, and both have `batch`."""

    node: Node
    x: Term
    weight: Term
    rows: Layout
    depth: list[Axis]
    columns: list[Axis]
    batch: list[Axis]

    @classmethod
    def read(cls, term: Term, columns: Sequence[Axis] = ()) -> "Product":
        """The weight is the operand that has `columns`, or else the one that is stored."""
        left, right, contracted = term.multiplied()
        if not contracted:
            raise Mismatch
        x, weight = sorted((left, right), key=lambda t: _likeness(t, contracted, columns))
        if weight.value.role == Role.COMPUTED and not columns:
            raise Mismatch
        weight = weight.source
        if axes.without(contracted, weight.axes) or axes.without(
            term.core.axes, x.axes + weight.axes
        ):
            raise Mismatch
        depth, columns = axes.among(weight.axes, contracted), axes.without(weight.axes, x.axes)
        batch = axes.without(weight.axes, depth + columns)
        rows = tuple(tuple(kept) for g in x.layout if (kept := axes.without(g, weight.axes)))
        return cls(term.node, x.narrow, weight, rows, depth, columns, batch)

    @property
    def is_transposed(self) -> bool:
        """Whether the weight is stored as [columns, depth]."""
        return bool(self.columns) and self.weight.axes == axes.flat(self.columns, self.depth)

    @property
    def description(self) -> str:
        return type_name(self.weight.dtype, *self.weight.value.shape)

    def choice(self, op: str, *others: "Product") -> Choice:
        """Its format in `op`, which may compute `others` too."""
        sizes = map(axes.size_of, (axes.flat(*self.rows), self.depth, self.columns))
        weights, nodes = zip(*((p.weight.value, p.node) for p in (self, *others)), strict=True)
        return formats.choose(op, [*sizes], self.x.value, weights, nodes)

    def input(self, operands: Operands, dtype: Any) -> Any:
        return operands.arranged(self.x, *self.rows, self.depth).astype(dtype)

    def matrix(self, operands: Operands, *, transposed: bool = False) -> Any:
        sides = (self.columns, self.depth) if transposed else (self.depth, self.columns)
        return operands.arranged(self.weight, *sides)


def _likeness(term: Term, contracted: list[Axis], columns: Sequence[Axis]) -> tuple[Any, ...]:
    """Ranks an operand as a weight. For floats, either choice gives the same product."""
    has_columns = bool(axes.among(term.axes, columns))
    return has_columns, term.value.role, bool(axes.without(term.axes, contracted))


def _find(term: Term) -> Match:
    return as_matmul(term, Product.read(term))


def as_matmul(term: Term, product: Product) -> Match:
    weight = product.weight
    float_type(weight)
    dtype, precision = float_type(product.x, term), precision_of(product.node)
    if not product.columns:
        raise Mismatch
    stack, choice = _stack(product), product.choice("ragged_dot" if product.batch else "matmul")
    stack = (
        stack if product.batch or not choice.format else []
    )  # Rounding copies the weight anyway.

    def multiply(operands: Operands) -> Any:
        x = product.input(operands, dtype)
        w = product.matrix(operands, transposed=product.is_transposed)
        with precision():
            function = matmul_transposed if product.is_transposed else matmul
            y = function(x, w, compute_format=choice.format)
        return axes.arrange(y, (*product.rows, tuple(product.columns)), term.layout)

    def multiply_stack(operands: Operands) -> Any:
        rows, columns = axes.flat(*product.rows), axes.without(product.columns, stack)
        x = operands.arranged(product.x, stack + rows, product.depth).astype(dtype)
        w = operands.arranged(weight, stack, product.depth, columns)
        sizes = jnp.full(axes.size_of(stack), axes.size_of(rows), jnp.int32)
        with precision():
            y = ragged_dot(x, w, sizes, compute_format=choice.format)
        return axes.arrange(y, (tuple(stack + rows), tuple(columns)), term.layout)

    return Match(
        term.value,
        [product.x.value, weight.value],
        multiply_stack if stack else multiply,
        choice.after(f"by {product.description}"),
        op="ragged_dot" if stack else None,
    )


def _stack(product: Product) -> list[Axis]:
    """The labels along which the weight is better taken as a stack of matrices, if any."""
    stored = product.weight.axes
    leading = stored[: stored.index(product.depth[0])]
    trailing = axes.without(product.columns, leading)
    is_stack = bool(leading and trailing) and stored == axes.flat(leading, product.depth, trailing)
    is_sharded = is_on_mesh(product.x.value, product.weight.value)
    if product.batch:
        if product.x.value.role >= product.weight.value.role:
            raise Mismatch
        if is_sharded or not is_stack or axes.without(product.batch, leading):
            raise Leave(
                "a batch of weights must be stored as [batch, inputs, outputs], on one device"
            )
        return leading
    # Such as [heads, inputs, head size]. A copy of a few rows for each head is cheaper than
    # transposing the weight.
    rows = axes.size_of(axes.flat(*product.rows))
    is_float = product.weight.value.role != Role.QUANTIZED
    is_cheaper = at_most(rows, axes.size_of(trailing))
    return leading if is_stack and is_float and is_cheaper and not is_sharded else []


MATMUL = Pattern("matmul", ("dot_general",), _find)
