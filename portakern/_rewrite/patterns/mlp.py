"""`activation(x @ w + bias)` in float32, and that times a second weight."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from portakern._ops.mlp import dense, mlp, rounded_dense
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Node, Role, Value
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    at_most,
    check_private,
    is_cheap_to_copy,
    is_on_mesh,
    precision_of,
)
from portakern._rewrite.patterns.matmul import Product
from portakern._rewrite.readers.activations import SMOOTH, Formula, Hidden
from portakern._rewrite.terms import MOVES, Term, either_order

# The kernels lay each weight out whole, which pays only for many rows and modest weights. Few rows
# stay in the cache anyway, and beside a larger product, a pass over its result costs little.
_FEW_ROWS, _LARGEST_WEIGHT, _WEIGHTS_PER_ROW = 127, 1 << 21, 512
_LAST_STEPS = ("add", "custom_jvp_call", "div", "mul")
_MOST_STEPS = 24


@dataclasses.dataclass
class _BiasedHidden(Hidden):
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


@dataclasses.dataclass(frozen=True)
class _Layer:
    product: Product
    bias: Term | None
    activation: str

    @classmethod
    def read(cls, term: Term, units: list[Axis]) -> "_Layer":
        """`units` are the labels of its columns, if those are known."""
        hidden = _BiasedHidden()
        formula = hidden.read(term, term.node)
        if len(hidden.branches) != 1 or hidden.obstacles or hidden.types - {jnp.dtype("float32")}:
            raise Mismatch
        (branch,) = hidden.branches
        result, bias = _product_and_bias(branch) or (branch, None)
        product = Product.read(result, units or (bias.axes if bias else []))
        columns = set(axes.flat(product.columns))
        if (
            not _is_taken(product)
            or (units and set(axes.flat(units)) != columns)
            or (bias and set(bias.axes) != columns)
            or any(each and each.dtype != jnp.float32 for each in (bias, term, branch.core))
        ):
            raise Mismatch
        if not hidden.types:
            return cls(product, bias, "identity")
        return cls(product, bias, hidden.activation(lambda v: formula(v[:1]) * v[1])[0])

    @property
    def inputs(self) -> list[Value]:
        return [term.value for term in (self.product.x, self.product.weight, self.bias) if term]

    def arrays(self, operands: Operands, units: list[Axis], transposed: bool) -> list[jax.Array]:
        x, depth = self.product.input(operands, jnp.float32), self.product.depth
        w = operands.arranged(self.product.weight, *[depth, units][:: -1 if transposed else 1])
        if self.bias is None:
            return [x, w, jnp.zeros(axes.size_of(units), jnp.float32)]
        return [x, w, operands.arranged(self.bias, units)]

    @property
    def detail(self) -> str:
        parts = ["bias"] * (self.bias is not None) + [self.activation]
        words = [*(p for p in parts if p != "identity"), f"by {self.product.description}"]
        return self.product.choice("matmul").after(", ".join(words))


def _is_taken(product: Product) -> bool:
    rows, size = axes.size_of(axes.flat(*product.rows)), axes.size_of(product.weight.axes)
    is_in_order = product.weight.axes == axes.flat(product.depth, product.columns)
    is_modest = at_most(size, _LARGEST_WEIGHT)
    pays = is_modest and not at_most(rows, max(_FEW_ROWS, (size - 1) // _WEIGHTS_PER_ROW))
    return (
        bool(product.columns)
        and not product.batch
        and product.weight.value.role == Role.STORED
        and product.x.dtype == product.weight.dtype == product.node.outputs[0].dtype == jnp.float32
        and (pays or _is_rounded(product))
        and (is_in_order or product.is_transposed or is_cheap_to_copy(product.weight, rows))
        and not is_on_mesh(product.x.value, product.weight.value)
    )


def _is_rounded(product: Product) -> bool:
    return product.choice("matmul").format is not None


def _ends(product: Term) -> list[Value]:
    """What follows elementwise from the product and from stored values alone, the last first."""
    found, waiting = [product.value], set(product.value.users)
    while waiting and len(found) < _MOST_STEPS:
        waiting.remove(node := min(waiting, key=lambda node: node.position))
        is_closed = all(v in found or v.role == Role.STORED or not v.shape for v in node.inputs)
        if is_closed and node.name in (*SMOOTH, *MOVES, *_LAST_STEPS) and len(node.outputs) == 1:
            found += node.outputs
            waiting.update(node.outputs[0].users)
    return [value for value in found[::-1] if value.node and value.node.name in _LAST_STEPS]


def _find_dense(term: Term) -> Match:
    """What the op cannot take is a `matmul`, so nothing is reported as left."""
    for end in _ends(term):
        try:
            return _dense(Term.of(end, term.constants))
        except (Leave, Mismatch):
            continue
    raise Mismatch


def _dense(term: Term) -> Match:
    layer = _Layer.read(term, [])
    product = layer.product
    check_private(product.node.outputs, term.value, layer.inputs, "the product's results")
    precision, transposed = precision_of(product.node), product.is_transposed
    format = product.choice("matmul").format
    function = functools.partial(rounded_dense, compute_format=format) if format else dense

    def compute(operands: Operands) -> jax.Array:
        arrays = layer.arrays(operands, product.columns, transposed)
        with precision():
            y = function(*arrays, activation=layer.activation, transposed=transposed)
        return axes.arrange(y, (*product.rows, tuple(product.columns)), term.layout)

    return Match(term.value, layer.inputs, compute, layer.detail, op=format and "matmul")


def _find_mlp(term: Term) -> Match:
    """What the op cannot take is two layers, so nothing is reported as left."""
    try:
        return _mlp(term)
    except Leave as reason:
        raise Mismatch from reason


def _mlp(term: Term) -> Match:
    down = Product.read(term)
    if not _is_taken(down) or down.x.op not in ("div", "max", "mul"):
        raise Mismatch
    layer = _Layer.read(down.x, down.depth)
    up, inputs = layer.product, [*layer.inputs, down.weight.value]
    check_private(up.node.outputs, term.value, inputs, "the hidden values")
    precision, transposed = precision_of(up.node, down.node), down.is_transposed
    rows = axes.size_of(axes.flat(*up.rows))
    if _is_rounded(up) or _is_rounded(down):
        raise Mismatch
    if up.is_transposed != transposed and not is_cheap_to_copy(up.weight, rows):
        raise Mismatch

    def compute(operands: Operands) -> jax.Array:
        arrays = layer.arrays(operands, down.depth, transposed)
        second = down.matrix(operands, transposed=transposed)
        with precision():
            y = mlp(*arrays, second, activation=layer.activation, transposed=transposed)
        return axes.arrange(y, (*up.rows, tuple(down.columns)), term.layout)

    return Match(term.value, inputs, compute, layer.detail)


MLP = Pattern("ungated_mlp", ("dot_general",), _find_mlp)
DENSE = Pattern("dense_layer", ("dot_general",), _find_dense)
