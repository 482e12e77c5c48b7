"""What an op can say about a named dimension, beyond that it may be sharded."""

from collections.abc import Sequence
from typing import Any, Self

from portakern._dispatch.op import BATCH, MAPPED, Axes


class Name(str):
    """A dimension's name, with traits that hold for one array's dimension of that name.

    Attributes:
      placed: a slice's result depends on where it lies, so examples cannot be folded into it.
      grouped: each slice serves a run of the other arrays' slices, as a key head does.
      stays: where another dimension wants the same mesh axis, that other one is gathered.
      beside: a dimension whose mesh axes this one may share. `Op.on_shard` then makes every shard
        of the one meet every shard of the other.
    """

    placed: bool
    grouped: bool
    stays: bool
    beside: str | None

    def __new__(
        cls,
        name: str,
        *,
        placed: bool = False,
        grouped: bool = False,
        stays: bool = False,
        beside: str | None = None,
    ) -> Self:
        self = super().__new__(cls, name)
        vars(self).update(placed=placed, grouped=grouped, stays=stays, beside=beside)
        return self


def trait(name: str | None, which: str) -> Any:
    """One of `Name`'s attributes, or None for a plain name."""
    return getattr(name, which, None)


def is_batch(name: str | None) -> bool:
    return name is not None and name.startswith((BATCH, MAPPED))


def sums_over(operands: Sequence[Axes], results: Sequence[Axes]) -> bool:
    """Whether some result is a plain sum over a named dimension."""
    names = {name for axes in operands for name in axes if name and not trait(name, "beside")}
    return not all(names <= set(axes) for axes in results)
