"""Works out the platform, the chip and the partitioning that a program is lowered for."""

from typing import Any

import jax

from portakern._dispatch.op import Site


def site_for(platform: str, mesh: Any, *, auto_sharded: bool) -> Site:
    return Site(platform, _chip(platform, mesh), auto_sharded)


def leaves_axes_to_xla(mesh: Any, manual_axes: Any) -> bool:
    return any(size > 1 for name, size in mesh.shape.items() if name not in manual_axes)


def _chip(platform: str, mesh: Any) -> str | None:
    """Lowering names only the platform, so ask the mesh, and else a local device."""
    device = mesh.abstract_device
    if device is not None and getattr(device, "platform", platform) in (platform, "gpu"):
        return str(device.device_kind)
    try:
        return str(jax.local_devices(backend=platform)[0].device_kind)
    except RuntimeError:
        return None
