"""Detection, memory figures and cache clearing, the same for every XLA device.

Importing this starts no backend; the first question about a device does.
"""

from portakern.device._buffers import synchronize
from portakern.device._cache import empty_cache
from portakern.device._configure import configure
from portakern.device._detection import (
    device_count,
    get_device,
    is_available,
    is_cuda_available,
    is_mlu_available,
    is_mps_available,
    is_musa_available,
    is_npu_available,
    is_rocm_available,
    is_tpu_available,
    resolve,
)
from portakern.device._info import DeviceInfo
from portakern.device._memory import (
    get_max_cuda_memory,
    get_memory_info,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
)
from portakern.device._tracking import track_memory

__all__ = [
    "DeviceInfo",
    "configure",
    "device_count",
    "empty_cache",
    "get_device",
    "get_max_cuda_memory",
    "get_memory_info",
    "is_available",
    "is_cuda_available",
    "is_mlu_available",
    "is_mps_available",
    "is_musa_available",
    "is_npu_available",
    "is_rocm_available",
    "is_tpu_available",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "resolve",
    "synchronize",
    "track_memory",
]
