"""Keeps compiled programs on disk, so that a second run starts without compiling."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

_FAULT = r"Error (reading|writing) persistent compilation cache entry for '([^']+)'"


def keep_compiled_programs() -> None:
    """The user's own setting is left alone. Call it inside `warnings.catch_warnings`."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "portakern")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _remove_what_jax_warns_of(folder)


def _remove_what_jax_warns_of(folder: Path) -> None:
    """JAX leaves an entry that a full disk cut short, and never writes over it."""
    show = warnings.showwarning

    def mend_or_show(message: Any, *details: Any, **named: Any) -> None:
        if (fault := re.match(_FAULT, str(message))) is None:
            show(message, *details, **named)
            return
        # The warning names only the program, which has an entry for each of its shapes.
        for entry in folder.glob(f"{glob.escape(fault[2])}*-cache"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.filterwarnings("always", _FAULT)
    warnings.showwarning = mend_or_show
