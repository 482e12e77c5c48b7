"""Reads what is under a norm's root: epsilon, and a variance or a mean square."""

import dataclasses
import math
from collections.abc import Sequence

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Value
from portakern._rewrite.terms import Term, attempt, either_order, scaled


@dataclasses.dataclass
class Variance:
    """The root of `variance + epsilon`, where the variance is that of `x` over `over`.

    Attributes:
      totals: the sums of `x`, if it is centred.
      squares: the sum of the squares of `x` if `is_about_zero`, or else of its deviations.
    """

    x: Term
    over: Sequence[Axis]
    totals: list[Value]
    squares: Value
    is_about_zero: bool
    flaw: str | None = None

    @property
    def is_centred(self) -> bool:
        return bool(self.totals)

    @property
    def sums(self) -> list[Value]:
        return list(dict.fromkeys([self.squares, *self.totals]))


def without_epsilon(term: Term) -> tuple[Term, float | Term]:
    """The variance, and epsilon: a number if that is known now, or else a scalar."""
    for variance, epsilon in either_order(term, "add"):
        if not epsilon.core.axes and epsilon.op not in ("div", "max", "mul", "select_n", "sub"):
            return variance, epsilon.source if epsilon.number is None else epsilon.number
    for variance, epsilon in either_order(term, "add"):
        if epsilon.number is not None:
            return variance, epsilon.number
    return term, 0.0


def variance_among(
    variance: Term, factors: list[Term], mean: Term | None
) -> tuple[Variance, list[Term], list[Term]]:
    """Finds the factor that is normalised, and gives the others that come before it and after."""
    if mean is not None:
        return _variance(variance, factors[0], mean), [term.source for term in factors[1:]], []
    for index, factor in enumerate(factors):
        choices = [(factor, []), *((a, [b]) for a, b in either_order(factor, "mul"))]
        for x, beside in choices:
            if found := attempt(_variance, variance, _without_zero(x)):
                before, after = [*factors[:index], *beside], factors[index + 1 :]
                return found, [term.source for term in before], [term.source for term in after]
    raise Mismatch


def _variance(variance: Term, normalised: Term, mean: Term | None = None) -> Variance:
    for inner, floor in either_order(variance, "max"):
        if floor.number == 0:
            return _variance(inner, normalised, mean)
    centred = attempt(_centred, normalised) if mean is None else _centred(normalised, mean)
    if variance.op == "sub" and centred:
        x, over, first = centred
        squares, square_of_mean = variance.operands()
        (summed, second), (again, third) = _mean(squares, over), _mean(_root(square_of_mean), over)
        if not (_root(summed).same(x) and again.same(x)):
            raise Mismatch
        return Variance(x, over, [first, third], second, True)

    total, share = scaled(variance)
    over = axes.without(normalised.core.axes, total.core.axes)
    deviations = _root(total.reduced("reduce_sum", over))
    flaw = (
        None if _is_mean(share, over) else "it does not divide the sum of squares by their number"
    )
    again = attempt(_centred, deviations)
    if (
        centred
        and again
        and centred[0].same(again[0])
        and centred[1] == again[1] == axes.flat(over)
    ):
        return Variance(centred[0], over, [centred[2], again[2]], total.core.value, False, flaw)
    if mean or not over or not deviations.same(normalised):
        raise Mismatch
    return Variance(normalised, over, [], total.core.value, True, flaw)


def _centred(term: Term, apart: Term | None = None) -> tuple[Term, list[Axis], Value]:
    """For `x - mean`, or x and its mean `apart`: x, the labels of the mean, and its sum."""
    x, mean = term.operands("sub") if apart is None else (term, apart)
    over = axes.without(x.core.axes, scaled(mean)[0].core.axes)
    summed, total = _mean(mean, over)
    if not over or not summed.same(x):
        raise Mismatch
    return x, axes.flat(over), total


def _mean(term: Term, over: Sequence[Axis]) -> tuple[Term, Value]:
    total, share = scaled(term)
    if not _is_mean(share, over):
        raise Mismatch
    return total.reduced("reduce_sum", over), total.core.value


def _is_mean(share: float, over: Sequence[Axis]) -> bool:
    size = axes.size_of(over)
    return isinstance(size, int) and math.isclose(share * size, 1, rel_tol=2e-7)


def _root(square: Term) -> Term:
    """What was squared."""
    operands = square.operands()
    if not (
        square.op == "square"
        or (square.op == "integer_pow" and square.node.params["y"] == 2)
        or (square.op == "pow" and operands[1].number == 2)
        or (square.op == "mul" and operands[0].same(operands[1]))
    ):
        raise Mismatch
    return operands[0]


def _without_zero(term: Term) -> Term:
    """Flax's RMS norm subtracts a mean of zeros."""
    is_unchanged = term.op == "sub" and term.operands()[1].number == 0
    return term.operands()[0] if is_unchanged else term
