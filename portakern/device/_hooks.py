"""Calls the device hooks of `portakern.Backend`s. A faulty hook warns and is passed over."""

import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from portakern import _plugins

_SYNONYMS = ({"mps", "metal"}, {"npu", "ascend"})

_running = threading.local()
_warned: set[tuple[str, str]] = set()

# What a value must be, in words and as a test.
Rule = tuple[str, Callable[[Any], bool]]
COUNT: Rule = (
    "an integer, 0 or more",
    lambda value: (
        isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= 0)
    ),
)
TEXT: Rule = ("a string", lambda value: isinstance(value, str))
TEXTS: Rule = (
    "a list of strings",
    lambda value: (
        isinstance(value, list | tuple | set | frozenset) and all(isinstance(v, str) for v in value)
    ),
)


def names(platform: str) -> set[str]:
    """Every name that finds `platform`, in lower case."""
    found = {platform.lower()}
    for backend in backends_for(platform):
        if TEXTS[1](backend.aliases):
            found.update(alias.lower() for alias in backend.aliases)
        else:
            _warn(backend, "aliases", f"is {backend.aliases!r}, but must be {TEXTS[0]}")
    return _with_synonyms(found)


def fields(
    hook: str,
    platform: str,
    device: jax.Device,
    rules: Mapping[str, Rule],
    ignored: Collection = (),
) -> dict[str, Any]:
    """The valid entries of the mappings that the platform's `hook`s return, None left out."""
    found = {}
    for backend, result in _results(hook, platform, device):
        if not isinstance(result, Mapping | None):
            _warn(backend, hook, f"returned {result!r}, but must return a mapping")
            continue
        for key, value in (result or {}).items():
            if key in ignored:
                continue
            if key not in rules:
                _warn(backend, hook, f"returned the key {key!r}; the keys are {', '.join(rules)}")
            elif rules[key][1](value):
                found[key] = int(value) if rules[key] is COUNT else value
            elif value is not None:
                problem = f"returned {key}={value!r}, but that must be {rules[key][0]}, or None"
                _warn(backend, hook, problem, about=key)
    return found


def empty_cache(platform: str, device: jax.Device) -> int | None:
    """The bytes that the platform's hooks released, or None if it has no such hook."""
    if all(backend.empty_cache is None for backend in backends_for(platform)):
        return None
    released = 0
    for backend, result in _results("empty_cache", platform, device):
        if COUNT[1](result):
            released += int(result)
        else:
            _warn(backend, "empty_cache", f"returned {result!r}, but must return {COUNT[0]}")
    return released


def is_measured(platform: str, device: jax.Device) -> bool:
    return any(answer is True for _, answer in _results("is_measured", platform, device))


def is_running() -> bool:
    """Whether this thread is inside a hook."""
    return any(vars(_running).values())


def _with_synonyms(found: set[str]) -> set[str]:
    return found.union(*(group for group in _SYNONYMS if group & found))


def backends_for(platform: str) -> list[_plugins.Backend]:
    wanted = _with_synonyms({platform.lower()})
    return [b for b in _plugins.backends().values() if str(b.platform).lower() in wanted]


def _results(hook: str, platform: str, device: jax.Device) -> Iterator[tuple[Any, Any]]:
    # A hook may build on portakern's own answer, which must not call the hook again.
    if getattr(_running, hook, False):
        return
    for backend in backends_for(platform):
        if (function := getattr(backend, hook)) is None:
            continue
        setattr(_running, hook, True)
        try:
            result = function(device)
        except Exception as error:
            _warn(backend, hook, f"raised {type(error).__name__}: {error}", about="raised")
            continue
        finally:
            setattr(_running, hook, False)
        yield backend, result


def _warn(backend: _plugins.Backend, hook: str, problem: str, about: str | None = None) -> None:
    key = (f"{backend.platform}.{hook}", about or problem)
    if key not in _warned:
        _warned.add(key)
        warnings.warn(
            f"The {hook} hook of the portakern backend for {backend.platform!r} {problem}. "
            "That answer is ignored.",
            RuntimeWarning,
            stacklevel=2,
        )
