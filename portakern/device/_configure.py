"""The GPU allocator's settings, which JAX reads from the environment as it starts."""

import numbers
import os

from portakern.device import _internals

_ALLOCATORS = ("default", "bfc", "cuda_async", "platform", "vmm")


def configure(
    *,
    allocator: str | None = None,
    preallocate: bool | None = None,
    memory_fraction: float | None = None,
) -> None:
    """Sets up the GPU allocator for this process and its children. None leaves a setting alone.

    Args:
      allocator: "default" or "bfc" (a pool that is never returned), "cuda_async" (a pool that
        `empty_cache` trims), "platform" (no pool, and slow) or "vmm".
      preallocate: whether to take the whole pool at the start.
      memory_fraction: the share of each GPU's memory that the pool may have, above 0 and up to 1.

    Raises:
      RuntimeError: JAX's backends have started, so the settings would have no effect.
    """
    if allocator is not None and allocator not in _ALLOCATORS:
        raise ValueError(f"allocator must be one of {', '.join(_ALLOCATORS)}. Got {allocator!r}.")
    if not isinstance(preallocate, bool | None):
        raise TypeError(f"preallocate must be True or False. Got {preallocate!r}.")
    if memory_fraction is not None:
        problem = f"memory_fraction must be a number above 0 and up to 1. Got {memory_fraction!r}."
        if isinstance(memory_fraction, bool) or not isinstance(memory_fraction, numbers.Real):
            raise TypeError(problem)
        if not 0 < float(memory_fraction) <= 1:
            raise ValueError(problem)
    if _internals.backends_started():
        raise RuntimeError(
            "configure must be called before JAX starts its backends, and they have started. Call "
            "it before making any array or asking about any device."
        )
    if allocator is not None:
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = allocator
    if preallocate is not None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(preallocate).lower()
    if memory_fraction is not None:
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses both names at once.
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(float(memory_fraction))
