"""Gives cached memory back."""

import gc
import warnings
import weakref
from typing import Protocol

import jax

from portakern.device import _cuda, _hooks, _host, _peaks
from portakern.device._buffers import resolve_local, synchronize
from portakern.device._detection import DeviceLike, platform_of


class _HoldsPrograms(Protocol):
    def _drop_programs(self) -> None: ...


# Whatever keeps compiled programs outside JAX's caches adds itself here.
program_holders: weakref.WeakSet[_HoldsPrograms] = weakref.WeakSet()

_advised: set[str] = set()


def empty_cache(device: DeviceLike = None, *, compiled: bool = False) -> int:
    """Waits for `device`, releases the memory that nothing uses, and returns the bytes released.

    Live arrays stay valid. Under an allocator that cannot release memory, this returns 0 and warns
    once with the setting that can.

    Args:
      device: whatever `resolve` takes. CPU devices share one heap, so any of them trims it.
      compiled: also drop every compiled program in the process, `precompile`'s included. Each is
        compiled again when it is next called.
    """
    if not isinstance(compiled, bool):
        raise TypeError(f"compiled must be True or False. Got {compiled!r}.")
    found = resolve_local(device)
    platform = platform_of(found)
    synchronize(found)
    before, _ = _peaks.sample(found)
    if compiled:
        for holder in list(program_holders):
            holder._drop_programs()
        jax.clear_caches()
    gc.collect()  # Arrays in reference cycles, and the buffers that JAX frees on a collection.

    if platform == "cpu":
        _host.trim_heap()
    hooked = _hooks.empty_cache(platform, found)
    if hooked is not None and platform != "cpu":
        return hooked
    if before.on_host:
        _host.trim_heap()
        return max(hooked or 0, (before.reserved or 0) - (_host.resident()[0] or 0))
    if found.platform == "gpu" and _cuda.allocator() == "platform":
        # This allocator keeps nothing, so only what was just collected has gone back.
        return max(0, (before.allocated or 0) - (_peaks.sample(found)[0].allocated or 0))
    if platform == "cuda" and _cuda.allocator() == "cuda_async":
        hooked = _cuda.trim_pool(found)
    if hooked is None:
        _advise(platform)
    return hooked or 0


def _advise(platform: str) -> None:
    if platform in _advised:
        return
    _advised.add(platform)
    if platform == "cuda" and _cuda.allocator() == "cuda_async":
        advice = "The CUDA driver could not be loaded, or refused to trim its pool."
    elif platform in ("cuda", "rocm"):
        setting = "'cuda_async', preallocate=False" if platform == "cuda" else "'platform'"
        advice = (
            f"The {_cuda.allocator()!r} allocator keeps its pool. To get memory back, call "
            f"portakern.device.configure(allocator={setting}) before JAX starts."
        )
    else:
        advice = (
            "Its allocator keeps its memory, and no setting of JAX's changes that. Its vendor can "
            "supply portakern.Backend(empty_cache=...)."
        )
    warnings.warn(
        f"empty_cache cannot release memory on {platform}. {advice}", RuntimeWarning, stacklevel=3
    )
