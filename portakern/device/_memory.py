"""A device's memory figures, in bytes. One that the platform does not report is None."""

import numbers
from typing import TypedDict

from portakern.device import _cuda, _host, _peaks, _readings, _rocm
from portakern.device._buffers import resolve_local
from portakern.device._detection import (
    DeviceLike,
    get_device,
    inventory,
    is_cuda_available,
    platform_of,
)
from portakern.device._info import DeviceInfo


class MemoryStats(TypedDict):
    allocated: int | None
    reserved: int | None
    peak_allocated: int | None
    peak_reserved: int | None
    limit: int | None
    peak_is_exact: bool


def memory_stats(device: DeviceLike = None) -> MemoryStats:
    """Every figure at once, as a dict.

    The keys are `allocated`, `reserved`, `peak_allocated`, `peak_reserved`, `limit` (the most that
    the allocator will hand out) and `peak_is_exact`, which is False while `peak_allocated` is only
    the highest value that a call to this module has seen.
    """
    found = resolve_local(device)
    reading, peaks = _peaks.sample(found)
    limit = reading.limit
    if limit is None and found.platform == "cpu":
        limit = _host.memory_info()[1]
    return {
        "allocated": reading.allocated,
        "reserved": reading.reserved,
        "peak_allocated": peaks.allocated.value,
        "peak_reserved": peaks.reserved.value,
        "limit": limit,
        "peak_is_exact": peaks.allocated.is_exact,
    }


def memory_allocated(device: DeviceLike = None) -> int | None:
    """The bytes in use: the allocator's figure or, without one, the live buffers on `device`."""
    return memory_stats(device)["allocated"]


def memory_reserved(device: DeviceLike = None) -> int | None:
    """The bytes that the allocator holds, used or not; on CPU, the process's resident memory."""
    return memory_stats(device)["reserved"]


def max_memory_allocated(device: DeviceLike = None) -> int | None:
    """The peak of `memory_allocated` since the last reset."""
    return memory_stats(device)["peak_allocated"]


def max_memory_reserved(device: DeviceLike = None) -> int | None:
    """The peak of `memory_reserved` since the last reset."""
    return memory_stats(device)["peak_reserved"]


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Restarts both of the device's peaks from what is in use now."""
    _peaks.reset(resolve_local(device))


def get_memory_info(device: DeviceLike = None) -> tuple[int | None, int | None]:
    """`(free, total)`: the bytes that JAX could still allocate, and the most that it may have."""
    found = resolve_local(device)
    reading = _readings.reported(found)
    driver = {"cuda": _cuda.memory_info, "rocm": _rocm.memory_info}.get(platform_of(found))
    card = driver(found) if driver else None
    if (total := reading.limit) is None:
        if found.platform == "cpu":
            return _host.memory_info()
        if card:
            return card
        total = DeviceInfo(found).total_memory
    if total is None:
        return None, None
    allocated = memory_allocated(found) or 0
    free = total - allocated - reading.scratch
    # A pool grows only into what other processes leave, unless it may spill to the host's memory.
    if card and total <= card[1]:
        free = min(free, card[0] + max(0, (reading.reserved or 0) - allocated))
    return max(0, free), total


def get_max_cuda_memory(device: DeviceLike = None) -> int:
    """A CUDA device's peak since the last call, in whole MiB, as in MMEngine. Resets that peak.

    Args:
      device: a CUDA device or its index. None is the default device if that is one, else "cuda:0".

    Raises:
      RuntimeError: there is no CUDA device.
    """
    if not is_cuda_available():
        raise RuntimeError(
            "get_max_cuda_memory needs a CUDA device, and there is none; max_memory_allocated "
            f"works on any device. {inventory()}"
        )
    if device is None and get_device() != "cuda":
        device = "cuda"
    elif isinstance(device, numbers.Integral):
        device = f"cuda:{device}"
    found = resolve_local(device)
    if platform_of(found) != "cuda":
        raise ValueError(
            f"device must be a CUDA device, such as 'cuda:0'. Got {device!r}; "
            "max_memory_allocated works on any device."
        )
    return (_peaks.reset(found).allocated.value or 0) // 2**20
