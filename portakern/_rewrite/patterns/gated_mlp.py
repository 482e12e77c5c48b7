"""`(activation(x @ gate) * (x @ up)) @ down`."""

import dataclasses
from typing import Any

import jax

from portakern._ops.gated_mlp import by_three_matmuls, gated_mlp
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Role, differentiated_as
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    at_most,
    check_private,
    describe,
    float_type,
    is_cheap_to_copy,
    precision_of,
)
from portakern._rewrite.patterns.matmul import Product
from portakern._rewrite.readers.activations import OBSTACLES, Hidden
from portakern._rewrite.terms import Term


@dataclasses.dataclass(frozen=True)
class _Branch:
    """A product, or the part of its columns from `start` on, where one weight holds both."""

    product: Product
    hidden: list[Axis]  # the labels of the part
    fused: list[Axis]  # those of the dimension that it was cut from
    kept: list[Axis]  # those that are left of that dimension
    start: int = 0

    @classmethod
    def read(cls, term: Term, hidden: list[Axis]) -> "_Branch":
        if term.op == "dot_general":
            return cls(Product.read(term, hidden), hidden, [], [])
        node, layout = term.node, list(term.core.layout)
        whole, index = node.inputs[0], node.outputs.index(term.core.value)
        if node.name == "slice":
            cut = [d for d, size in enumerate(whole.shape) if size != term.core.value.shape[d]]
            if len(cut) != 1 or any(stride != 1 for stride in node.params["strides"] or ()):
                raise Mismatch
            dimension, start = cut[0], node.params["start_indices"][cut[0]]
        elif node.name == "split":
            dimension, start = node.params["axis"], sum(node.params["sizes"][:index])
        else:
            dimension, start = node.params["axis"], index
            layout.insert(dimension, ())
        kept, layout[dimension] = layout[dimension], axes.fresh([whole.shape[dimension]])[0]
        product = Product.read(term.with_(whole, layout), [*layout[dimension], *hidden])
        return cls(product, hidden, list(layout[dimension]), list(kept), start)

    @property
    def is_whole(self) -> bool:
        """Whether its columns are just the hidden labels."""
        wanted = axes.flat(self.fused, axes.without(self.hidden, self.kept))
        is_within = not axes.without(self.kept, self.hidden)
        return is_within and set(axes.flat(self.product.columns)) == set(wanted)

    def matrix(self, operands: Operands) -> Any:
        weight, depth = self.product.weight, self.product.depth
        if not self.fused:
            return operands.arranged(weight, depth, self.hidden)
        others = axes.without(self.hidden, self.kept)
        w = operands.arranged(weight, depth, self.fused, others)
        w = jax.lax.slice_in_dim(w, self.start, self.start + axes.size_of(self.kept), axis=1)
        layout = (tuple(depth), tuple(self.kept), tuple(others))
        return axes.arrange(w, layout, (depth, self.hidden))


def _find(term: Term) -> Match:
    down, hidden = Product.read(term), Hidden()
    if down.batch or not down.columns or down.x.op not in ("div", "mul", *OBSTACLES):
        raise Mismatch
    formula = hidden.read(down.x, down.node)
    if len(hidden.branches) != 2:
        raise Mismatch
    branches = [_Branch.read(branch, down.depth) for branch in hidden.branches]
    if not all(branch.is_whole and not branch.product.batch for branch in branches):
        raise Mismatch
    first, second = (branch.product for branch in branches)
    if not _same_input(first, second):
        raise Mismatch
    if hidden.obstacles:
        raise Leave(
            f"its hidden values pass through {describe(hidden.obstacles[0])}, and the op has no "
            "biases, clamps or dropout"
        )
    activation, gate = hidden.activation(formula)
    products = (first, second, down)
    rows = axes.size_of(axes.flat(*down.rows))
    for product in products:
        float_type(product.weight)
        is_quantized = product.weight.value.role == Role.QUANTIZED
        is_fused = product is not down and any(branch.fused for branch in branches)
        is_moved = not is_quantized and product.weight.axes != axes.flat(
            product.depth, product.columns
        )
        if (is_fused or is_moved) and (is_quantized or not is_cheap_to_copy(product.weight, rows)):
            raise Leave(
                "a weight would be copied at each call; store gate, up and down apart, each as "
                "[inputs, outputs]"
            )
    dtype = float_type(first.x, second.x, down.x, term)
    precision = precision_of(*(product.node for product in products))
    inputs = [first.x.value, *(product.weight.value for product in products)]
    starts = [product.node.outputs[0] for product in (first, second)]
    check_private(starts, term.value, inputs, "the hidden values")
    # Computing them again saves little while they are smaller than the weights' gradients.
    are_few = at_most(rows, axes.size_of(first.depth))
    choice = first.choice("matmul", second, down)

    def fused(*arrays: jax.Array) -> jax.Array:
        with precision():
            return gated_mlp(*arrays, activation=activation, compute_format=choice.format)

    def keeping_hidden_values(x: jax.Array, gate: Any, up: Any, down: Any) -> jax.Array:
        with precision():
            return by_three_matmuls(x, gate, up, down, activation)

    multiply = (
        differentiated_as(fused, keeping_hidden_values) if are_few and not choice.format else fused
    )

    def compute(operands: Operands) -> Any:
        x = operands.arranged(first.x, *down.rows, first.depth).astype(dtype)
        gating, up = (branches[index].matrix(operands) for index in (gate, 1 - gate))
        y = multiply(x, gating, up, down.matrix(operands))
        return axes.arrange(y, (*down.rows, tuple(down.columns)), term.layout)

    return Match(term.value, inputs, compute, choice.after(f"{activation}, by {first.description}"))


def _same_input(first: Product, second: Product) -> bool:
    """Each has labels of its own for the depth, so those are compared by their places."""

    def places(product: Product) -> list[Any]:
        depth = axes.flat(product.depth)
        return [(depth.index(a), a.size) if a in depth else a for a in product.x.core.axes]

    return first.x.core.value is second.x.core.value and places(first) == places(second)


GATED_MLP = Pattern("gated_mlp", ("dot_general",), _find)
