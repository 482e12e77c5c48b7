"""What the HIP runtime knows and XLA does not pass on."""

import contextlib
import ctypes
import os
from ctypes import byref, c_int, c_size_t

import jax

_LIBRARIES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so")


def memory_info(device: jax.Device) -> tuple[int, int] | None:
    """The whole card's free and total bytes, or None if the runtime fails."""
    current, free, total = c_int(), c_size_t(), c_size_t()
    if (hip := _runtime()) is None or hip.hipGetDevice(byref(current)):
        return None
    try:
        failed = hip.hipSetDevice(device.local_hardware_id)
        failed = failed or hip.hipMemGetInfo(byref(free), byref(total))
    finally:
        hip.hipSetDevice(current)
    return None if failed else (free.value, total.value)


def _runtime() -> ctypes.CDLL | None:
    """The one that XLA has loaded, since a second would know nothing of its devices."""
    for name in _LIBRARIES:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return None
