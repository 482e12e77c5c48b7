"""Reads a graph backwards from a value, carrying its axes' labels along."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.constants import Constant, Constants
from portakern._rewrite.graph import Node, Value

FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))
MOVES = ("broadcast_in_dim", "copy", "pvary", "reshape", "squeeze", "tile", "transpose")
# These matter to an op's operands, but not to the values that the op does away with.
_ANNOTATIONS = ("name", "reshard", "sharding_constraint")
LOOKED_THROUGH = (*MOVES, *_ANNOTATIONS, "convert_element_type")


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A value, and the label of each of its axes."""

    value: Value
    layout: Layout
    constants: Constants

    @classmethod
    def of(cls, value: Value, constants: Constants) -> "Term":
        return cls(value, axes.fresh(value.shape), constants)

    @property
    def axes(self) -> list[Axis]:
        return axes.flat(*self.layout)

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    @property
    def number(self) -> float | None:
        return self.constants.number(self.value)

    @property
    def known(self) -> tuple[Constant, Layout] | None:
        """The numbers, if they can be had now, with only the labels that they may vary along."""
        constant = self.constants.of(self.value)
        if constant is None:
            return None
        pairs = zip(constant.shape, self.layout, strict=False)
        return constant, tuple(() if size == 1 else group for size, group in pairs)

    @functools.cached_property
    def core(self) -> "Term":
        """The same numbers, to rounding, where they were computed."""
        term = self
        while (earlier := term._opened() or term.earlier or term._cast()) is not None:
            term = earlier
        return term

    @property
    def earlier(self) -> "Term | None":
        """The same numbers in the same dtype, one equation back, if that computes nothing."""
        return self._moved() or self._passed_on()

    @property
    def source(self) -> "Term":
        """Exactly the same numbers, before they were moved, repeated or widened."""
        term = self
        while (earlier := term._moved() or term._widened()) is not None:
            term = earlier
        return term

    @property
    def narrow(self) -> "Term":
        """Exactly the same array, before it was widened."""
        earlier = self._widened()
        return self if earlier is None else earlier.narrow

    @property
    def node(self) -> Node:
        if self.core.value.node is None:
            raise Mismatch
        return self.core.value.node

    @property
    def op(self) -> str | None:
        """The primitive that computed the numbers."""
        return None if self.core.value.node is None else self.node.name

    def operands(self, op: str | None = None) -> list["Term"]:
        """Those of an elementwise primitive, which must be `op` if that is given."""
        if op is not None and self.op != op:
            raise Mismatch
        return [self.core.beside(value) for value in self.node.inputs]

    def reduced(self, op: str, over: Iterable[Axis] | None = None) -> "Term":
        """The operand of a reduction, whose reduced dimensions get `over`, or new labels."""
        if self.op != op:
            raise Mismatch
        operand, dimensions = self.node.inputs[0], sorted(self.node.params["axes"])
        sizes = [operand.shape[d] for d in dimensions]
        added = iter(axes.fresh(sizes) if over is None else axes.regroup(over, sizes))
        kept = iter(self.core.layout)
        layout = (next(added if d in dimensions else kept) for d in range(len(operand.shape)))
        return self.with_(operand, layout)

    def multiplied(self) -> tuple["Term", "Term", list[Axis]]:
        """The operands of a `dot_general`, and new labels for the axes that it contracts."""
        if self.op != "dot_general":
            raise Mismatch
        contracted, batch = self.node.params["dimension_numbers"]
        depth = axes.fresh(self.node.inputs[0].shape[d] for d in contracted[0])
        shared, free = self.core.layout[: len(batch[0])], iter(self.core.layout[len(batch[0]) :])
        operands = []
        for value, inner, outer in zip(self.node.inputs, contracted, batch, strict=True):
            given = dict(zip((*inner, *outer), (*depth, *shared), strict=True))
            layout = [given[d] if d in given else next(free) for d in range(len(value.shape))]
            operands.append(self.with_(value, layout))
        return operands[0], operands[1], axes.flat(*depth)

    def same(self, other: "Term") -> bool:
        return self.core.value is other.core.value and self.core.axes == other.core.axes

    def with_(self, value: Value, layout: Iterable[tuple[Axis, ...]]) -> "Term":
        return Term(value, tuple(layout), self.constants)

    def beside(self, value: Value) -> "Term":
        """An operand of the elementwise equation that computes this."""
        pairs = zip(value.shape, self.layout, strict=False)
        return self.with_(value, (() if size == 1 else group for size, group in pairs))

    def _moved(self) -> "Term | None":
        node = self.value.node
        if node is None or node.name not in MOVES:
            return None
        operand = node.inputs[0]
        try:
            return self.with_(operand, _layout_before(node, operand.shape, self.layout))
        except Mismatch:
            return None

    def _widened(self) -> "Term | None":
        earlier = self._cast()
        is_exact = earlier and jnp.promote_types(earlier.dtype, self.dtype) == self.dtype
        return earlier if is_exact else None

    def _cast(self) -> "Term | None":
        node = self.value.node
        if node is None or node.name != "convert_element_type":
            return None
        operand = node.inputs[0]
        is_float = operand.dtype in FLOATS and self.dtype in FLOATS
        return self.beside(operand) if is_float or operand.dtype == self.dtype else None

    def _opened(self) -> "Term | None":
        return None if self.value.inside is None else self.beside(self.value.inside)

    def _passed_on(self) -> "Term | None":
        node = self.value.node
        if node is not None and node.name in _ANNOTATIONS:
            return self.beside(node.inputs[0])
        if node is not None and node.name == "select_n":
            which, cases = self.constants.number(node.inputs[0]), dict(enumerate(node.inputs[1:]))
            return None if which is None or which not in cases else self.beside(cases[int(which)])
        if node is not None and node.name == "gather" and self._takes_all(node):
            operand = node.inputs[0]
            return self.with_(operand, axes.regroup(self.axes, operand.shape))
        return None

    def _takes_all(self, gather: Node) -> bool:
        """As `take(0)` along an axis of size 1 does."""
        operand, indices = gather.inputs
        is_whole = tuple(gather.params["slice_sizes"]) == operand.shape
        return is_whole and indices.shape == (1,) and self.constants.number(indices) == 0


