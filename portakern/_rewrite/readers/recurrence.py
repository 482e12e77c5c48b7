"""Reads `h = decay * h + x`, from an associative scan or from the body of a loop."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.graph import Value
from portakern._rewrite.match import Operands
from portakern._rewrite.readers import associative
from portakern._rewrite.readers.associative import Time
from portakern._rewrite.readers.expressions import Array, Expression, Number
from portakern._rewrite.readers.loops import Loop
from portakern._rewrite.terms import Term, attempt, either_order

_ZERO, _ONE = Number.of(0, "float32"), Number.of(1, "float32")
_MOST_DEPTH = 8


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The axis that is scanned. With a `loop`, a term may lie in its body, and lack that label."""

    time: Time
    reverse: bool = False
    loop: Loop | None = None

    def resolved(self, term: Term) -> Term:
        """The same numbers, as early as they can be had."""
        outside = self.loop and self.loop.outside(term.source, self.time)
        return (outside or term).source

    def layout(self, term: Term) -> Layout:
        return self.loop.layout(term, self.time) if self.loop else term.layout

    def labels(self, term: Term) -> list[Axis]:
        return axes.flat(*self.layout(term))

    def inputs(self, terms: Iterable[Term], size: Any) -> list[Value]:
        """`size` is about the most that one token may hold on the way to the terms."""
        values = [term.value for term in terms]
        return self.loop.inputs(values, (), size) if self.loop else values

    def reader(self, operands: Operands, known: dict[Value, Any]) -> Callable[..., Any]:
        """Like `Operands.arranged`, for all tokens at once. A label that is lacking has size 1."""

        def read(term: Term, *target: Sequence[Axis]) -> Any:
            loop, value = self.loop, term.value
            array = jnp.asarray(loop.stacked(value, operands, known) if loop else operands[value])
            return axes.arrange(array, self.layout(term), target, compact=True)

        return read


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """`decay` and `x` are functions of terms. `state` is the `h` before the first token."""

    tokens: Tokens
    decay: Expression
    x: Expression
    state: Term | None

    @property
    def terms(self) -> list[Term]:
        return [array.term for array in (*self.decay.arrays, *self.x.arrays) if array.term]


def multiplied(term: Term) -> list[Term]:
    """The two sides of an elementwise or outer product, or nothing."""
    if term.core.value.is_hidden:
        return []
    if term.op == "dot_general":
        *sides, depth = term.multiplied()
        return [] if depth else sides
    return term.operands() if term.op == "mul" else []


def of_states(term: Term) -> Recurrence:
    """The recurrence whose every `h` is `term`."""
    if term.op != "scan":
        return of_associative_scan(term)
    loop, (time, *layout) = Loop(term.node, term.constants), term.core.layout
    if not (index := term.node.outputs.index(term.core.value)):
        raise Mismatch
    return of_loop(loop, loop.relabelled(term.with_(loop.outputs[index - 1], layout)), time)


def of_associative_scan(term: Term) -> Recurrence:
    if found := attempt(_scanned, term):
        return found[0]
    # The first state may be added afterwards, times the running product of the decays.
    for states, product in either_order(term, "add"):
        if found := attempt(_scanned, states):
            for running, state in either_order(product, "mul"):
                if attempt(_is_running_product, running, found[1], found[0].tokens.reverse):
                    if axes.among(state.source.axes, found[1].time):
                        raise Mismatch
                    return dataclasses.replace(found[0], state=state.source)
    raise Mismatch


def _scanned(term: Term) -> tuple[Recurrence, associative.Affine]:
    reverse = term.op == "rev"
    scan = associative.affine(term.operands()[0] if reverse else term)
    decay, x = scan.decay, scan.x
    if reverse:
        _, decay, x = (_unreversed(each, scan.time) for each in (term, decay, x))
    leaf: Expression = Array.of(decay.source)
    leaf = Expression(leaf.dtype, jnp.exp, [leaf], "exp") if scan.is_log else leaf
    return Recurrence(Tokens(scan.time, reverse), leaf, Array.of(x.source), None), scan


def _unreversed(term: Term, time: Time) -> Term:
    (operand,) = term.operands("rev")
    if axes.flat(*(operand.layout[d] for d in term.node.params["dimensions"])) != axes.flat(time):
        raise Mismatch
    return operand


def _is_running_product(term: Term, scan: associative.Affine, reverse: bool) -> bool:
    term = term.operands("exp")[0] if scan.is_log else term
    term = _unreversed(term, scan.time) if reverse else term
    time, source = associative.cumulative(term, associative.by("add" if scan.is_log else "mul"))
    return axes.flat(time) == axes.flat(scan.time) and source.same(scan.decay)


def of_loop(loop: Loop, new: Term, time: Time) -> Recurrence:
    """`new` is the loop's, with labels."""
    tokens = Tokens(time, loop.node.params["reverse"], loop)

    def leaf(term: Term) -> Expression:
        if term.value in loop.carried:
            raise Mismatch
        return Array.of(tokens.resolved(term))

    def read(term: Term, depth: int = _MOST_DEPTH) -> Sequence[Expression]:
        """`term` as a factor of the carry, and the rest."""
        if term.value not in loop.carried:
            return _ZERO, leaf(term)
        if term.core.value is loop.carry and term.core.axes == new.axes:
            return _ONE, _ZERO
        if not depth or term.core.value.is_hidden:
            raise Mismatch
        if sides := multiplied(term):
            inner, factor = sides if sides[0].value in loop.carried else sides[::-1]
            return [_apply("mul", part, leaf(factor)) for part in read(inner, depth - 1)]
        if term.op not in _ARITHMETIC:
            raise Mismatch
        first, *others = term.operands()
        if term.op == "div":
            return [_apply("div", part, leaf(*others)) for part in read(first, depth - 1)]
        if term.op == "select_n":
            # A case without the carry would clear a NaN, which a decay of 0 does not.
            if first.dtype != bool or any(case.value not in loop.carried for case in others):
                raise Mismatch
            parts = zip(*(read(case, depth - 1) for case in others), strict=True)
            return [_apply("select_n", leaf(first), *cases) for cases in parts]
        parts = zip(*(read(each, depth - 1) for each in (first, *others)), strict=True)
        return [_apply(term.node.name, *operands) for operands in parts]

    decay, x = read(new)
    if not decay.arrays or not x.arrays:
        raise Mismatch
    return Recurrence(tokens, decay, x, new.with_(loop.initial, new.layout).source)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "div": operator.truediv,
    "mul": operator.mul,
    "neg": operator.neg,
    "select_n": lambda which, no, yes: jnp.where(which, yes, no),
    "sub": operator.sub,
}


def _apply(name: str, first: Expression, *others: Expression) -> Expression:
    if first is _ZERO and name in ("mul", "div", "neg"):
        return _ZERO
    if (first, name) in ((_ZERO, "add"), (_ONE, "mul")):
        return others[0]
    if name in ("add", "sub") and others[0] is _ZERO:
        return first
    return Expression(first.dtype, _ARITHMETIC[name], [first, *others], name)
