"""What compiling needs around it: free memory, the persistent cache and a progress bar."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from portakern import device

# A loaded program and its graphs take device memory that no analysis reports. Preloading leaves
# this much free for them, or a twentieth of a device too small to spare it.
_HEADROOM = 256 * 2**20

_cache_lock = threading.RLock()


def working_memory(program: jax.stages.Compiled) -> int:
    """The bytes that a call takes on each device besides its arguments; 0 if XLA does not say."""
    try:
        usage = program.memory_analysis()
    except jax.errors.JaxRuntimeError:
        usage = None
    if usage is None:
        return 0
    return usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes


def memory_shortage(devices: Sequence[jax.Device], needed: int) -> str | None:
    """Why no more should be loaded, if the programs so far could not run with headroom left."""
    for each in devices:
        free, total = device.get_memory_info(each)
        if free is not None and total is not None:
            wanted = needed + min(_HEADROOM, total // 20)
            if free < wanted:
                return f"{device.DeviceInfo(each)} has {free:,} bytes free and needs {wanted:,}."
    return None


@contextlib.contextmanager
def persistent_cache(folder: str | None) -> Iterator[None]:
    """Points JAX's one cache at `folder`, for quick compilations too, and then back."""
    if folder is None:
        yield
        return

    def apply(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX reads the folder's name only once.

    ours = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    with _cache_lock:
        theirs = {name: getattr(jax.config, name) for name in ours}
        apply(ours)
        try:
            yield
        finally:
            apply(theirs)


@contextlib.contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step, which moves a bar if there is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns()[:2], progress.MofNCompleteColumn())
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)
