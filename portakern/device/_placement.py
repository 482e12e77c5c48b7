"""Turns a required `device=` argument into a sharding."""

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from portakern.device._detection import resolve
from portakern.device._info import DeviceInfo

Placement: TypeAlias = str | jax.Device | DeviceInfo | Mesh | Sharding


def placement(device: Placement) -> Sharding:
    """Where to put an array: on one device, replicated over a mesh, or as a sharding says."""
    if isinstance(device, str | jax.Device | DeviceInfo):
        return make_single_device_sharding(resolve(device))
    if not isinstance(device, Mesh | Sharding):
        raise TypeError(
            "device must be a string such as 'cpu' or 'cuda:1', a jax.Device, a DeviceInfo, a Mesh "
            f"or a Sharding. Got {device!r}. For JAX's default, pass portakern.device.resolve()."
        )
    sharding = NamedSharding(device, PartitionSpec()) if isinstance(device, Mesh) else device
    if isinstance(sharding, NamedSharding) and (
        not isinstance(sharding.mesh, Mesh) or sharding.mesh.empty
    ):
        raise ValueError(
            f"device is on a mesh that holds no devices: {device!r}. Use one from jax.make_mesh."
        )
    return sharding


def zeros_on(sharding: Sharding, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """`jnp.zeros(device=)` would first make the whole array on the default device."""
    return _allocator(sharding, shape, dtype)()


@functools.lru_cache(maxsize=32)
def _allocator(sharding: Sharding, shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding)
