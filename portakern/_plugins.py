"""Loads backends by name, built-in or from the `portakern.backends` entry points."""

import dataclasses
import importlib.metadata
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

ENTRY_POINT_GROUP = "portakern.backends"

# Named as a vendor's entry point is, so that a built-in backend has no way in that a vendor lacks.
_BUILT_IN = tuple(
    importlib.metadata.EntryPoint(name, f"portakern._backends.{name}:load", "built-in")
    for name in ("cpu", "cuda", "tpu")
)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One implementation of one op. The fields are the arguments of `portakern.register`, and:

    Attributes:
      sources: gives what the kernel is made of besides its Python package: the path of a file or
        a folder, or other text, such as a library's version. When that changes, the kernel is
        verified again and its tuning is dropped.
      compact_scales: it takes weights of GGUF's K types as they are held, with the int8 leaves
        `scale_multiples` and `offset_multiples`, and for each 256 rows the float16 `scale_units`
        and `offset_units`. Otherwise their scales are multiplied out for it.
    """

    op: Any  # the op or its name
    _: dataclasses.KW_ONLY
    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    options: Sequence[str] = ()
    supports: Callable[[Any], str | None] | None = None
    priority: float = 0
    configure: Callable[[Any], Sequence[Mapping[str, Any]]] | None = None
    verify: bool = False
    sources: Callable[[], Iterable[Path | str]] | None = None
    compact_scales: bool = False


@dataclasses.dataclass(frozen=True)
class Backend:
    """What a `portakern.backends` entry point gives for one platform: kernels and device hooks.

    Attributes:
      platform: the name that the PJRT plugin gives its platform.
      kernels: the ops that it speeds up.
      aliases: other names by which `portakern.device` finds the platform.
      properties: a device's `DeviceInfo` fields, by name.
      memory_stats: a device's figures, under the keys of `portakern.device.memory_stats`.
      empty_cache: releases a device's cached memory and returns the bytes released.
      compute_formats: takes an op's name and a device kind, and gives each `compute_format` in
        which that op is faster there than in floats. Without it, none is.
      is_measured: whether its kernels' priorities were timed on a device like this one. They are
        then not raced there, unless the user asks.
    """

    platform: str
    _: dataclasses.KW_ONLY
    kernels: Sequence[Kernel] = ()
    aliases: Sequence[str] = ()
    properties: Callable[[jax.Device], Mapping[str, Any]] | None = None
    memory_stats: Callable[[jax.Device], Mapping[str, Any] | None] | None = None
    empty_cache: Callable[[jax.Device], int] | None = None
    compute_formats: Callable[[str, str], Sequence[str]] | None = None
    is_measured: Callable[[jax.Device], bool] | None = None


# Re-entrant, because a plugin may call into portakern while it is being imported.
_lock = threading.RLock()
_loaded: dict[importlib.metadata.EntryPoint, Backend | None] = {}
_failures: dict[str, str] = {}
_entry_points: list[importlib.metadata.EntryPoint] = []


def backends() -> dict[str, Backend]:
    """Every backend by its entry point's value, loaded on the first call. Starts no XLA backend."""
    with _lock:
        if not _entry_points:
            _entry_points.extend(_BUILT_IN)
            _entry_points.extend(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP))
        for entry_point in _entry_points:
            if entry_point not in _loaded:
                _load(entry_point)
        return {point.value: backend for point, backend in _loaded.items() if backend is not None}


def failures() -> dict[str, str]:
    """Why each entry point that could not be loaded failed, by its name."""
    backends()
    return dict(_failures)


def _load(entry_point: importlib.metadata.EntryPoint) -> None:
    _loaded[entry_point] = None
    try:
        loaded = entry_point.load()
        if callable(loaded) and not _is_op(loaded):
            loaded = loaded()
        _check(loaded)
    except Exception as error:
        if isinstance(error, AttributeError) and _is_being_imported(entry_point.module):
            # The program imported the vendor's module first, and that has called portakern.
            del _loaded[entry_point]
            return
        if entry_point in _BUILT_IN:
            del _loaded[entry_point]
            raise
        reason = _failures[entry_point.name] = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"The portakern backend {entry_point.name!r} failed to load and is ignored. {reason}",
            RuntimeWarning,
            stacklevel=2,
        )
    else:
        if isinstance(loaded, Backend):
            _loaded[entry_point] = loaded


def _is_op(loaded: Any) -> bool:
    return hasattr(loaded, "portable")  # `Op` lies in a layer above this one.


def _check(loaded: Any) -> None:
    if loaded is None or isinstance(loaded, types.ModuleType) or _is_op(loaded):
        return  # It has called `op` or `register` itself.
    if not isinstance(loaded, Backend):
        raise TypeError(f"it must give a portakern.Backend, not {type(loaded).__name__}")
    if not isinstance(loaded.platform, str) or not loaded.platform:
        raise TypeError(f"platform must be a name, got {loaded.platform!r}")
    for field in ("kernels", "aliases"):
        if not isinstance(value := getattr(loaded, field), tuple | list):
            raise TypeError(f"{field} must be a tuple or a list, got {type(value).__name__}")


def _is_being_imported(module: str) -> bool:
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)
