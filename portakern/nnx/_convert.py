"""Changes a Flax layer's class to ours, which keeps its variables and every reference to it."""

import functools
from typing import Any

from flax import nnx

_WITH_PRODUCTS = (nnx.Linear, nnx.LinearGeneral, nnx.Embed)


def convert(layer: Any, ours: type) -> None:
    if isinstance(layer, ours):
        return
    for name in ("input_format", "compute_format"):
        if isinstance(layer, _WITH_PRODUCTS) and not hasattr(layer, name):
            setattr(layer, name, None)
    theirs: Any = type(layer)
    object.__setattr__(layer, "__class__", ours if issubclass(ours, theirs) else _mix(theirs, ours))


def revert(layer: Any, added: tuple[type, ...]) -> None:
    """Undoes `convert` to one of these subclasses of our layers. The layer stays ours."""
    kind = type(layer)
    ours = next(each for each in added if issubclass(kind, each)).__base__
    assert ours is not None
    object.__setattr__(layer, "__class__", ours if kind in added else kind.__bases__[0])
    convert(layer, ours)


@functools.cache
def _mix(subclass: type, ours: type) -> type:
    """A user's subclass with our layer put between it and Flax's."""

    def reduce(self: Any) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name.
        return _blank, (subclass, ours), vars(self)

    namespace = {"__module__": subclass.__module__, "__reduce__": reduce}
    return type(subclass)(subclass.__name__, (subclass, ours), namespace)  # type: ignore[misc]


def _blank(subclass: type, ours: type) -> Any:
    return object.__new__(_mix(subclass, ours))
