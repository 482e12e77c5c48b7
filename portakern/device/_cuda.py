"""What the CUDA driver knows and XLA does not pass on. Each answer is None if the driver fails."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, TypeVar

import jax

_LIBRARY = "libcuda.so.1"

# From cuda.h.
_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38
_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5
_MEMPOOL_ATTR_RESERVED_MEM_HIGH = 6

_Answer = TypeVar("_Answer")


def allocator() -> str:
    """The GPU allocator that JAX was told to use."""
    return os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default").lower()


def _query(ask: Callable[[c_int], _Answer]) -> Callable[[jax.Device], _Answer | None]:
    def query(device: jax.Device) -> _Answer | None:
        if device.local_hardware_id is None or device not in device.client.local_devices():
            return None
        handle = c_int()
        try:
            _call("cuDeviceGet", byref(handle), device.local_hardware_id)
            return ask(handle)
        except OSError:
            return None

    return query


@_query
def properties(handle: c_int) -> dict[str, int]:
    """The `DeviceInfo` fields that JAX's device lacks."""
    total, cache = c_size_t(), c_int()
    _call("cuDeviceTotalMem_v2", byref(total), handle)
    _call("cuDeviceGetAttribute", byref(cache), _DEVICE_ATTRIBUTE_L2_CACHE_SIZE, handle)
    return {"total_memory": total.value, "l2_cache_size": cache.value}


@_query
def memory_info(handle: c_int) -> tuple[int, int]:
    """The whole card's free and total bytes."""
    free, total = c_size_t(), c_size_t()
    with _primary_context(handle):
        _call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


@_query
def pool_size(handle: c_int) -> tuple[int, int]:
    """The bytes in the default pool, which `cuda_async` allocates from, and their peak."""
    pool = _pool(handle)
    return (
        _pool_attribute(pool, _MEMPOOL_ATTR_RESERVED_MEM_CURRENT),
        _pool_attribute(pool, _MEMPOOL_ATTR_RESERVED_MEM_HIGH),
    )


@_query
def trim_pool(handle: c_int) -> int:
    """Gives the default pool's unused memory back, and returns how many bytes that was."""
    pool = _pool(handle)
    before = _pool_attribute(pool, _MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    with _primary_context(handle):
        # The pool counts a block as in use until the host has seen its stream-ordered free finish.
        _call("cuCtxSynchronize")
        _call("cuMemPoolTrimTo", pool, c_size_t(0))
    return max(0, before - _pool_attribute(pool, _MEMPOOL_ATTR_RESERVED_MEM_CURRENT))


def _pool(handle: c_int) -> c_void_p:
    pool = c_void_p()
    _call("cuDeviceGetDefaultMemPool", byref(pool), handle)
    return pool


def _pool_attribute(pool: c_void_p, attribute: int) -> int:
    value = c_uint64()
    _call("cuMemPoolGetAttribute", pool, attribute, byref(value))
    return value.value


@contextlib.contextmanager
def _primary_context(handle: c_int) -> Iterator[None]:
    """Makes the context that XLA uses current on this thread."""
    context = c_void_p()
    with contextlib.ExitStack() as undo:
        _call("cuDevicePrimaryCtxRetain", byref(context), handle)
        undo.callback(_call, "cuDevicePrimaryCtxRelease_v2", handle)
        _call("cuCtxPushCurrent_v2", context)
        undo.callback(_call, "cuCtxPopCurrent_v2", byref(c_void_p()))
        yield


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)  # XLA has loaded and initialised it already.


def _call(name: str, *arguments: Any) -> None:
    function = getattr(_driver(), name, None)
    if function is None or function(*arguments):
        raise OSError(f"The CUDA driver's {name} failed.")
