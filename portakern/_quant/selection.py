"""The `include` and `exclude` patterns that choose what is quantized, over dotted paths."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

_MOST_SHOWN = 12


def matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches the path, or one that it lies inside."""
    parts = path.split(".")
    paths = [".".join(parts[:count]) for count in range(len(parts) + 1)]
    return any(fnmatchcase(path, pattern) for path in paths for pattern in patterns)


def checked_patterns(
    name: str, given: Any, paths: Sequence[str], noun: str, action: str = "quantized"
) -> list[str]:
    """One that matches none of the paths is taken for a mistake."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    patterns = list(given) if several else [given]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"{name} must be a string or a list of strings, got {pattern!r}.")
        if not any(matches(path, [pattern]) for path in paths):
            shown = ", ".join(map(repr, paths[:_MOST_SHOWN])) or "none"
            raise ValueError(
                f"{name} pattern {pattern!r} matches no {noun} that can be {action}. Patterns are "
                f"shell-style, as in '*.mlp', and the {noun}s are {shown}"
                + (", ..." if len(paths) > _MOST_SHOWN else ".")
            )
    return patterns
