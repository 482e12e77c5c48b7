"""Which platforms work, and which device a name means."""

import numbers
import re
from typing import Protocol, TypeAlias

import jax

from portakern.device import _hooks, _internals, _startup


class HoldsDevice(Protocol):
    """A `DeviceInfo`."""

    @property
    def jax_device(self) -> jax.Device: ...


DeviceLike: TypeAlias = str | int | jax.Device | HoldsDevice | None


def platform_of(device: jax.Device) -> str:
    """The platform's name as lowering sees it: "cuda" or "rocm" where JAX says "gpu"."""
    return _internals.gpu_platform(device.client) if device.platform == "gpu" else device.platform


def platforms() -> tuple[dict[str, list[jax.Device]], dict[str, str]]:
    """This process's devices by platform, and the reason for each backend that did not start."""
    return _local_devices(), _startup.failures()


def get_device() -> str:
    """Where JAX runs by default: "cpu", "cuda", "rocm", "tpu" or a plugin's name."""
    return platform_of(resolve(None))


def is_available(name: str) -> bool:
    """Whether the backend with this platform name or alias, in any case, has really started."""
    return bool(_devices_named(_checked_name("name", name)))


def is_cuda_available() -> bool:
    """Whether JAX can run on an NVIDIA GPU."""
    return is_available("cuda")


def is_rocm_available() -> bool:
    """Whether JAX can run on an AMD GPU."""
    return is_available("rocm")


def is_tpu_available() -> bool:
    """Whether JAX can run on a TPU."""
    return is_available("tpu")


def is_npu_available() -> bool:
    """Whether a plugin named "npu" or "ascend" has started."""
    return is_available("npu")


def is_mlu_available() -> bool:
    """Whether a plugin named "mlu" has started."""
    return is_available("mlu")


def is_mps_available() -> bool:
    """Whether a plugin named "mps" or "metal" has started."""
    return is_available("mps")


def is_musa_available() -> bool:
    """Whether a plugin named "musa" has started."""
    return is_available("musa")


def device_count(platform: str | None = None) -> int:
    """How many devices this process has on `platform` (by default, JAX's); 0 if it is absent."""
    name = get_device() if platform is None else _checked_name("platform", platform)
    return len(_devices_named(name))


def resolve(device: DeviceLike = None) -> jax.Device:
    """The `jax.Device` that `device` means.

    Args:
      device: a platform's name or alias in any case, with an optional index among this process's
        devices ("cpu", "GPU", "cuda:1"); an index on the default platform; a `jax.Device`; a
        `DeviceInfo`; or None for JAX's default device, which follows `jax.default_device`.

    Raises:
      ValueError: there is no such device. The message lists those that exist.
    """
    if isinstance(device, jax.Device):
        return device
    if isinstance(held := getattr(device, "jax_device", None), jax.Device):
        return held
    if device is None:
        if not _startup.clients():
            raise RuntimeError(f"JAX has no default device. {inventory()}")
        chosen = jax.config.jax_default_device  # A device, a platform's name or None.
        return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        name, index = get_device(), int(device)
    elif not isinstance(device, str):
        raise TypeError(
            "device must be a string such as 'cpu' or 'cuda:1', an index, a jax.Device, a "
            f"DeviceInfo or None. Got {type(device).__name__}: {device!r}."
        )
    elif parsed := re.fullmatch(r"([^:]+)(?::([0-9]+))?", device.strip()):
        name, index = parsed[1], int(parsed[2] or 0)
    else:
        raise ValueError(f"device {device!r} is not 'platform' or 'platform:index'. {inventory()}")
    devices = _devices_named(name)
    if not devices:
        raise ValueError(f"device {device!r} names no platform that is running. {inventory()}")
    if not 0 <= index < len(devices):
        raise ValueError(f"device {device!r} has an index that is out of range. {inventory()}")
    return devices[index]


def inventory() -> str:
    """The devices that exist and the backends that failed, for an error message."""
    working, failed = platforms()
    listed = [f"{name}:{i}" for name, devices in working.items() for i in range(len(devices))]
    reasons = "".join(f" {name!r} failed to start: {reason}" for name, reason in failed.items())
    return f"Available devices: {', '.join(listed) or 'none'}.{reasons}"


def _checked_name(argument: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a platform's name, such as 'cuda'. Got {name!r}.")
    if ":" in name:
        raise ValueError(
            f"{argument} must be a platform's name with no index, such as 'cuda'. Got {name!r}."
        )
    return name


def _local_devices() -> dict[str, list[jax.Device]]:
    found: dict[str, list[jax.Device]] = {}
    for client in _startup.clients().values():
        if devices := client.local_devices():
            found.setdefault(platform_of(devices[0]), devices)
    return found


def _devices_named(name: str) -> list[jax.Device]:
    name = name.strip().lower()
    working = _local_devices()
    # A platform's own name wins over another's alias.
    for platform, devices in working.items():
        if name in (platform.lower(), devices[0].platform):
            return devices
    return next((devices for key, devices in working.items() if name in _hooks.names(key)), [])
