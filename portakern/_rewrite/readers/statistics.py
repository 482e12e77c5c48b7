"""Reads a value as a sum of what the loss's op knows of each row of logits.

That is the row's log-sum-exp, the sum of its logits, the logit of its label, its softmax's
entropy, and the index of its largest logit.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.match import Leave, at_most
from portakern._rewrite.readers.softmax import Offset, Softmax, read_offset, shifted
from portakern._rewrite.terms import Term, attempt, either_order, scaled, summands


@dataclasses.dataclass(frozen=True)
class Pick:
    """`logits * logit + log_sums * log-sum-exp`, for the logit at each of `labels`.

    A label outside the vocabulary gives `outside`. With None, it is clamped, and has no gradient
    there unless the code `clips` it.
    """

    labels: Term
    logits: float
    log_sums: float
    outside: float | None
    clips: bool = False


@dataclasses.dataclass(frozen=True)
class Statistic:
    """`offset + totals * sum + entropies * entropy + pick`, over the rows that the value lacks.

    Attributes:
      is_argmax: whether it is the index of the largest logit instead.
      weights: each row is first multiplied by these. A boolean one keeps the row, or gives 0.
    """

    offset: Offset
    totals: float = 0.0
    pick: Pick | None = None
    weights: tuple[Term, ...] = ()
    entropies: float = 0.0
    is_argmax: bool = False

    @classmethod
    def read(cls, term: Term) -> "Statistic":
        if term.op == "argmax":
            found = _argmax(term)
        elif term.op == "reduce_sum":
            summed = term.reduced("reduce_sum")
            over = axes.without(summed.axes, term.core.axes)
            found = attempt(_of_each_row, summed) or _weighted(summed, over)
        else:
            found = _of_each_row(term)
        readings = found.offset.logits
        if found.offset.has_peaks or len({_identity(*reading) for reading in readings}) != 1:
            raise Mismatch
        return found

    @property
    def logits(self) -> tuple[Term, int]:
        """The logits where they were computed, and their dimension of the vocabulary."""
        logits, vocabulary = self.offset.logits[0]
        return logits.core, _identity(logits, vocabulary)[1]

    def plus(self, other: "Statistic", factor: float) -> "Statistic":
        if (self.pick and other.pick) or (self is not _NOTHING and (self.weights or other.weights)):
            raise Mismatch
        pick = other.pick and Pick(
            other.pick.labels,
            factor * other.pick.logits,
            factor * other.pick.log_sums,
            other.pick.outside and factor * other.pick.outside,
            other.pick.clips,
        )
        totals = self.totals + factor * other.totals
        offset = self.offset.plus(other.offset, factor)
        entropies = self.entropies + factor * other.entropies
        return Statistic(offset, totals, self.pick or pick, other.weights, entropies)


_NOTHING = Statistic(Offset())


def _identity(logits: Term, vocabulary: Sequence[Axis]) -> tuple[object, int, tuple[Axis, ...]]:
    groups = [axes.flat(group) for group in logits.core.layout]
    if not vocabulary or axes.flat(vocabulary) not in groups:
        raise Mismatch
    rows = axes.without(logits.core.axes, vocabulary)
    return logits.core.value, groups.index(axes.flat(vocabulary)), tuple(rows)


def _argmax(term: Term) -> Statistic:
    entries = term.reduced("argmax")
    vocabulary = axes.without(entries.axes, term.core.axes)
    while entries.op == "stop_gradient":
        (entries,) = entries.operands()
    offset, factor = _entries(_logits_of(entries, vocabulary) or entries, vocabulary)
    # The op gives the index as a float32.
    if factor < 0 or not at_most(axes.size_of(vocabulary), 1 << 24):
        raise Mismatch
    return Statistic(Offset(offset.logits), is_argmax=True)


def _logits_of(probabilities: Term, vocabulary: Sequence[Axis]) -> Term | None:
    softmax = attempt(Softmax.read, probabilities, vocabulary)
    is_plain = softmax and not (softmax.flaw or softmax.guard or softmax.sink)
    return softmax.logits if is_plain else None


def _expected(entries: Term, target: Term, over: Sequence[Axis]) -> Statistic:
    """The entries' mean under the softmax. The logits' is the log-sum-exp less the entropy."""
    probabilities, share = scaled(target)
    for vocabulary in (g for g in probabilities.core.layout if g and not axes.without(g, over)):
        if logits := _logits_of(probabilities, vocabulary):
            offset, factor = _entries(entries, vocabulary)
            offset = offset.plus(Offset(((logits, vocabulary),), 1.0), 1)
            return _NOTHING.plus(Statistic(offset, entropies=-1.0), share * factor)
    raise Mismatch


def _of_each_row(term: Term) -> Statistic:
    total = _NOTHING
    for part, factor in summands(term):
        if part.op == "gather":
            found = _gathered(part.core)
        elif part.op == "reduce_sum":
            summed = part.reduced("reduce_sum")
            found = _weighted(summed, axes.without(summed.axes, part.core.axes))
        elif part.op == "dot_general":
            left, right, over = part.multiplied()
            found = _by_target([(left, right), (right, left)], over)
        else:
            found = Statistic(read_offset(part, None))
        total = total.plus(found, factor)
    # Each row is there, and just once.
    for logits, vocabulary in total.offset.logits:
        if set(axes.without(logits.core.axes, vocabulary)) != set(term.axes):
            raise Mismatch
    return total


def _entries(term: Term, vocabulary: Sequence[Axis]) -> tuple[Offset, float]:
    """`term` as a multiple of the logits plus an offset."""
    inner, factor = scaled(term)
    if inner.op == "sub" and not axes.among(inner.operands()[0].core.axes, vocabulary):
        row, entries = inner.operands()
        offset, count = _entries(entries, vocabulary)
        return offset.plus(read_offset(row, vocabulary), -1 / count), -factor * count
    logits, offset = shifted(inner, vocabulary)
    if not offset.logits and not offset.peaks:
        logits, factor = term, 1.0
    if set(logits.core.axes) != set(term.axes):
        raise Mismatch
    return offset.plus(Offset(((logits, vocabulary),)), 1), factor


def _weighted(summed: Term, over: Sequence[Axis]) -> Statistic:
    """The sum over `over` of the entries, alone or times a target."""
    if found := attempt(_with_row_weights, summed, over):
        return found  # type: ignore[no-any-return]
    inner, factor = scaled(summed)
    if inner.op == "select_n":
        target, other, entries = inner.operands()
        pairs = [(entries, target)] if other.number == 0 else []
    else:
        pairs = either_order(inner, "mul")
    if pairs:
        return _NOTHING.plus(_by_target(pairs, over), factor)
    offset, factor = _entries(summed, over)
    return Statistic(_in_each_column(offset, factor, over), totals=factor)


def _with_row_weights(summed: Term, over: Sequence[Axis]) -> Statistic:
    """Log-probabilities times a target times a mask of the rows, in any order."""
    factors, number = _factors(summed)
    for target, found in ((term, attempt(_one_hot, term)) for term in factors):
        weights = [t for t in factors if found and not axes.among(t.source.axes, found[1])]
        rest = [term for term in factors if term is not target and term not in weights]
        if weights and len(rest) == 1 and _entries(rest[0], found[1])[0].log_sums:
            statistic = _NOTHING.plus(_by_target([(rest[0], target)], over), number)
            return dataclasses.replace(statistic, weights=tuple(term.source for term in weights))
    raise Mismatch


def _factors(term: Term, depth: int = 3) -> tuple[list[Term], float]:
    """`term` as a product of terms and a number. A select between 0 and a term is one too."""
    term, number = scaled(term)
    parts = term.operands() if term.op in ("mul", "select_n") and depth else []
    if parts and term.op == "select_n":
        is_product = parts[0].dtype == bool and parts[1].number == 0 and parts[2].number is None
        parts = parts[::2] if is_product else []
    if not parts:
        return [term], number
    (left, first), (right, second) = (_factors(part, depth - 1) for part in parts)
    return left + right, number * first * second


def _in_each_column(offset: Offset, factor: float, vocabulary: Sequence[Axis]) -> Offset:
    if not isinstance(size := axes.size_of(vocabulary), int):
        raise Mismatch
    return Offset().plus(offset, factor * size)


def _by_target(pairs: Sequence[tuple[Term, Term]], over: Sequence[Axis]) -> Statistic:
    for entries, target in pairs:
        if expected := attempt(_expected, entries, target, over):
            return expected  # type: ignore[no-any-return]
        if found := attempt(_one_hot, target):
            labels, vocabulary, on, off = found
            offset, factor = _entries(entries, vocabulary)
            if offset.has_peaks or axes.without(vocabulary, over):
                raise Mismatch
            extra = factor * (on - off)
            pick = Pick(labels, extra, extra * offset.log_sums, 0.0)
            return Statistic(_in_each_column(offset, factor * off, vocabulary), factor * off, pick)
    if any(
        (found := attempt(_entries, entries, over)) and found[0].log_sums for entries, _ in pairs
    ):
        raise Leave("its targets are not integer labels; pass those, and take `one_hot` inside")
    raise Mismatch


def _one_hot(term: Term) -> tuple[Term, list[Axis], float, float]:
    """The labels, the vocabulary, and the target's value at the label and elsewhere."""
    parts = summands(term)
    constant = sum(factor * part.number for part, factor in parts if part.number is not None)
    varying = [(part, factor) for part, factor in parts if part.number is None]
    if len(varying) != 1:
        raise Mismatch
    (test, factor), on, off = varying[0], 1.0, 0.0
    if test.op == "select_n":
        test, *cases = test.operands()
        off, on, *_ = (math.nan if case.number is None else case.number for case in cases)
    while test.op == "convert_element_type":
        (test,) = test.operands()
    for labels, positions in either_order(test, "eq"):
        vocabulary = _counted(positions.source)
        is_valid = labels.dtype.kind in "iu" and math.isfinite(on + off)
        if is_valid and vocabulary and not axes.among(labels.source.axes, vocabulary):
            return labels.source, vocabulary, constant + factor * on, constant + factor * off
    raise Mismatch


