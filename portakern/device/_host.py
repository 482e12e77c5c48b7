"""What the operating system says of this process's memory and processors, within its cgroups."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PROC = Path("/proc")
_CPUS = Path("/sys/devices/system/cpu")

# Of the hundreds of flags in /proc/cpuinfo, those that say which arithmetic the processor has.
_VECTOR_FLAG = re.compile(r"sss?e|avx|amx|fma|f16c|asimd|sve|sme(?!p)|i8mm|bf16")


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("before_mapped", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("before_used", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after_used", ctypes.c_size_t * 2),
    )


def resident() -> tuple[int | None, int | None]:
    """The process's resident bytes, and their peak."""
    status = _table(_PROC / "self/status")
    return _kibibytes(status.get("VmRSS")), _kibibytes(status.get("VmHWM"))


def restart_resident_peak() -> bool:
    """Asks Linux to forget the peak of `resident`, and returns whether it did."""
    try:
        (_PROC / "self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def trim_heap() -> None:
    """Returns the C allocator's free pages to the operating system, where it can."""
    if trim := _libc_function("malloc_trim", ctypes.c_int):
        trim(ctypes.c_size_t(0))


def heap_in_use() -> int | None:
    """The bytes that the C allocator has handed out, resident or not."""
    if describe := _libc_function("mallinfo2", _HeapInfo):
        heap = describe()
        return heap.used + heap.mapped
    return None


def memory_info() -> tuple[int | None, int | None]:
    """The bytes that this process could still get, and the most that it may have."""
    machine = _table(_PROC / "meminfo")
    free, total = _kibibytes(machine.get("MemAvailable")), _kibibytes(machine.get("MemTotal"))
    if total is None:
        with contextlib.suppress(AttributeError, ValueError, OSError):
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return None, total
    for group in _cgroups("memory"):
        limit = _number(group / "memory.max", group / "memory.limit_in_bytes")
        if limit is None:
            continue
        stat = _table(group / "memory.stat", " ")
        # Version 1 also tells the least limit of the ancestors, which a container cannot see.
        limit = min(limit, int(stat.get("hierarchical_memory_limit", limit)))
        total = min(total, limit)
        used = _number(group / "memory.current", group / "memory.usage_in_bytes") or 0
        # Usage counts the page cache, which the kernel gives up on demand.
        used -= sum(
            int(stat.get(f"total_{key}", stat.get(key, 0)))
            for key in ("inactive_file", "active_file")
        )
        room = max(0, min(limit, limit - used))
        free = room if free is None else min(free, room)
    return None if free is None else min(free, total), total


def properties() -> dict[str, Any]:
    """The CPU's `DeviceInfo` fields."""
    usable = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    cpu = _table(_PROC / "cpuinfo")
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    found = {
        "kind": cpu.get("model name") or platform.machine() or None,
        "total_memory": memory_info()[1],
        "core_count": min([len(usable), *_cpu_quotas()]),
        "instruction_sets": [flag for flag in flags if _VECTOR_FLAG.match(flag)] or None,
    }
    for cache in _CPUS.glob(f"cpu{min(usable)}/cache/index*"):
        level, size = _read(cache / "level"), _read(cache / "size")
        if level in ("1", "2", "3") and _read(cache / "type") != "Instruction":
            found[f"l{level}_cache_size"] = _kibibytes(size.removesuffix("K"))
    return found


@functools.cache
def _libc_function(name: str, result: type) -> Any:
    function = getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
    if function is not None:
        function.restype = result
    return function


def _cpu_quotas() -> Iterator[int]:
    for group in _cgroups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # No quota reads "max" or -1.
            yield math.ceil(int(quota) / int(period))


@functools.cache
def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, any of which may set a limit."""
    paths = {}
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    folders = []
    for line in _read(_PROC / "self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            root, point = mount.split(" ")[3:5]
            # A container mounts its own group as the root, and may not see the path above it.
            inner = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            folders += [point / part for part in (inner, *inner.parents)]
    return folders


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _table(path: Path, separator: str = ":") -> dict[str, str]:
    rows = (line.partition(separator) for line in _read(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in rows}


def _number(*paths: Path) -> int | None:
    return next((int(text) for text in map(_read, paths) if text.isdigit()), None)


def _kibibytes(text: str | None) -> int | None:
    count = (text or "").removesuffix(" kB")
    return int(count) * 1024 if count.isdigit() else None
