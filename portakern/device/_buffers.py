"""The live arrays on a device: counting their bytes and waiting for them."""

import contextlib
import functools
from collections.abc import Iterator

import jax

from portakern.device import _internals
from portakern.device._detection import DeviceLike, resolve

_queue_marker = functools.cache(_internals.queue_marker)


def resolve_local(device: DeviceLike) -> jax.Device:
    """`resolve`, for the calls that only the device's own process can answer."""
    found = resolve(device)
    if found.process_index != found.client.process_index():
        raise ValueError(
            f"device {found} belongs to process {found.process_index}, and this is process "
            f"{found.client.process_index()}. Pass one of jax.local_devices()."
        )
    return found


def synchronize(device: DeviceLike = None) -> None:
    """Waits for the work queued on `device`, including work whose results were dropped."""
    found = resolve_local(device)
    for shard in _shards(found):
        # A failed computation has finished too; its error belongs to whoever reads the result.
        with contextlib.suppress(RuntimeError):
            shard.block_until_ready()
    # A device runs its programs in order, so this one ends after all that came before.
    if found.client.live_executables():  # Or nothing can be running: leave the compiler unloaded.
        jax.block_until_ready(_queue_marker(found)())
    jax.effects_barrier()


def live_bytes(device: jax.Device) -> int:
    """The bytes of the buffers on `device`, each once however many arrays share it."""
    sizes: dict[int, int] = {}
    for shard in list(_shards(device)):  # Held, so that no address or id is used twice.
        if device.platform != "cpu" and "host" in (shard.sharding.memory_kind or ""):
            continue
        try:
            address, size = shard.unsafe_buffer_pointer(), shard.on_device_size_in_bytes()
        except RuntimeError:  # Deleted meanwhile, or on a plugin that does not tell.
            address, size = id(shard), 0 if shard.is_deleted() else shard.nbytes
        sizes[address] = max(size, sizes.get(address, 0))
    return sum(sizes.values())


def _shards(device: jax.Device) -> Iterator[jax.Array]:
    for array in device.client.live_arrays():
        devices = array.sharding.device_set
        if device not in devices:
            continue
        if len(devices) == 1:
            # `addressable_shards` would tie this array into a cycle, and so delay its release.
            yield array
            continue
        with contextlib.suppress(RuntimeError):  # Another thread may have donated it.
            yield from [shard.data for shard in array.addressable_shards if shard.device == device]
