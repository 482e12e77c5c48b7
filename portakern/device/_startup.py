"""Starts JAX's backends once, and keeps the reason for each one that does not start."""

import importlib.util
import os
import re
import threading
import warnings
from typing import Any

import jax

from portakern.device import _internals

_lock = threading.RLock()
_failures: dict[str, str] = {}
_started = False


def clients() -> dict[str, Any]:
    """The XLA clients that work, by the name that each was registered under."""
    global _started
    with _lock:
        if not _started:
            _start()
            _started = True
            for name, reason in _failures.items():
                warnings.warn(
                    f"The JAX backend {name!r} failed to start, so its devices are unavailable. "
                    f"{reason}",
                    RuntimeWarning,
                    stacklevel=2,
                )
    try:
        return dict(_internals.backends())
    except RuntimeError:  # Nothing started; `failures` says why.
        return {}


def failures() -> dict[str, str]:
    """Why each installed or requested backend is not running."""
    running = clients()
    found = {}
    if not jax.config.jax_platforms:
        for name in _internals.required_backends():
            found[name] = "JAX registered it but found no device, or stopped at an earlier error."
    for name, reason in _internals.start_errors().items():
        # JAX tries these two on every machine, installed or not.
        if name != "proxy" and (name != "tpu" or _has_libtpu()):
            found[name] = reason
    return {name: reason for name, reason in (found | _failures).items() if name not in running}


def _start() -> None:
    if _internals.backends_started():
        return
    try:
        with _internals.tolerate_broken_plugins(_failures):
            _internals.backends()
    except Exception as error:
        # A platform named in JAX_PLATFORMS failed, or a plugin's library did not load.
        named = re.match(r"Unable to initialize backend '(.+?)': (.*)", str(error), re.DOTALL)
        name, reason = named.groups() if named else ("jax", f"{type(error).__name__}: {error}")
        _failures[name] = reason
    required = _internals.required_backends()
    _failures.update({k: v for k, v in _internals.start_errors().items() if k in required})


def _has_libtpu() -> bool:
    return "TPU_LIBRARY_PATH" in os.environ or importlib.util.find_spec("libtpu") is not None
