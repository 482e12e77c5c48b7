"""Reads the spellings of a softmax, of its logarithm, and of a log-sum-exp."""

import dataclasses
from collections.abc import Sequence

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.terms import Term, attempt, either_order, summands


@dataclasses.dataclass(frozen=True)
class Offset:
    """One number a row: a multiple of the log-sum-exp of some logits, plus multiples of peaks.

    A peak is a row's largest logit. It only keeps `exp` in range, so it has to cancel.

    Attributes:
      logits: each reading of the logits, with the labels that its rows run over.
    """

    logits: tuple[tuple[Term, Sequence[Axis]], ...] = ()
    log_sums: float = 0.0
    peaks: tuple[tuple[Term, float], ...] = ()

    def plus(self, other: "Offset", factor: float) -> "Offset":
        return Offset(
            self.logits + other.logits,
            self.log_sums + factor * other.log_sums,
            self.peaks + tuple((peak, factor * count) for peak, count in other.peaks),
        )

    @property
    def has_peaks(self) -> bool:
        return any(
            abs(sum(count for other, count in self.peaks if other.same(peak))) > 1e-9
            for peak, _ in self.peaks
        )


def read_offset(term: Term, over: Sequence[Axis] | None) -> Offset:
    """With `over` None, the rows run over whatever the code sums."""
    total = Offset()
    for part, factor in summands(term):
        if _is_peak(part):
            total = total.plus(Offset(peaks=((part, 1.0),)), factor)
            continue
        (added,) = part.operands("log")
        added = added.operands()[0] if added.op == "abs" else added
        powers = added.reduced("reduce_sum", over)
        labels = axes.without(powers.axes, added.core.axes)
        logits, inner = shifted(powers.operands("exp")[0], labels)
        total = total.plus(Offset(((logits, labels),), 1.0).plus(inner, 1), factor)
    return total


def shifted(term: Term, over: Sequence[Axis]) -> tuple[Term, Offset]:
    """`term` as logits plus an offset. The offset is of those same logits."""
    offset = Offset()
    while found := _last_shift(term, over):
        term, offset = found[0], offset.plus(*found[1:])
    if not all(logits.same(term) for logits, _ in offset.logits):
        raise Mismatch
    return term, offset


def _last_shift(term: Term, over: Sequence[Axis]) -> tuple[Term, Offset, float] | None:
    pairs = [tuple(term.operands())] if term.op == "sub" else either_order(term, "add")
    for inner, row in pairs:
        if not axes.among(row.core.axes, over) and (offset := attempt(read_offset, row, over)):
            return inner, offset, -1.0 if term.op == "sub" else 1.0
    return None


def _is_peak(term: Term) -> bool:
    if term.op in ("stop_gradient", "max", "select_n"):
        cases = term.operands()[term.op == "select_n" :]
        computed = [case for case in cases if case.number is None]
        return len(computed) == 1 and _is_peak(computed[0])
    return term.op == "reduce_max"


@dataclasses.dataclass(frozen=True)
class Softmax:
    """A softmax of `logits`.

    Attributes:
      guard: the `where=` of its sum.
      sink: one more logit, whose weight is dropped.
      flaw: how it is not a softmax over the keys.
    """

    logits: Term
    guard: Term | None = None
    sink: Term | None = None
    flaw: str | None = None

    @classmethod
    def read(cls, term: Term, keys: Sequence[Axis]) -> "Softmax":
        if term.op == "slice":
            return cls._without_last_column(term.core, keys)
        if term.op == "exp":
            logits, offset = shifted(term.operands()[0], keys)
            if offset.log_sums != -1 or offset.has_peaks:
                raise Mismatch
            return cls(logits)
        return cls.of_quotient(*quotient(term), keys)

    @classmethod
    def of_quotient(cls, powers: Term, total: Term, keys: Sequence[Axis]) -> "Softmax":
        (exponent,) = powers.operands("exp")
        for rest, extra in either_order(total, "add"):
            if extra.op == "exp" and exponent.op == extra.operands()[0].op == "sub":
                (logits, peak), (sink, again) = exponent.operands(), extra.operands()[0].operands()
                if peak.same(again) and peak.op in ("max", "stop_gradient", "reduce_max"):
                    found = cls.of_quotient(powers, rest, keys)
                    if found.sink is None and not axes.among(peak.core.axes, keys):
                        return dataclasses.replace(found, logits=logits, sink=sink.source)
        logits, _ = shifted(exponent, keys)
        if total.op != "reduce_sum":
            cause = f"`{total.op}` at {total.node.source}"
            return cls(logits, flaw=f"the softmax's denominator comes from {cause}, not a sum")
        summed, guard = attempt(total.reduced, "reduce_sum", keys), None
        if summed is not None and summed.op == "select_n" and summed.operands()[1].number == 0:
            guard, _, summed = summed.operands()
        if summed is None or not summed.same(powers):
            flaw = "the softmax is not over the axis that the product with the values contracts"
            return cls(logits, flaw=flaw)
        return cls(logits, guard)

    @classmethod
    def _without_last_column(cls, term: Term, keys: Sequence[Axis]) -> "Softmax":
        """`softmax(concatenate([logits, sink]))[..., :-1]`."""
        whole, size = term.node.inputs[0], axes.size_of(keys)
        is_keys = [axes.flat(group) == axes.flat(keys) for group in term.layout]
        shape = tuple(n + flag for n, flag in zip(term.value.shape, is_keys, strict=True))
        if not any(is_keys) or whole.shape != shape or any(term.node.params["start_indices"]):
            raise Mismatch
        wide = (Axis(size + 1),)
        layout = (wide if flag else group for group, flag in zip(term.layout, is_keys, strict=True))
        found = cls.read(term.with_(whole, layout), wide)
        joined = found.logits.core
        if joined.op != "concatenate" or found.sink or found.guard:
            raise Mismatch
        dimension = joined.node.params["dimension"]
        sizes = [value.shape[dimension] for value in joined.node.inputs]
        if joined.layout[dimension] != wide or sizes != [size, 1]:
            raise Mismatch
        logits, sink = (
            joined.with_(value, (group if g == wide else g for g in joined.layout))
            for value, group in zip(joined.node.inputs, (tuple(keys), ()), strict=True)
        )
        return dataclasses.replace(found, logits=logits, sink=sink.source)


def quotient(term: Term) -> tuple[Term, Term]:
    """The two sides of `a / b`, or of `a * (1 / b)`."""
    if term.op == "div":
        numerator, denominator = term.operands()
        return numerator, denominator
    for numerator, inverse in either_order(term, "mul"):
        if inverse.op == "div" and inverse.operands()[0].number == 1:
            return numerator, inverse.operands()[1]
        if inverse.op == "integer_pow" and inverse.node.params["y"] == -1:
            return numerator, inverse.operands()[0]
    raise Mismatch
