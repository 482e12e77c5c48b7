"""One reading of a device's memory, from the best source that the device has."""

import dataclasses

import jax

from portakern.device import _buffers, _cuda, _hooks, _host
from portakern.device._detection import platform_of

_RULES = dict.fromkeys(
    ("allocated", "reserved", "peak_allocated", "peak_reserved", "limit"), _hooks.COUNT
)


@dataclasses.dataclass
class Reading:
    """Bytes, or None where unknown. The peaks are the source's own, which nothing here resets."""

    allocated: int | None = None
    reserved: int | None = None
    peak_allocated: int | None = None
    peak_reserved: int | None = None
    limit: int | None = None
    scratch: int = 0  # The part of `reserved` that is set aside for programs' temporaries.
    on_host: bool = False  # `reserved` and its peak are the process's resident memory.


def reported(device: jax.Device) -> Reading:
    """What the vendor's hook and the allocator say; the hook wins."""
    platform = platform_of(device)
    figures = _from_allocator(device)
    is_async = platform == "cuda" and _cuda.allocator() == "cuda_async"
    if is_async and (pool := _cuda.pool_size(device)):
        figures["reserved"], figures["peak_reserved"] = pool
    hooked = _hooks.fields("memory_stats", platform, device, _RULES, ignored=("peak_is_exact",))
    for name in hooked.keys() & {"allocated", "reserved"}:
        figures.pop(f"peak_{name}", None)  # The allocator's peak is that of another figure.
    return Reading(**(figures | hooked))


def read(device: jax.Device, *, count_buffers: bool = True) -> Reading:
    """`reported`, filled in from live buffers and resident memory where the allocator is silent."""
    reading = reported(device)
    silent = reading.allocated is None
    # Resident memory says nothing of a chip that is known to have memory of its own.
    if reading.reserved is None and (
        device.platform == "cpu" or (silent and device.platform not in ("gpu", "tpu"))
    ):
        reading.reserved, reading.peak_reserved = _host.resident()
        reading.on_host = True
    if silent and count_buffers:
        reading.allocated = _buffers.live_bytes(device)
    return reading


def _from_allocator(device: jax.Device) -> dict:
    try:
        stats = device.memory_stats() or {}
    except RuntimeError:  # XLA raises for some allocators that keep none, and for remote devices.
        stats = {}
    stats = {
        key: value for key, value in stats.items() if value >= 0
    }  # Plugins write -1 for unset.
    figures = {
        "allocated": stats.get("bytes_in_use"),
        "peak_allocated": stats.get("peak_bytes_in_use"),
        "reserved": stats.get("pool_bytes"),
        "peak_reserved": stats.get("peak_pool_bytes"),
        "limit": stats.get("bytes_limit") or None,
    }
    # A TPU sets these bytes aside beside those in use. Allocators that reserve nothing write 0.
    scratch, peak = stats.get("bytes_reserved", 0), stats.get("peak_bytes_reserved", 0)
    if figures["reserved"] is None and (scratch or peak):
        figures["scratch"] = scratch
        figures["reserved"] = (figures["allocated"] or 0) + scratch
        if peak:
            figures["peak_reserved"] = (figures["peak_allocated"] or 0) + peak
    return figures
