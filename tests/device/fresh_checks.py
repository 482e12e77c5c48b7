"""Checks that need a new process, run in order in one by test_fresh_process.py."""

import os
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device.support import MIB, compilations, report_checks
from jax._src import xla_bridge
from jaxlib import xla_client

from portakern import device, rms_norm
from portakern._precompile import precompile
from portakern.device import _info


def check_importing_starts_and_loads_nothing():
    assert not xla_bridge.backends_are_initialized()
    assert not [m for m in sys.modules if m in ("flax", "rich") or "pallas" in m]


def check_configure_sets_what_jax_reads():
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"
    device.configure(allocator="cuda_async", preallocate=False)
    device.configure(memory_fraction=0.5)
    options = xla_client.generate_pjrt_gpu_plugin_options()
    assert (options["allocator"], options["preallocate"]) == ("cuda_async", False)
    assert options["memory_fraction"] == 0.5
    assert not xla_bridge.backends_are_initialized()


def check_unpickling_builds_only_that_device():
    info = pickle.loads(bytes.fromhex(os.environ["PICKLED"]))
    assert list(_info._instances) == [jax.devices()[3]]
    assert info is device.DeviceInfo("cpu:3")


def check_empty_cache_returns_resident_memory():
    def fill_and_delete(make):
        start = device.memory_reserved()
        arrays = jax.block_until_ready([make(i) for i in range(512)])
        kept = jax.device_put(np.full(MIB // 8, 7, np.int32))  # It pins the top of the heap.
        assert device.memory_reserved() > start + 480 * MIB
        del arrays
        before = device.memory_reserved()
        released = device.empty_cache()
        after = device.memory_reserved()
        assert after < start + 32 * MIB
        assert abs(released - (before - after)) < 32 * MIB
        assert (np.asarray(kept) == 7).all()
        return released

    np.ones(4 * MIB, np.uint8)  # Once it has freed a large block, glibc keeps smaller ones.
    assert fill_and_delete(lambda i: jax.device_put(np.full(MIB // 4, i, np.int32))) > 256 * MIB
    ones = jnp.ones(MIB // 4) + 1
    fill_and_delete(lambda i: ones + i)


def check_a_kernels_large_scratch_is_not_kept():
    def run(size):
        x = np.ones((2, size), np.float32)
        jax.block_until_ready(jax.value_and_grad(lambda x: rms_norm(x).sum())(x))

    run(4096)
    device.empty_cache()
    start = device.memory_reserved()
    run(8 * MIB)  # each thread needs 96 MiB for a row, both ways
    device.empty_cache()
    assert device.memory_reserved() < start + 64 * MIB


def check_track_memory_sees_temporaries():
    @jax.jit
    def total(x):
        # XLA cannot fuse away the state of a loop whose length it does not know.
        return jax.lax.fori_loop(0, x[0].astype(int), lambda _, y: y + 1, jnp.outer(x, x)).sum()

    # glibc maps the first temporary afresh at each call, and keeps the second between calls.
    for length in (4096, 2048):
        # The loop runs long enough for the sampling thread to get a turn on a busy machine.
        x = jax.device_put(np.full(length, 30, np.float32), device.resolve(3))
        temporaries = total.lower(x).compile().memory_analysis().temp_size_in_bytes
        assert temporaries >= 4 * length**2
        for _ in range(2):
            total(x)
        with device.track_memory(3) as outer:
            for _ in range(5):
                total(x)
            with device.track_memory(3) as inner:
                pass
        assert 0.9 * temporaries < outer.increase < 6 * temporaries + 16 * MIB
        assert inner.increase < 4 * MIB
        assert (outer.start, outer.end, outer.peak_is_exact) == (x.nbytes, x.nbytes, False)


def check_track_memory_keeps_the_resident_peak():
    for index in (0, 2):  # One was asked about before the blocks above, and one was not.
        assert device.max_memory_reserved(index) > device.memory_reserved(index) + 400 * MIB
    device.reset_peak_memory_stats(0)
    assert device.max_memory_reserved(0) < device.memory_reserved(0) + 8 * MIB


def check_programs_stay_unless_compiled_is_set():
    x = np.ones(2, np.float32)
    jitted, ready = jax.jit(lambda x: x + 1), precompile(lambda x: x + 2, x, batch_sizes=[2])
    jitted(x)
    with compilations() as compiled:
        device.empty_cache()
        jitted(x), ready(x)
        assert not compiled
        device.empty_cache(compiled=True)
        assert ready.compiled_sizes == ()
        assert (jitted(x).tolist(), ready(x).tolist()) == ([2, 2], [3, 3])
        assert len(compiled) == 2


def check_configure_raises_once_started():
    with pytest.raises(RuntimeError, match="before JAX starts"):
        device.configure(allocator="platform")
    assert os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] == "cuda_async"


if __name__ == "__main__":
    report_checks(globals())
