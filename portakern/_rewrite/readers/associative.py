"""Reads `jax.lax.associative_scan`, which leaves only slices and pads in a jaxpr.

It joins each pair of neighbours and scans those, which gives the odd results. Each even result
after the first joins the odd one before it with its own input. Then it interleaves the two.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Value
from portakern._rewrite.terms import Term, attempt, either_order

Time = tuple[Axis, ...]
# Gives the two operands of a commutative function both ways round, or nothing.
Join = Callable[[Term], Sequence[tuple[Term, Term]]]


@dataclasses.dataclass(frozen=True)
class _Part:
    """The tokens of `whole` that `taken` names, under the label `time`."""

    taken: range
    time: Time
    whole: Time

    def whole_of(self, term: Term) -> Term:
        """What `term` is this part of."""
        if len(self.taken) == axes.size_of(self.whole):
            return term
        if term.op != "slice":
            raise Mismatch
        (operand,), params = term.node.inputs, term.node.params
        strides = params["strides"] or [1] * len(operand.shape)
        ranges = list(map(range, params["start_indices"], params["limit_indices"], strides))
        layout = list(term.core.layout)
        cut = [d for d, size in enumerate(operand.shape) if term.core.value.shape[d] != size]
        if len(cut) != 1 or ranges[cut[0]] != self.taken:
            raise Mismatch
        is_whole = operand.shape[cut[0]] == axes.size_of(self.whole)
        if not is_whole or axes.flat(layout[cut[0]]) != axes.flat(self.time):
            raise Mismatch
        layout[cut[0]] = self.whole
        return term.with_(operand, layout)

    def holds(self, term: Term, whole: Term) -> bool:
        found = attempt(self.whole_of, term)
        return found is not None and found.same(whole)


@dataclasses.dataclass(frozen=True)
class _Level:
    """One level of the recursion, for one of the scanned arrays.

    Attributes:
      odd: the odd results. With only one, that is the joined pair.
      left, right: the inputs that are joined in pairs.
      even: the even results after the first, if there are any.
      earlier, own: the odd results and the inputs that those join.
    """

    time: Time
    source: Term
    odd: Term
    left: _Part
    right: _Part
    even: Term | None
    earlier: _Part
    own: _Part

    @property
    def is_last(self) -> bool:
        return not self.left.time


def _level(term: Term) -> _Level:
    pads = term.operands("add")
    if any(pad.op != "pad" or pad.core.value is not pad.value for pad in pads):
        raise Mismatch
    configs = [list(map(tuple, pad.node.params["padding_config"])) for pad in pads]
    padded = [d for d, sides in enumerate(zip(*configs, strict=True)) if any(map(any, sides))]
    if len(padded) != 1 or any(term.constants.number(pad.node.inputs[1]) != 0 for pad in pads):
        raise Mismatch
    (axis,) = padded
    count, time = pads[0].value.shape[axis], pads[0].layout[axis]
    if not isinstance(count, int) or count < 2 or pads[0].value.shape != pads[1].value.shape:
        raise Mismatch
    if [config[axis] for config in configs] != [(0, 1 - count % 2, 1), (1, count % 2, 1)]:
        raise Mismatch

    def along(value: Value, label: Time) -> Term:
        layout = (*pads[0].layout[:axis], label, *pads[0].layout[axis + 1 :])
        return term.with_(value, layout)

    half, later = axes.fresh([count // 2, (count - 1) // 2])
    later = half if count % 2 else later
    joined = pads[0].node.inputs[0].node
    if joined is None or joined.name != "concatenate" or joined.params["dimension"] != axis:
        raise Mismatch
    if len(joined.inputs) != 2:
        raise Mismatch
    return _Level(
        time,
        _Part(range(1), (), time).whole_of(along(joined.inputs[0], ())),
        along(pads[1].node.inputs[0], half),
        _Part(range(0, count - 1, 2), half, time),
        _Part(range(1, count, 2), half, time),
        along(joined.inputs[1], later) if count > 2 else None,
        _Part(range((count - 1) // 2), later, half),
        _Part(range(2, count, 2), later, time),
    )


def _joins(join: Join, term: Term, *sides: tuple[_Part, Term]) -> bool:
    return any(
        all(part.holds(operand, whole) for operand, (part, whole) in zip(pair, sides, strict=True))
        for pair in join(term)
    )


def cumulative(term: Term, join: Join) -> tuple[Time, Term]:
    """The axis and the array that `term` scans with `join`."""
    level = _level(term)
    source = level.source
    pairs = level.odd if level.is_last else _along(level.left.time, *cumulative(level.odd, join))
    if not _joins(join, pairs, (level.left, source), (level.right, source)):
        raise Mismatch
    if level.even and not _joins(join, level.even, (level.earlier, level.odd), (level.own, source)):
        raise Mismatch
    return level.time, source


def _along(wanted: Time, time: Time, term: Term) -> Term:
    if axes.flat(wanted) != axes.flat(time):
        raise Mismatch
    return term


def by(op: str) -> Join:
    return lambda term: either_order(term, op)


@dataclasses.dataclass(frozen=True)
class Affine:
    """A scan of `h = decay * h + x`. With `is_log`, the code scans the decay's logarithm."""

    time: Time
    decay: Term
    x: Term
    is_log: bool


def affine(term: Term) -> Affine:
    """The recurrence whose every `h` is `term`."""
    level = _level(term)
    inner, x = None if level.is_last else affine(level.odd), level.source
    pairs = _along(level.left.time, inner.time, inner.x) if inner else level.odd
    decay, is_log = _decay(pairs, level.left, x, level.right, x)
    if level.even:
        again, is_log_again = _decay(level.even, level.earlier, level.odd, level.own, x)
        if is_log_again != is_log or not again.same(decay):
            raise Mismatch
    join, sides = by("add" if is_log else "mul"), ((level.left, decay), (level.right, decay))
    if inner and not (inner.is_log == is_log and _joins(join, inner.decay, *sides)):
        raise Mismatch
    return Affine(level.time, decay, x, is_log)


def _decay(term: Term, earlier: _Part, h: Term, own: _Part, x: Term) -> tuple[Term, bool]:
    """The whole decay in `decay[own] * h[earlier] + x[own]`, and whether it is exponentiated."""
    products = (product for product, added in either_order(term, "add") if own.holds(added, x))
    for factor, other in itertools.chain.from_iterable(map(by("mul"), products)):
        if earlier.holds(other, h):
            is_log = factor.op == "exp"
            return own.whole_of(factor.operands()[0] if is_log else factor), is_log
    raise Mismatch
