"""Splits a mask into the conditions that make it up, and finds the bands among them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis
from portakern._rewrite.constants import MOST_ELEMENTS, Constant
from portakern._rewrite.terms import Term, either_order

# A mask for 16,384 tokens. Reading a larger one would take seconds.
_MOST_READ = 1 << 28
# A fill or a bias below this is meant to hide a key.
LOW = -1000.0


@dataclasses.dataclass(frozen=True)
class Condition:
    """Holds where `term != 0` equals `wanted`."""

    term: Term
    wanted: bool

    def test(self, array: Any) -> Any:
        if array.dtype == bool:
            return array if self.wanted else ~array
        return array != 0 if self.wanted else array == 0

    def same(self, other: "Condition") -> bool:
        return self.wanted == other.wanted and self.term.same(other.term)


def conditions(term: Term, wanted: bool, depth: int = 12) -> list[Condition]:
    """Conditions that all hold just where `term != 0` equals `wanted`."""
    if term.number is not None and (term.number != 0) == wanted:
        return []
    parts = _parts(term, wanted) if depth else None
    if parts is None:
        return [Condition(term.source, wanted)]
    return [condition for part in parts for condition in conditions(*part, depth - 1)]


def is_indicator(term: Term, depth: int = 12) -> bool:
    """Whether it is known to hold only 0 and 1."""
    if term.dtype == bool:
        return True
    if (known := term.known) is not None and known[0].value.node is None:
        return term.constants.remember(("indicator", known[0]), lambda: _is_binary(known[0]))
    if term.number in (0, 1):
        return True
    if not depth or term.op not in ("convert_element_type", "mul", "select_n"):
        return False
    return all(is_indicator(part, depth - 1) for part in term.operands()[term.op == "select_n" :])


def _is_binary(constant: Constant) -> bool:
    parts = np.nditer(constant.array(), ["external_loop", "buffered"])
    return all(np.all((part == 0) | (part == 1)) for part in parts)


def _parts(term: Term, wanted: bool) -> list[tuple[Term, bool]] | None:
    is_boolean = term.dtype == bool
    if term.op == "convert_element_type":
        (operand,) = term.operands()
        return [(operand, wanted)] if is_boolean or is_indicator(operand) else None
    if term.op == "not" and is_boolean:
        return [(term.operands()[0], not wanted)]
    if term.op in ("ne", "eq"):
        tested = [a for a, b in either_order(term, term.op) if b.number == 0]
        return [(tested[0], wanted == (term.op == "ne"))] if tested else None
    if term.op == "gt" and term.operands()[1].number == 0 and is_indicator(term.operands()[0]):
        return [(term.operands()[0], wanted)]
    # Any other product of numbers that are not 0 can wrap or underflow to it.
    is_both = term.op == "mul" and any(map(is_indicator, term.operands()))
    if (is_boolean and term.op == ("and" if wanted else "or")) or (wanted and is_both):
        return [(operand, wanted) for operand in term.operands()]
    if wanted and term.op == "select_n" and term.operands()[0].dtype == bool:
        which, *cases = term.operands()
        for index, case in enumerate(cases):
            if case.number == 0:
                return [(which, index == 0), (cases[1 - index], True)]
    return None


@dataclasses.dataclass(frozen=True)
class Band:
    """Query `t` sees the keys from `t - left` to `t + right`. None is no limit."""

    left: int | None = None
    right: int | None = None

    def __and__(self, other: "Band") -> "Band":
        sides = ((self.left, other.left), (self.right, other.right))
        return Band(*(min((x for x in side if x is not None), default=None) for side in sides))

    def counts(self, queries: int, keys: int) -> np.ndarray:
        """How many keys each query sees."""
        rows = np.arange(queries)
        first = 0 * rows if self.left is None else np.maximum(rows - self.left, 0)
        end = keys if self.right is None else np.minimum(rows + self.right + 1, keys)
        return np.maximum(end - first, 0)

    def options(self, queries: int, keys: int) -> dict[str, Any]:
        """Those of `dot_product_attention`."""
        if self == Band():
            return {}
        left, right = self._limits(queries, keys)
        if self.right is None or (self.left is not None and left >= 0 and right > 0):
            return {"local_window_size": (left, right)}
        window = None if self.left is None else (left + right, 0)
        return {"is_causal": True, "query_offset": right, "local_window_size": window}

    def _limits(self, queries: int, keys: int) -> tuple[int, int]:
        return (
            queries if self.left is None else self.left,
            keys if self.right is None else self.right,
        )


def band_of(
    condition: Condition, queries: Sequence[Axis], keys: Sequence[Axis], *, is_added: bool = False
) -> tuple[Band, float] | None:
    """The band in which the condition holds, if that is known, and the term's most outside it.

    With `is_added`, the term must be below `LOW` there.
    """
    term, sizes = condition.term, (axes.size_of(queries), axes.size_of(keys))
    if not all(isinstance(size, int) for size in sizes) or (known := term.known) is None:
        return None
    constant, layout = known
    labels = axes.flat(*layout)
    groups = (axes.without(labels, [*queries, *keys]), queries, keys)

    def find() -> tuple[Band, float] | None:
        spans, most = [], -math.inf
        for block in _blocks(constant, layout, groups):
            seen = condition.test(block)
            if (
                is_added
                and not (most := float(np.max(block[~seen].astype(float), initial=most))) < LOW
            ):
                return None
            last = sizes[1] - 1 - seen[..., ::-1].argmax(-1)
            spans.append([np.count_nonzero(seen, -1), seen.argmax(-1), last])
        band = _band(np.concatenate(spans, -1), sizes[1]) if spans else None
        return None if band is None else (band, most)

    # Every layer has the same mask, under labels of its own.
    places = tuple(
        tuple((labels.index(a) if a in labels else None, a.size) for a in axes.flat(group))
        for group in groups
    )
    return term.constants.remember((constant, condition.wanted, is_added, places), find)


def _blocks(
    constant: Constant, layout: axes.Layout, groups: Sequence[Sequence[Axis]]
) -> Iterator[np.ndarray]:
    """[any, a few queries, keys] in turn, or nothing if the constant is too large for that."""
    others, queries, keys = groups
    size, count = math.prod(map(axes.size_of, groups)), axes.size_of(queries)
    is_queries = [bool(queries) and axes.flat(group) == axes.flat(queries) for group in layout]
    if size <= 16 * MOST_ELEMENTS and not any(is_queries):
        yield axes.arrange(constant.array(), layout, groups)
    elif size <= _MOST_READ and any(is_queries):
        step = max(MOST_ELEMENTS * count // size, 1)
        for start in range(0, count, step):
            rows = range(start, min(start + step, count))
            (few,) = axes.fresh([len(rows)])
            pairs = list(zip(is_queries, constant.shape, layout, strict=True))
            window = tuple(rows if flag else range(n) for flag, n, _ in pairs)
            labels = tuple(few if flag else group for flag, _, group in pairs)
            yield axes.arrange(constant.array(window), labels, (others, few, keys))


def _band(spans: np.ndarray, keys: int) -> Band | None:
    """From how many keys each query sees, and the first and the last, all [any, queries]."""
    counts, first, last = spans
    if not counts.any():
        return None
    rows = np.arange(queries := counts.shape[1])
    left, right = (int(reach[counts > 0].max()) for reach in (rows - first, last - rows))
    band = Band(None if left >= queries - 1 else left, None if right >= keys - 1 else right)
    # The band holds all that is seen, so equal counts make the two equal.
    return band if (counts == band.counts(queries, keys)).all() else None
