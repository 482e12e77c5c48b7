"""Mamba's scan: a linear recurrence of outer products, whose states serve only one contraction."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.scans.selective import selective_scan
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.graph import Node, Value
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    at_most,
    describe,
    float_type,
    type_name,
)
from portakern._rewrite.readers import recurrence
from portakern._rewrite.readers.expressions import Array, Expression
from portakern._rewrite.readers.loops import Loop
from portakern._rewrite.readers.recurrence import Recurrence, Tokens, multiplied
from portakern._rewrite.terms import LOOKED_THROUGH, Term, attempt, either_order

_FEW_VALUES, _FEW_CHANNELS = 1 << 12, 3
_MOST_DEPTH = 6


@dataclasses.dataclass(frozen=True)
class _Scan:
    """Each of the op's arrays is the product of some terms.

    Attributes:
      negated: the arrays whose product takes a minus sign.
      groups: axes along which both `a` and `b` or `c` vary. The op is mapped over them.
      over: the axes of a channel's state, which `c` contracts.
    """

    found: Recurrence
    factors: dict[str, list[Term]]
    negated: list[str]
    groups: list[Axis]
    batch: list[Axis]
    channels: list[Axis]
    over: list[Axis]
    dtype: Any

    @property
    def detail(self) -> str:
        sizes = map(axes.size_of, (self.groups + self.batch, self.found.tokens.time, self.channels))
        return f"of {type_name(self.dtype, *sizes)}, with states of {axes.size_of(self.over)}"

    @property
    def inputs(self) -> list[Value]:
        terms = [term for each in self.factors.values() for term in each]
        rows = axes.size_of(self.groups + self.batch)
        size = rows * axes.size_of(self.channels) + rows * axes.size_of(self.over)
        return self.found.tokens.inputs([*terms, *filter(None, [self.found.state])], size)

    def run(
        self, operands: Operands, known: dict[Value, Any], y_layout: Layout, h_layout: Layout
    ) -> tuple[jax.Array, jax.Array]:
        tokens, groups, over = self.found.tokens, self.groups, self.over
        read, wide = tokens.reader(operands, known), jnp.promote_types(self.dtype, "float32")
        rows, shared = (groups, self.batch, tokens.time, self.channels), (groups, self.batch)
        states = (*shared, self.channels, over)

        def product(name: str, *target: Sequence[Axis]) -> jax.Array:
            # A group of labels is one dimension, so a term that lacks some of it is broadcast.
            apart = tuple((axis,) for axis in axes.flat(*target))
            arrays = [read(term, *apart) for term in self.factors[name]]
            if len(arrays) != 1:
                arrays = [array.astype(wide) for array in arrays] or [jnp.ones((), wide)]
            whole = functools.reduce(operator.mul, arrays)
            whole = -whole if name in self.negated else whole
            whole = jnp.broadcast_to(whole, list(map(axes.size_of, apart)))
            return axes.arrange(whole, apart, target)

        def ordered(array: jax.Array) -> jax.Array:
            return jnp.flip(array, 2) if tokens.reverse else array

        x, step = (ordered(product(name, *rows)) for name in ("x", "step"))
        b, c = (ordered(product(name, *shared, tokens.time, over)) for name in "bc")
        state = self.found.state and operands.arranged(self.found.state, *states)
        arrays = x.astype(self.dtype), step, product("a", groups, self.channels, over), b, c, state

        def scan(*arrays: Any) -> tuple[jax.Array, jax.Array]:
            return selective_scan(*arrays[:-1], state=arrays[-1])

        if groups:
            y, last = jax.vmap(scan)(*arrays)
        else:
            y, last = (each[None] for each in scan(*jax.tree.map(lambda each: each[0], arrays)))
        y = axes.arrange(ordered(y), tuple(map(tuple, rows)), y_layout)
        return y, axes.arrange(last, tuple(map(tuple, states)), h_layout)


def _find(term: Term) -> Match:
    if term.value.node and term.value.node.name == "scan":
        return _in_a_loop(Loop(term.node, term.constants, inlines_checkpoints=True), term)
    for h, c, over, user in _contractions(term):
        if found := attempt(recurrence.of_states, h):
            return _after_the_scan(_read(found, h, c, over, term), term, h.core, user)
    raise Mismatch


def _contractions(term: Term) -> Iterator[tuple[Term, Term, list[Axis], Node]]:
    """Each way to read `term` as a sum of `h * c` over some axes, and the node that takes `h`."""
    if term.op == "dot_general":
        left, right, over = term.multiplied()
        yield from ((h, c, over, term.node) for h, c in ((left, right), (right, left)))
    elif term.op == "reduce_sum":
        product = term.reduced("reduce_sum")
        for h, c in either_order(product, "mul"):
            yield h, c, axes.without(product.axes, term.axes), product.node


def _in_a_loop(loop: Loop, term: Term) -> Match:
    (time,) = axes.fresh([loop.node.params["length"]])
    for node in loop.graph.nodes:
        y = Term.of(node.outputs[0], term.constants)
        for h, c, over, _ in _contractions(y) if node.name in SELECTIVE_SCAN.anchors else ():
            if new := attempt(loop.relabelled, h):
                scan = _read(recurrence.of_loop(loop, new, time), new, c, over, y)
                return _whole_loop(scan, loop, y, new)
    raise Mismatch


def _whole_loop(scan: _Scan, loop: Loop, y: Term, new: Term) -> Match:
    def compute(operands: Operands) -> Any:
        known: dict[Value, Any] = {}
        every, last = scan.run(operands, known, (scan.found.tokens.time, *y.layout), new.layout)
        known[y.value] = every.astype(y.dtype)
        return loop.results(last, operands, known)

    later = loop.inputs(loop.outputs, [y.value], math.prod(y.value.shape))
    return Match(loop.node.outputs[0], [*scan.inputs, *later], compute, scan.detail)


def _after_the_scan(scan: _Scan, y: Term, h: Term, user: Node) -> Match:
    """The last state may be used too. The op then runs where the later of the two was computed."""
    last, inputs = _last_state(h, user, scan.found.tokens), scan.inputs
    terms = sorted(filter(None, (y, last)), key=lambda term: -term.node.position)
    if last and (
        len(terms[0].node.outputs) > 1 or not _can_wait(terms[1].value, terms[0].node, inputs)
    ):
        raise Mismatch

    def compute(operands: Operands) -> Any:
        states = ((*scan.groups, *scan.batch, *scan.channels, *scan.over),)
        every, state = scan.run(operands, {}, y.layout, last.layout if last else states)
        return [every if term is y else state for term in terms] if last else every

    return Match(terms[0].value, inputs, compute, scan.detail, others=[t.value for t in terms[1:]])


def _last_state(h: Term, user: Node, tokens: Tokens) -> Term | None:
    """Leaves the pattern if anything else but `user` needs the states."""
    last, waiting = None, [h.value]
    if loop := tokens.loop:
        carry, *stacks = loop.node.outputs
        waiting = stacks
        if carry.users or carry.is_result:
            stacked = h.with_(loop.outputs[stacks.index(h.value)], h.layout[1:])
            last = h.with_(carry, loop.relabelled(stacked).layout)
    for value in waiting:
        if value.is_result:
            raise Leave("every state is also returned, so they must be stored")
        for other in value.users:
            if other.name in LOOKED_THROUGH:
                waiting += other.outputs
            elif value is h.value and not last and (found := _at_the_end(h, other, tokens)):
                last = found
            elif other is not user:
                raise Leave(f"every state is also used by {describe(other)}")
    return last


def _at_the_end(h: Term, node: Node, tokens: Tokens) -> Term | None:
    is_time = [axes.flat(group) == axes.flat(tokens.time) for group in h.layout]
    if node.name != "slice" or not any(is_time):
        return None
    axis, (result,) = is_time.index(True), node.outputs
    layout = (*h.layout[:axis], (), *h.layout[axis + 1 :])
    is_end = node.params["start_indices"][axis] == (
        0 if tokens.reverse else h.value.shape[axis] - 1
    )
    is_whole = result.shape == tuple(map(axes.size_of, layout))
    return h.with_(result, layout) if is_end and is_whole else None


def _can_wait(value: Value, until: Node, inputs: Sequence[Value]) -> bool:
    """Whether what follows from `value` may be put off: the op needs none of it."""
    waiting, seen = [value], {value}
    for each in waiting:
        users = [user for user in each.users if user.position < until.position]
        if each in inputs or any(user.equation.effects for user in users):
            return False
        waiting += (new := {v for user in users for v in user.outputs} - seen)
        seen |= new
    return True


def _read(found: Recurrence, h: Term, c: Term, over: list[Axis], y: Term) -> _Scan:
    tokens = found.tokens
    time, c = tokens.time, tokens.resolved(c)

    def has(term: Term, labels: Sequence[Axis]) -> bool:
        return bool(axes.among(tokens.labels(term), labels))

    exponent, a_sign = _factors(_exponent(found.decay), tokens, lambda term: not has(term, time))
    steps = [term for term in exponent if has(term, time)]

    def is_step(term: Term) -> bool:
        return any(map(term.same, steps))

    def is_whole(term: Term) -> bool:
        parts, _ = _factors(term, tokens, is_step)
        return is_step(term) or not (has(term, over) or any(map(is_step, parts)))

    rest, x_sign = _factors(_term_of(found.x), tokens, is_whole)
    for step in steps:
        if (same := next(filter(step.same, rest), None)) is None or has(step, over):
            raise Mismatch
        rest.remove(same)
    factors = {
        "x": [term for term in rest if not has(term, over)],
        "step": steps,
        "a": [term for term in exponent if term not in steps],
        "b": [term for term in rest if has(term, over)],
        "c": [c],
    }
    labels = axes.without(h.axes, (*time, *over))
    shared = axes.among(labels, axes.flat(*map(tokens.labels, (*factors["b"], c))))
    groups = axes.among(shared, axes.flat(*map(tokens.labels, factors["a"])))
    channels = axes.without(labels, shared)
    is_contraction = over and not axes.among(over, time) and not axes.without(over, h.core.axes)
    if not (is_contraction and channels) or axes.without(tokens.labels(c), (*h.axes, *time)):
        raise Mismatch
    if at_most(axes.size_of((*labels, *time, *over)), _FEW_VALUES):
        raise Mismatch
    if tokens.loop and at_most(axes.size_of(channels), _FEW_CHANNELS):
        raise Leave("so few channels share each `b` and `c` that the loop is faster")
    float_type(*(term for each in factors.values() for term in each))
    dtype = float_type(y, *factors["x"])
    negated = [name for name, sign in (("a", a_sign), ("x", x_sign)) if sign < 0]
    batch = axes.without(shared, groups)
    return _Scan(found, factors, negated, groups, batch, channels, over, dtype)


def _term_of(expression: Expression) -> Term:
    if not isinstance(expression, Array) or expression.term is None:
        raise Mismatch
    return expression.term


def _exponent(decay: Expression) -> Term:
    if decay.name == "exp":
        return _term_of(decay.inputs[0])
    term = _term_of(decay)
    if term.core.value.is_hidden:
        raise Mismatch
    return term.operands("exp")[0]


def _factors(
    term: Term, tokens: Tokens, is_whole: Callable[[Term], bool], depth: int = _MOST_DEPTH
) -> tuple[list[Term], int]:
    """The terms, and the sign, whose product is `term`."""
    term = tokens.resolved(term)
    if not depth or is_whole(term):
        return [term], 1
    is_negated = term.op == "neg" and not term.core.value.is_hidden
    if not (sides := term.operands() if is_negated else multiplied(term)):
        return [term], 1
    terms, signs = zip(*(_factors(s, tokens, is_whole, depth - 1) for s in sides), strict=True)
    return [each for side in terms for each in side], math.prod(signs) * (-1 if is_negated else 1)


SELECTIVE_SCAN = Pattern(
    "selective_scan", ("dot_general", "reduce_sum", "scan"), _find, keeps_no_products=True
)
