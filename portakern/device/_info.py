"""`DeviceInfo`: what is fixed about a device, in an object that can be copied and pickled."""

import dataclasses
from typing import Any

import jax

from portakern.device import _cuda, _hooks, _host, _readings
from portakern.device._detection import DeviceLike, inventory, platform_of, platforms, resolve

# The fields that a `properties` hook may set. The others say which device this is.
_PROPERTIES = {
    "kind": _hooks.TEXT,
    "total_memory": _hooks.COUNT,
    "compute_capability": _hooks.TEXT,
    "core_count": _hooks.COUNT,
    "instruction_sets": _hooks.TEXTS,
    "kernel_isa": _hooks.TEXT,
    "l1_cache_size": _hooks.COUNT,
    "l2_cache_size": _hooks.COUNT,
    "l3_cache_size": _hooks.COUNT,
}

_instances: dict[jax.Device, "DeviceInfo"] = {}


@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class DeviceInfo:
    """The one immutable description of a device. What the platform does not report is None.

    `DeviceInfo(device)` takes whatever `resolve` does. Copying or unpickling it gives the same
    device's instance, so it can be a static argument of `jax.jit` or an attribute of a Flax module.

    Attributes:
      platform: "cpu", "cuda", "rocm", "tpu" or a plugin's name.
      index: its place among its process's devices on that platform, as in "cuda:1".
      process: the index of the JAX process that owns it.
      kind: the chip's model.
      total_memory: in bytes; on CPU, within the container's limit.
      compute_capability: such as "9.0" or "gfx942".
      core_count: multiprocessors on a GPU; on CPU, the logical cores that this process may use.
      instruction_sets: the CPU's vector extensions, as Linux names them.
      kernel_isa: the instruction set of portakern's native kernels in use.
      l1_cache_size: bytes in one level 1 data cache; `l2_cache_size` and `l3_cache_size` likewise.
    """

    platform: str
    index: int
    process: int
    kind: str
    total_memory: int | None
    compute_capability: str | None
    core_count: int | None
    instruction_sets: tuple[str, ...] | None
    kernel_isa: str | None
    l1_cache_size: int | None
    l2_cache_size: int | None
    l3_cache_size: int | None

    def __new__(cls, device: DeviceLike = None) -> "DeviceInfo":
        device = resolve(device)
        if device in _instances:
            return _instances[device]
        info = super().__new__(cls)
        vars(info).update(_describe(device), _device=device)
        # One made for a hook's own use lacks that hook's answers, so it is not kept.
        return info if _hooks.is_running() else _instances.setdefault(device, info)

    @property
    def jax_device(self) -> jax.Device:
        """The device itself."""
        return vars(self)["_device"]

    def __copy__(self) -> "DeviceInfo":
        return self

    def __deepcopy__(self, memo: dict) -> "DeviceInfo":
        return self

    def __reduce__(self) -> tuple:
        return _restore, (self.platform, self.index, self.process)

    def __str__(self) -> str:
        return f"{self.platform}:{self.index}"

    def __repr__(self) -> str:
        return f"DeviceInfo({str(self)!r}, kind={self.kind!r}, process={self.process})"


def _describe(device: jax.Device) -> dict[str, Any]:
    platform = platform_of(device)
    capability = getattr(device, "compute_capability", None)
    fields = dict.fromkeys(_PROPERTIES) | {
        "kind": device.device_kind,
        "compute_capability": str(capability) if capability else None,
        "core_count": getattr(device, "core_count", None) or getattr(device, "num_cores", None),
    }
    if device.process_index == device.client.process_index():
        fields["total_memory"] = _readings.reported(device).limit
        if platform == "cpu":
            fields |= {key: value for key, value in _host.properties().items() if value}
        elif platform == "cuda":
            fields |= _cuda.properties(device) or {}
        fields |= _hooks.fields("properties", platform, device, _PROPERTIES)
    if fields["instruction_sets"] is not None:
        fields["instruction_sets"] = tuple(sorted(fields["instruction_sets"]))
    index = _devices_of(device.client, device.process_index).index(device)
    return fields | {"platform": platform, "index": index, "process": device.process_index}


def _devices_of(client: Any, process: int) -> list[jax.Device]:
    return [device for device in client.devices() if device.process_index == process]


def _restore(platform: str, index: int, process: int) -> DeviceInfo:
    """Pickles name this function, so it must keep its name, its module and its arguments."""
    local = platforms()[0].get(platform)
    devices = _devices_of(local[0].client, process) if local else []
    if index >= len(devices):
        raise ValueError(
            f"Cannot unpickle the DeviceInfo of {platform}:{index} in JAX process {process}: that "
            f"device is absent here. {inventory()}"
        )
    return DeviceInfo(devices[index])
