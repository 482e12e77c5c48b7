"""Reads `axes` such as "(k),(k,*n)->(*n)" as the names of a call's independent dimensions."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from portakern._dispatch import Axes, leading_axes
from portakern._dispatch.leaves import arrays_in

_DIMENSION = r"\*?\w+"
_ARRAY = rf"\((?:{_DIMENSION}(?:,{_DIMENSION})*,?)?\)"
_SIDE = rf"{_ARRAY}(?:,{_ARRAY})*"


def parse(op: str, text: Any, arrays: Sequence[str]) -> Callable[..., Any]:
    """Gives what `Op.axes` does, as a function of the arguments and of the results' types."""
    if text is None:
        return lambda arguments, results: ({}, [(None,) * result.ndim for result in results])
    if not (isinstance(text, str) and re.fullmatch(f"{_SIDE}->{_SIDE}", text.replace(" ", ""))):
        raise ValueError(f"axes must be a signature such as '(k),(k,*n)->(*n)', got {text!r}.")
    inputs, outputs = (
        [re.findall(_DIMENSION, array) for array in re.findall(_ARRAY, side)]
        for side in text.replace(" ", "").split("->")
    )
    whose = f"axes {text!r} of {op}"
    if len(inputs) != len(arrays):
        raise ValueError(f"{whose} must list each of its arrays: {', '.join(arrays)}.")
    for listed in (*inputs, *outputs):
        for name in (name for name in listed if name.startswith("*")):
            if listed.count(name) > 1 or name[1:] in re.findall(_DIMENSION, text):
                raise ValueError(f"{whose} must star {name[1:]} everywhere, and once in an array.")

    def axes(arguments: dict[str, Any], results: Sequence[Any]) -> Any:
        shapes = {}
        for name, listed in zip(arrays, inputs, strict=True):
            found = {leaf.shape for leaf in arrays_in(arguments[name])}
            if len(found) > 1 or any(len(shape) < len(listed) for shape in found):
                raise ValueError(f"{whose} do not fit {name}, which has the shapes {found}.")
            if found:
                shapes[name] = listed, found.pop()
        batch = leading_axes(max((len(s) - len(names) for names, s in shapes.values()), default=0))
        if [result.ndim - len(batch) for result in results] != list(map(len, outputs)):
            raise ValueError(
                f"{whose} do not fit its results, {[result.shape for result in results]}. Each "
                f"must have the arrays' {len(batch)} leading dimensions, and then those listed."
            )
        named = {name: _names(batch, *entry) for name, entry in shapes.items()}
        sizes = [pair for n, (_, s) in shapes.items() for pair in zip(named[n], s, strict=True)]
        stretched = {name for name, size in sizes if size != 1}

        def unless_broadcast(name: str | None, size: Any) -> str | None:
            return None if size == 1 and name in stretched else name

        operands = {n: tuple(map(unless_broadcast, named[n], s)) for n, (_, s) in shapes.items()}
        pairs = zip(outputs, results, strict=True)
        return operands, [_names(batch, listed, result.shape) for listed, result in pairs]

    return axes


def _names(batch: Axes, listed: Sequence[str], shape: Sequence[Any]) -> Axes:
    """Leading dimensions line up from the right, as in broadcasting."""
    leading = batch[len(batch) - (len(shape) - len(listed)) :]
    return (*leading, *(name if name.startswith("*") else None for name in listed))
