"""Works out the platform, the chip and the partitioning that a program is lowered for."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import jax

from portakern import _compat
from portakern._dispatch.op import Site
from portakern._dispatch.registry import members
from portakern.device._detection import platform_of, resolve

# Part of jit's cache key, so that a program lowered for one chip is not reused for another.
_assumed = jax.make_user_context(())
# Set by the engine, whose requests must not affect each other's results.
batch_invariant = jax.make_user_context(False)


def assume_chips(**chips: str) -> contextlib.AbstractContextManager[Any]:
    """Chooses kernels for these chips, in programs that are lowered inside the block.

    One exported module can then hold kernels for several platforms that this machine lacks. Code
    that is traced inside the block takes only a `compute_format` that is fast on all these chips.

    >>> with pk.assume_chips(cuda="NVIDIA A100-SXM4-80GB", tpu="TPU v6 lite"):
    ...     pk.explain(pk.rms_norm, jnp.ones((2, 8)), platform="cuda")[0].kernel
    'xla'

    Args:
      **chips: a device kind, as `jax.Device.device_kind` gives it, for each platform's name.
    """
    for platform, chip in chips.items():
        if not (isinstance(chip, str) and chip):
            raise ValueError(
                f"{platform} must be a device kind such as 'TPU v5 lite', got {chip!r}."
            )
    named = {member: chip for platform, chip in chips.items() for member in members(platform)}
    return _assumed(tuple(sorted((dict(_assumed.value) | named).items())))


def traced_for() -> Sequence[tuple[str, str]]:
    """The platforms and chips that the code being traced will most likely run on."""
    if _assumed.value:
        return _assumed.value
    device = jax.sharding.get_abstract_mesh().abstract_device
    if (platform := getattr(device, "platform", None)) is not None:
        return [(members(platform)[0], device.device_kind)]
    return [(platform_of(device := resolve(None)), device.device_kind)]


def site_for(
    platform: str, mesh: Any, manual_axes: Collection[Any], devices: int, *, exporting: bool = False
) -> Site:
    """`mesh` is the call's own, and `devices` counts those of the whole program."""
    if manual_axes:
        auto_sharded = any(n > 1 for name, n in mesh.shape.items() if name not in manual_axes)
    else:
        auto_sharded = devices > 1
    platform = platform.lower()
    limit = _partitioning_limit(bool(manual_axes), exporting) if auto_sharded else None
    obstacle = limit and (
        f"automatic sharding cannot split a kernel {limit}; "
        "use explicit sharding or shard_map on every mesh axis"
    )
    return Site(platform, _chip(platform, mesh), auto_sharded, obstacle)


def _partitioning_limit(partly_manual: bool, exporting: bool) -> str | None:
    """What rules out `partitioning`."""
    if partly_manual:
        return "when only some of the mesh's axes are automatic"
    if exporting:
        return "in an exported module"
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return "without the Shardy partitioner"
    lack = _compat.lacking(_compat.PARTITIONING)
    return lack and f"with this jax ({lack})"


def _chip(platform: str, mesh: Any) -> str | None:
    """Lowering names only the platform, so ask the caller, the mesh, and else a local device."""
    if assumed := dict(_assumed.value).get(platform):
        return str(assumed)
    device = mesh.abstract_device
    if device is not None and platform in members(getattr(device, "platform", platform)):
        return str(device.device_kind)
    for name in (platform, platform.upper()):  # Apple's is METAL
        with contextlib.suppress(RuntimeError):
            return str(jax.local_devices(backend=name)[0].device_kind)
    return None
