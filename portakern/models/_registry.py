"""Finds a family: one that was registered, one of another package, or a file in `families`."""

import functools
import importlib.metadata
import pkgutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import one_line
from portakern.models._family import Family, Weight

ENTRY_POINT_GROUP = "portakern.families"
HOW_TO_ADD = "A family is one file: see docs/families.md in portakern's repository."

_registered: dict[str, Family] = {}


def register_family(family: Family) -> Family:
    """Lets `load` read checkpoints of `family.model_type`, in place of any family of that name.

    A package does the same with an entry point in the group "portakern.families", whose name is
    the `model_type`. docs/families.md has a whole example.

    Returns:
      `family`.
    """
    _registered[_checked(family).model_type] = family
    return family


def _checked(family: object) -> Family:
    if not isinstance(family, Family):
        raise ValueError(
            f"family must be a portakern.models.extend.Family, got {type(family).__name__}."
        )
    if not isinstance(family.model_type, str) or not family.model_type:
        raise ValueError(f"model_type must be a name, got {family.model_type!r}.")
    if isinstance(family.architectures, str) or not family.architectures:
        raise ValueError(f"architectures must be a list of names, got {family.architectures!r}.")
    if not family.weights or not all(isinstance(row, Weight) for row in family.weights):
        raise ValueError(f"weights must be a list of Weight, got {family.weights!r:.200}.")
    return family


@functools.cache
def _entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    """A built-in family has no way in that another package lacks. A private one is not listed."""
    files = pkgutil.iter_modules([str(Path(__file__).with_name("families"))])
    built_in = (
        importlib.metadata.EntryPoint(name, f"portakern.models.families.{name}:FAMILY", "built-in")
        for _, name, _ in files
    )
    installed = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {_as_file(point.name): point for point in (*built_in, *installed)}


def _as_file(model_type: str) -> str:
    return model_type.replace("-", "_")


def family_named(model_type: str) -> Family:
    if model_type in _registered:
        return _registered[model_type]
    point = _entry_points()[_as_file(model_type)]
    try:
        family = _checked(point.load())
        if _as_file(family.model_type) != _as_file(model_type):
            raise ValueError(f"its model_type is {family.model_type!r}.")
    except Exception as error:
        raise ValueError(
            f"The family {model_type!r} failed to load from {point.value}: {one_line(error)}"
        ) from error
    return family


def family_in(settings: Settings, key: str = "model_type") -> Family:
    name = settings.get(key)
    if not isinstance(name, str) or not (name in _registered or _as_file(name) in _entry_points()):
        got = "it is missing" if name is None else f"got {name!r:.200}"
        known = ", ".join(sorted({family.model_type for family in families()}))
        raise settings.error(f"{key} must be one of {known}; {got}. {HOW_TO_ADD}")
    return family_named(name)


def families() -> Iterator[Family]:
    """Those that were registered come last. One broken package does not hide the others."""
    names = (name for name in sorted({*_entry_points(), *_registered}) if not name.startswith("_"))
    for name in sorted(names, key=_registered.__contains__):
        try:
            yield family_named(name)
        except ValueError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)