def _layout_before(node: Node, shape: tuple[Any, ...], layout: Layout) -> Layout:
    if node.name == "transpose":
        order = list(node.params["permutation"])
        return tuple(layout[order.index(d)] for d in range(len(shape)))
    if node.name == "broadcast_in_dim":
        pairs = zip(shape, node.params["broadcast_dimensions"], strict=True)
        return tuple(() if size == 1 else layout[d] for size, d in pairs)
    if node.name == "tile":
        sizes = zip(layout, node.params["reps"], shape, strict=True)
        return tuple(axes.regroup(group, (count, size))[1] for group, count, size in sizes)
    if node.params.get("dimensions") is not None and node.name == "reshape":
        raise Mismatch
    return axes.regroup(axes.flat(*layout), shape)


def attempt(read: Callable[..., Any], *arguments: Any) -> Any:
    """What `read` finds, or None if the code is something else."""
    try:
        return read(*arguments)
    except Mismatch:
        return None


def either_order(term: Term, op: str) -> list[tuple[Term, Term]]:
    """The operands of a commutative primitive both ways round, or nothing if it is not `op`."""
    if term.op != op:
        return []
    first, second = term.operands()
    return [(first, second), (second, first)]


def scaled(term: Term) -> tuple[Term, float]:
    """`term` as another term times a number that is known now."""
    if term.op == "neg":
        inner, factor = scaled(term.operands()[0])
        return inner, -factor
    pairs = [tuple(term.operands())] if term.op == "div" else either_order(term, "mul")
    for operand, other in pairs:
        if number := other.number:
            inner, factor = scaled(operand)
            return inner, factor / number if term.op == "div" else factor * number
    return term, 1.0


def summands(term: Term, depth: int = 4) -> list[tuple[Term, float]]:
    """`term` as a sum of terms, each times a number that is known now."""
    term, factor = scaled(term)
    if term.op not in ("add", "sub") or not depth:
        return [(term, factor)]
    signs = (factor, -factor if term.op == "sub" else factor)
    return [
        (part, sign * count)
        for operand, sign in zip(term.operands(), signs, strict=True)
        for part, count in summands(operand, depth - 1)
    ]
