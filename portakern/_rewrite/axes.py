"""Labels for axes, which keep their identity through reshapes, transposes and broadcasts."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp


class Mismatch(Exception):
    """The code is not the pattern that is being tried, and there is nothing to tell the user."""


@dataclasses.dataclass(eq=False)
class Axis:
    """A label. Once some reshape has divided it, it stands for its `parts`, the major one first."""

    size: Any
    parts: tuple["Axis", ...] = ()


# The labels of each of an array's dimensions. A dimension of size 1 has none.
Layout = tuple[tuple[Axis, ...], ...]


def fresh(shape: Iterable[Any]) -> Layout:
    return tuple(() if size == 1 else (Axis(size),) for size in shape)


def flat(*groups: Iterable[Axis]) -> list[Axis]:
    """The undivided labels that the groups stand for, in order."""
    return [
        part for group in groups for axis in group for part in (flat(axis.parts) or (axis,))
    ]  # fmt: skip


def size_of(axes: Iterable[Axis]) -> Any:
    return math.prod(axis.size for axis in axes)


def among(axes: Iterable[Axis], others: Iterable[Axis]) -> list[Axis]:
    wanted = flat(others)
    return [axis for axis in flat(axes) if axis in wanted]


def without(axes: Iterable[Axis], others: Iterable[Axis]) -> list[Axis]:
    unwanted = flat(others)
    return [axis for axis in flat(axes) if axis not in unwanted]


def regroup(axes: Iterable[Axis], shape: Iterable[Any]) -> Layout:
    """The layout after a reshape to `shape`, dividing labels where it has to."""
    waiting, layout = flat(axes)[::-1], []
    for size in shape:
        group = []
        while size != 1:
            if not waiting or 0 in (size, waiting[-1].size):
                raise Mismatch
            axis = waiting.pop()
            if size % axis.size != 0:
                if axis.size % size != 0:
                    raise Mismatch
                axis.parts = (Axis(size), Axis(axis.size // size))
                axis, minor = axis.parts
                waiting.append(minor)
            group.append(axis)
            size //= axis.size
        layout.append(tuple(group))
    if waiting:
        raise Mismatch
    return tuple(layout)


def arrange(
    array: Any, layout: Layout, target: Sequence[Sequence[Axis]], *, compact: bool = False
) -> Any:
    """`array`, laid out as `target`, and broadcast along the labels that it lacks.

    With `compact`, a dimension that has none of the array's labels gets size 1. A NumPy array
    stays one.
    """
    have, groups = flat(*layout), [flat(group) for group in target]
    if compact:
        groups = [group if among(group, have) else [] for group in groups]
    wanted = flat(*groups)
    order = [have.index(axis) for axis in wanted if axis in have]
    if order != sorted(order):
        array = array.reshape([axis.size for axis in have]).transpose(order)
    if len(wanted) > len(have):
        array = array.reshape([axis.size if axis in have else 1 for axis in wanted])
        broadcast = getattr(array, "__array_namespace__", lambda: jnp)().broadcast_to
        array = broadcast(array, [axis.size for axis in wanted])
    return array.reshape([size_of(group) for group in groups])
