"""Folds a mapped axis into a dimension whose slices the op already treats independently."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.names import trait
from portakern._dispatch.op import Axes
from portakern._dispatch.rules.computation import Arrays, Flags, Types

_SYMBOLIC_SIZE = 64  # what a symbolic dimension counts as, when costs are compared


@dataclasses.dataclass(frozen=True)
class Folding:
    """Turns arrays with a leading axis of examples into one call's arrays, and back.

    Attributes:
      name: the dimension that takes the examples. With None there must be only one of them.
      interleaved: the examples go inside each slice, so that a grouped operand serves them all.
    """

    name: str | None = None
    interleaved: bool = False

    def repeats(self, axes: Axes) -> bool:
        """Whether an operand that the examples share has to be copied for each."""
        if self.name is None or self.name not in axes:
            return False
        return not (self.interleaved and trait(axes[axes.index(self.name)], "grouped"))

    def fold(self, args: Arrays, operand_axes: Sequence[Axes], mapped: Flags) -> list[Any]:
        count = args[mapped.index(True)].shape[0]

        def fold(array: Any, axes: Axes, is_mapped: bool) -> Any:
            if not (is_mapped or self.repeats(axes)):
                return array
            if self.name is None:
                return array[0]
            array = array if is_mapped else jnp.broadcast_to(array, (count, *array.shape))
            at, shape = axes.index(self.name), list(array.shape[1:])
            shape[at] *= count
            return jnp.moveaxis(array, 0, at + self.interleaved).reshape(shape)

        return list(map(fold, args, operand_axes, mapped))

    def unfold(self, array: Any, axes: Axes, count: Any, shape: Sequence[Any]) -> Any:
        """The inverse, for an array of which one example has `shape`."""
        at = 0 if self.name is None else axes.index(self.name) + self.interleaved
        return jnp.moveaxis(array.reshape(*shape[:at], count, *shape[at:]), at, 0)

    def copied(self, examples: Types, every_axes: Sequence[Axes], mapped: Flags) -> int:
        """The bytes that each example costs in copies. The arrays include the results."""

        def is_copied(example: Any, axes: Axes, is_mapped: bool) -> bool:
            if not is_mapped:
                return self.repeats(axes)
            passed = example.shape[: axes.index(self.name) + self.interleaved]
            return any(size != 1 for size in passed)

        arrays = zip(examples, every_axes, mapped, strict=True)
        return sum(bytes_of(array[0]) for array in arrays if is_copied(*array))


def foldings(every_axes: Sequence[Axes], mapped: Flags) -> Iterator[Folding]:
    """One for each dimension that all the results and mapped operands have."""
    for name in dict.fromkeys(filter(None, every_axes[-1])):
        found = [
            (each, is_mapped)
            for axes, is_mapped in zip(every_axes, mapped, strict=True)
            for each in axes
            if each == name
        ]
        counts = zip((axes.count(name) for axes in every_axes), mapped, strict=True)
        if any(trait(each, "placed") for each, _ in found):
            continue
        if all(count == 1 or not (count or is_mapped) for count, is_mapped in counts):
            grouped = [is_mapped for each, is_mapped in found if trait(each, "grouped")]
            yield Folding(name, interleaved=bool(grouped) and not any(grouped))


def bytes_of(array: Any) -> int:
    return math.prod(map(nominal, array.shape)) * jax.dtypes.itemsize_bits(array.dtype) // 8


def nominal(size: Any) -> int:
    return size if isinstance(size, int) else _SYMBOLIC_SIZE
