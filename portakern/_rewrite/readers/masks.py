"""Splits a mask into the conditions that make it up, and finds the bands among them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis
from portakern._rewrite.terms import Term, either_order


@dataclasses.dataclass(frozen=True)
class Condition:
    """Holds where `term != 0` equals `wanted`."""

    term: Term
    wanted: bool

    def same(self, other: "Condition") -> bool:
        return self.wanted == other.wanted and self.term.same(other.term)


def conditions(term: Term, wanted: bool, depth: int = 12) -> list[Condition]:
    """Conditions that all hold just where `term != 0` equals `wanted`."""
    number = term.number
    if number is not None and (number > 0 if wanted else number == 0):
        return []
    parts = _parts(term, wanted) if depth else None
    if parts is None:
        return [Condition(term.source, wanted)]
    found = [condition for part in parts for condition in conditions(*part, depth - 1)]
    # `x > 0` is `x != 0` only if x cannot be negative.
    if term.op == "gt" and any(condition.term.dtype != bool for condition in found):
        return [Condition(term.source, wanted)]
    return found


def _parts(term: Term, wanted: bool) -> list[tuple[Term, bool]] | None:
    is_boolean = term.dtype == bool
    if term.op == "convert_element_type":
        (operand,) = term.operands()
        return [(operand, wanted)] if is_boolean or operand.dtype == bool else None
    if term.op == "not" and is_boolean:
        return [(term.operands()[0], not wanted)]
    if term.op in ("ne", "eq"):
        tested = [a for a, b in either_order(term, term.op) if b.number == 0]
        return [(tested[0], wanted == (term.op == "ne"))] if tested else None
    if term.op == "gt" and term.operands()[1].number == 0:
        return [(term.operands()[0], wanted)]
    if (is_boolean and term.op == ("and" if wanted else "or")) or (wanted and term.op == "mul"):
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

    def mask(self, queries: int, keys: int) -> Any:
        ahead = jnp.arange(keys) - jnp.arange(queries)[:, None]
        left, right = self._limits(queries, keys)
        return ((-left <= ahead) & (ahead <= right))[None, None]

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


def band_of(term: Term, test: Any, queries: Sequence[Axis], keys: Sequence[Axis]) -> Band | None:
    """The band in which `test`, a function of NumPy arrays, holds of `term`, if that is known."""
    sizes = (axes.size_of(queries), axes.size_of(keys))
    if not all(isinstance(size, int) for size in sizes) or (known := term.known) is None:
        return None
    array, layout = known
    labels = axes.flat(*layout)
    groups = (axes.without(labels, [*queries, *keys]), queries, keys)

    def find() -> Band | None:
        return _band(test(axes.arrange(array, layout, groups)))

    # Every layer has the same mask, under labels of its own.
    places = tuple(
        tuple((labels.index(a) if a in labels else None, a.size) for a in axes.flat(group))
        for group in groups
    )
    return term.constants.remember(("band", id(array), test, places), find)


def _band(seen: np.ndarray) -> Band | None:
    """`seen` is [any, queries, keys]."""
    _, queries, keys = seen.shape
    counts, rows = np.count_nonzero(seen, -1), np.arange(queries)
    if not counts.any():
        return None
    first, last = seen.argmax(-1), keys - 1 - seen[..., ::-1].argmax(-1)
    left, right = (int(reach[counts > 0].max()) for reach in (rows - first, last - rows))
    band = Band(None if left >= queries - 1 else left, None if right >= keys - 1 else right)
    # The band holds all that is seen, so equal counts make the two equal.
    return band if (counts == band.counts(queries, keys)).all() else None
