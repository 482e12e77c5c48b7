"""Sums that remember how large their terms were."""

import dataclasses
import math
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Sum:
    """A result whose terms may cancel, so that its rounding error follows them and not itself.

    Attributes:
      terms: the root of the sum of their squares. Where that is 0, a kernel must give exactly 0.
    """

    value: np.ndarray
    terms: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def T(self) -> "Sum":
        return Sum(self.value.T, self.terms.T)

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.value + other.value, np.hypot(self.terms, other.terms))

    def __mul__(self, factor: Any) -> "Sum":
        return Sum(self.value * factor, self.terms * np.abs(factor))

    def reshape(self, *shape: int) -> "Sum":
        return Sum(self.value.reshape(shape), self.terms.reshape(shape))

    def summed_to(self, shape: tuple[int, ...]) -> "Sum":
        """The gradient of an operand of `shape` that was broadcast."""
        padded = (1,) * (self.value.ndim - len(shape)) + shape
        axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
        terms = np.sqrt(np.square(self.terms).sum(axes))
        return Sum(np.asarray(self.value.sum(axes)), np.asarray(terms)).reshape(*shape)

    def scattered(self, index: tuple[Any, ...], shape: tuple[int, ...]) -> "Sum":
        """The gradient of an operand of `shape` that was read at `index`."""
        places = np.arange(math.prod(shape)).reshape(shape)[index]
        flat = np.broadcast_to(places, self.shape).ravel()
        value, squares = (
            np.bincount(flat, each.ravel(), math.prod(shape)).reshape(shape)
            for each in (self.value, np.square(self.terms))
        )
        return Sum(value, np.asarray(np.sqrt(squares)))


def term(value: Sum | np.ndarray) -> Sum:
    return value if isinstance(value, Sum) else Sum(value, np.abs(value))


def contract(subscripts: str, left: Sum | np.ndarray, right: np.ndarray) -> Sum:
    left = term(left)
    squares = np.einsum(subscripts, np.square(left.terms), np.square(right), optimize=True)
    return Sum(np.einsum(subscripts, left.value, right, optimize=True), np.sqrt(squares))


def to_its_largest(array: np.ndarray) -> Sum:
    """An element may be off by a share of the largest, unless nothing contributes to it."""
    return Sum(array, np.abs(array).max(initial=0) * (array != 0))
