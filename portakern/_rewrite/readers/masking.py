"""Finds the keys that attention's code hides, and how high their logits can still be.

The op gives a hidden key no weight, and skips its blocks. The code gives it a low logit, which is
the same only while some other key of the row has a far higher one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from portakern._rewrite.axes import Axis
from portakern._rewrite.readers.bounds import Bounds, bounds
from portakern._rewrite.readers.expressions import Expression, Number, Reader
from portakern._rewrite.readers.logits import Step
from portakern._rewrite.readers.masks import LOW, Band, Condition, band_of, conditions
from portakern._rewrite.terms import Term, summands


@dataclasses.dataclass(frozen=True)
class Mask:
    """An operand of `step`, or a part of one, that is `seen` just where the conditions all hold."""

    step: Step
    term: Term
    seen: Number
    hidden: Number
    conditions: Sequence[Condition]


@dataclasses.dataclass(frozen=True)
class Masking:
    """A key is seen if it is in `band`, and the other `conditions` hold.

    Attributes:
      seen: the logit of such a key.
      hidden: that of another, for each of the masks that may hide it.
    """

    masks: Sequence[Mask]
    band: Band
    conditions: Sequence[Condition]
    seen: Expression
    hidden: Sequence[Expression]

    @classmethod
    def read(
        cls,
        logits: Term,
        steps: Sequence[Step],
        read: Reader,
        queries: Sequence[Axis],
        keys: Sequence[Axis],
        *,
        any_fill: bool,
    ) -> "Masking":
        """With `any_fill`, each select hides keys, however high its fill."""
        masks, hidden, band, others = [], [], Band(), []
        for mask in (mask for step in steps for mask in _masks(step, queries, keys)):
            where_hidden = read.assuming((mask.term, mask.hidden))
            if not (any_fill and mask.step.is_select) and not _hides(mask, logits, where_hidden):
                continue
            found = [band_of(condition, queries, keys) for condition in mask.conditions]
            # As a bias, a padding mask costs little and needs no check.
            if mask.step.is_select or any(found):
                masks.append(mask)
                hidden.append(where_hidden(logits))
                band = functools.reduce(Band.__and__, (each[0] for each in found if each), band)
                others += [c for c, each in zip(mask.conditions, found, strict=True) if not each]
        seen = read.assuming(*((mask.term, mask.seen) for mask in masks))(logits)
        return cls(masks, band, others, seen, hidden)

    def hidden_bounds(self, of_leaf: Callable[[Expression], Bounds], xp: Any) -> Bounds:
        """The least and the most of all the hidden keys' logits."""
        low, high = math.inf, -math.inf
        for least, most in (bounds(logit, of_leaf, xp) for logit in self.hidden):
            low, high = xp.minimum(low, least), xp.maximum(high, most)
        return low, high

    def is_the_mask(self, given: Sequence[Condition]) -> bool:
        ours = [condition for mask in self.masks for condition in mask.conditions]
        pairs = ((given, ours), (ours, given))
        return all(any(map(a.same, others)) for some, others in pairs for a in some)


def _masks(step: Step, queries: Sequence[Axis], keys: Sequence[Axis]) -> Iterator[Mask]:
    if step.is_select:
        which, wanted = step.operands[0], step.index == 2
        seen, hidden = (Number.of(flag, which.dtype) for flag in (wanted, not wanted))
        yield Mask(step, which, seen, hidden, conditions(which, wanted))
    if step.name == "add":
        for term in (step.other, *(part for part, _ in summands(step.other))):
            if found := _added_mask(term, queries, keys):
                hidden = Number.of(found[1], term.dtype, is_limit=True)
                yield Mask(step, term, Number.of(0, term.dtype), hidden, found[0])
                return


def _added_mask(
    term: Term, queries: Sequence[Axis], keys: Sequence[Axis]
) -> tuple[list[Condition], float] | None:
    """Where a bias is 0, and the most that it is elsewhere, if that is low."""
    if term.op == "select_n" and term.operands()[0].dtype == bool:
        which, *cases = term.operands()
        for index, (zero, fill) in enumerate((cases, cases[::-1])):
            if zero.number == 0 and (fill.number or 0) < LOW:
                return conditions(which, index == 1), fill.number or 0
    found = band_of(condition := Condition(term.source, False), queries, keys, is_added=True)
    return found and ([condition], found[1])


def _hides(mask: Mask, logits: Term, read: Reader) -> bool:
    """Whether the logit is low when the product and the arrays are of a usual size."""
    if mask.step.is_select and (fill := mask.step.other).number is None and not fill.source.axes:
        read = read.assuming((fill, Number.of(-math.inf, fill.dtype)))
    return bool(bounds(read(logits), lambda _: (1.0, 1.0))[1] < LOW)
