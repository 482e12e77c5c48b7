import ctypes
import gc
import threading
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device.support import MIB, build_library
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from portakern import device
from portakern.device import _memory, _peaks, _rocm

CPUS = [f"cpu:{i}" for i in range(4)]


@pytest.fixture(autouse=True)
def without_collections():
    """Other tests' garbage must not be freed between two readings."""
    gc.disable()
    yield
    gc.enable()


def put(size, where):
    return jax.device_put(np.ones(size, np.uint8), where)


def allocated():
    return np.array([device.memory_allocated(name) for name in CPUS])


def test_each_buffer_counts_once_on_its_own_device():
    start, mesh = allocated(), Mesh(jax.devices("cpu"), ("x",))
    single = put(MIB, device.resolve("cpu:3"))
    split = put(4096, NamedSharding(mesh, PartitionSpec("x")))
    replicated = put(100, NamedSharding(mesh, PartitionSpec()))
    views = [jax.device_put(single, single.sharding), split.addressable_shards[1].data]
    assert (allocated() - start).tolist() == [1124, 1124, 1124, 1124 + MIB]
    del views, split
    replicated.delete()
    assert (allocated() - start).tolist() == [0, 0, 0, MIB]


def test_counting_keeps_no_array_alive_and_leaves_it_donatable():
    x = put(MIB, device.resolve("cpu:2")) + np.uint8(1)
    start = allocated()
    y = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert x.is_deleted()
    assert (allocated() == start).all()
    reference = weakref.ref(y)
    del y
    assert reference() is None


def test_a_reset_peak_equals_what_is_in_use_on_that_device_only():
    kept = put(MIB, device.resolve("cpu:1"))
    dropped = [put(2 * MIB, device.resolve(name)) for name in ("cpu:1", "cpu:2")]
    high = allocated()
    del dropped
    assert device.max_memory_allocated("cpu:1") >= high[1]
    device.reset_peak_memory_stats("cpu:1")
    stats = device.memory_stats("cpu:1")
    assert stats["peak_allocated"] == stats["allocated"] == high[1] - 2 * MIB >= kept.nbytes
    assert stats["peak_is_exact"] is False
    assert device.max_memory_allocated("cpu:2") >= high[2]


def test_cpu_figures_are_in_order():
    stats, (free, total) = device.memory_stats("cpu"), device.get_memory_info("cpu")
    assert 0 < stats["reserved"] <= stats["peak_reserved"] < stats["limit"] == total
    assert 0 < free < total == device.DeviceInfo("cpu").total_memory


def test_track_memory_reports_and_cleans_up_after_an_error():
    kept = []

    def fail():
        kept.append(put(MIB, device.resolve("cpu:1")))
        raise KeyError

    with pytest.raises(KeyError), device.track_memory("cpu:1") as usage:
        fail()
    assert usage.increase >= usage.end - usage.start == MIB
    assert not _peaks._blocks
    assert "track_memory" not in [thread.name for thread in threading.enumerate()]


def test_synchronize_waits_for_work_whose_result_was_dropped():
    finished = []

    @jax.jit
    def slow(x):
        x = jax.lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ x), x)
        return jax.pure_callback(lambda x: finished.append(1) or x, jax.typeof(x), x)

    slow(jax.device_put(np.ones((256, 256), np.float32), device.resolve("cpu:3")))
    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], ("x",))):
        device.synchronize("cpu:3")
    assert finished == [1]


def test_a_remote_device_is_refused():
    remote = mock.Mock(spec=jax.Device, process_index=1, client=jax.devices("cpu")[0].client)
    with pytest.raises(ValueError, match="belongs to process 1, and this is process 0"):
        device.memory_stats(remote)


def test_free_memory_on_rocm_leaves_out_what_others_hold(tmp_path, monkeypatch):
    gib, path = 2**30, str(tmp_path / "hip.so")
    stats = {"bytes_limit": 64 * gib, "bytes_in_use": 40 * gib, "pool_bytes": 48 * gib}
    card = mock.Mock(platform="gpu", local_hardware_id=2, memory_stats=lambda: stats)
    card.client._raw_platform = "rocm"
    monkeypatch.setattr(_memory, "resolve_local", lambda _: card)
    monkeypatch.setattr(_rocm, "_LIBRARIES", [path])
    build_library("hip_runtime.c", path)
    runtime = ctypes.CDLL(path)
    assert device.get_memory_info() == ((8 + 3) * gib, 64 * gib)
    assert ctypes.c_int.in_dll(runtime, "current").value == 0


def test_get_max_cuda_memory_says_that_there_is_no_cuda_device(monkeypatch):
    monkeypatch.setattr(_memory, "is_cuda_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"needs a CUDA device, and there is none.*cpu:0"):
        device.get_max_cuda_memory()