def _counted(term: Term) -> list[Axis] | None:
    """The labels along which `term` is known to count 0, 1, 2 and so on."""
    if (known := term.known) is None or not known[0].is_small:
        return None
    array = known[0].array()
    counts = np.array_equal(array.ravel(), np.arange(array.size))
    return axes.flat(*known[1]) if counts else None


def _gathered(term: Term) -> Statistic:
    """`take_along_axis`, an index under `vmap`, or `x[arange(n), labels]`."""
    (table, indices), params = term.node.inputs, term.node.params
    numbers = params["dimension_numbers"]
    if any(size != 1 for size in params["slice_sizes"]):
        raise Mismatch
    outer = [group for d, group in enumerate(term.layout) if d not in numbers.offset_dims]
    batched = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    groups = {ours: outer[theirs] for ours, theirs in batched}
    columns = [indices]
    if len(numbers.start_index_map) > 1:
        columns = indices.node.inputs if indices.node and indices.node.name == "concatenate" else []
    if len(columns) != len(numbers.start_index_map) or any(
        column.shape != (*indices.shape[:-1], 1) for column in columns
    ):
        raise Mismatch
    *leading, (dimension, labels) = sorted(
        zip(numbers.start_index_map, (term.with_(c, (*outer, ())) for c in columns), strict=True),
        key=lambda pair: pair[0],
    )
    for place, column in leading:
        if (counted := _counted(column)) is None:
            raise Mismatch
        groups[place] = tuple(counted)
    groups[dimension] = axes.fresh([table.shape[dimension]])[0]
    entries = term.with_(table, (groups.get(d, ()) for d in range(len(table.shape))))
    is_whole = tuple(map(axes.size_of, entries.layout)) == table.shape
    if not is_whole or len(set(entries.axes)) != len(entries.axes):
        raise Mismatch
    offset, factor = _entries(entries, groups[dimension])
    outside = None
    if params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        outside = math.nan if params["fill_value"] is None else float(params["fill_value"])
    if offset.has_peaks and outside is not None and not math.isnan(outside):
        raise Mismatch
    clips = params["mode"] == jax.lax.GatherScatterMode.CLIP
    pick = Pick(labels, factor, factor * offset.log_sums, outside, clips)
    return Statistic(Offset().plus(dataclasses.replace(offset, log_sums=0), factor), pick=pick)
