"""Checks against real PJRT plugins, run in order in one process by test_plugins.py.

The "cuda" and "tpu" plugins are stand-ins that report what XLA's allocators do: BFC keeps
`pool_bytes`, `cuda_async` takes the driver's default pool and does not, `platform` keeps nothing.
"""

import ctypes
import os
import pickle
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from device.support import MIB, compilations, report_checks

from portakern import device
from portakern._precompile import precompile
from portakern.device import _cuda, _detection

FOLDER = Path(os.environ["PLUGIN_FOLDER"])
GIB = 2**30


def report(platform, index=0, *, in_use, peak=-1, limit=-1, reserved=-1, pool=-1, peak_pool=-1):
    plugin = ctypes.CDLL(FOLDER / f"{platform}.so")
    ctypes.c_int.in_dll(plugin, "reports_memory").value = in_use is not None
    figures = (ctypes.c_int64 * 6 * 4).in_dll(plugin, "figures")
    figures[index][:] = in_use or 0, peak, limit, reserved, pool, peak_pool


def allocator(name):
    return mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_ALLOCATOR=name)


def check_broken_plugins_give_false_and_a_reason():
    with pytest.warns(RuntimeWarning, match="failed to start"):
        assert not device.is_mlu_available()
    assert not device.is_musa_available()
    working, failed = _detection.platforms()
    assert set(working) == {"cpu", "acme", "METAL", "ascend", "cuda", "tpu"}
    assert "division by zero" in failed["mlu"]
    assert failed["jax_plugins.musa"] == "OSError: no driver"
    assert not failed.keys() & {"tpu", "proxy"}
    with pytest.raises(ValueError, match=r"acme:0.*'mlu' failed to start: .*division by zero"):
        device.resolve("mlu")


def check_plugins_match_by_name_and_alias():
    assert device.get_device() == "acme"
    assert device.is_mps_available()
    assert device.is_npu_available()
    assert device.is_cuda_available()
    assert device.is_tpu_available()
    assert not device.is_rocm_available()
    assert device.resolve("roadrunner:1") == device.resolve("ACME:1") == jax.devices("acme")[1]
    assert device.resolve("mps") == device.resolve("metal") == jax.devices("METAL")[0]
    assert device.resolve("GPU:1") == device.resolve("cuda:1") == jax.devices("cuda_stand_in")[1]
    assert _detection.platform_of(device.resolve("gpu")) == "cuda"
    assert device.device_count() == device.device_count("roadrunner") == jax.device_count("acme")
    with jax.default_device("cpu"):
        assert device.get_device() == "cpu"


def check_device_info_takes_the_vendors_properties():
    report("acme", 1, in_use=0, limit=GIB)
    info = device.DeviceInfo("roadrunner:1")
    assert (str(info), info.core_count, info.instruction_sets) == ("acme:1", 65, ("anvil",))
    assert (info.total_memory, info.compute_capability, info.l2_cache_size) == (GIB, None, None)
    assert pickle.loads(pickle.dumps(info)) is info is not device.DeviceInfo("cpu:1")


def check_vendors_figures_and_empty_cache():
    report("acme", 2, in_use=100, peak=300)
    assert device.memory_stats("acme:2") == {
        "allocated": 100,
        "reserved": 8192 + 4096,
        "peak_allocated": 300,
        "peak_reserved": 8192 + 4096,
        "limit": None,
        "peak_is_exact": True,
    }
    assert device.get_memory_info("acme:2") == (None, None)
    x = jax.device_put(np.arange(3), device.resolve("acme:2")) + 1
    assert device.empty_cache("acme:2") == 4096
    assert (device.memory_reserved("acme:2"), device.memory_reserved("acme:3")) == (8192, 12288)
    assert x.tolist() == [1, 2, 3]


def check_a_plugin_that_reports_nothing_counts_buffers():
    x = jax.device_put(np.ones(MIB, np.uint8), device.resolve("npu:1"))
    alias = jax.device_put(x, x.sharding)
    assert device.memory_allocated("npu:1") == alias.nbytes
    assert device.memory_allocated("npu:0") == device.memory_allocated("cpu:1") == 0
    assert device.memory_reserved("npu:1") > 50 * MIB
    assert device.memory_stats("npu:1")["limit"] is None
    assert device.empty_cache("npu:1") >= 0


def check_a_peak_is_exact_again_once_the_allocators_has_risen():
    def peak():
        stats = device.memory_stats("tpu")
        return stats["peak_allocated"], stats["peak_is_exact"]

    report("tpu", in_use=10, peak=90, limit=100, reserved=0)
    assert peak() == (90, True)
    assert (device.memory_reserved("tpu"), device.max_memory_reserved("tpu")) == (None, None)
    assert device.get_memory_info("tpu") == (90, 100)
    device.reset_peak_memory_stats("tpu")
    assert peak() == (10, False)
    report("tpu", in_use=40, peak=90)
    assert peak() == (40, False)
    report("tpu", in_use=20, peak=90)
    assert peak() == (40, False)
    with device.track_memory("tpu") as usage:
        report("tpu", in_use=25, peak=95, reserved=64)
    assert (usage.start, usage.end, usage.peak, usage.peak_is_exact) == (20, 25, 95, True)
    assert peak() == (95, True)
    assert device.memory_reserved("tpu") == 25 + 64
    report("tpu", in_use=25, peak=95, limit=100, reserved=64)
    assert device.get_memory_info("tpu") == (100 - 25 - 64, 100)
    with pytest.warns(RuntimeWarning, match="cannot release memory on tpu"):
        assert device.empty_cache("tpu") == 0


def check_get_max_cuda_memory_resets_the_device_asked_about():
    report("cuda", 0, in_use=MIB, peak=5 * MIB)
    report("cuda", 1, in_use=2 * MIB, peak=8 * MIB - 1)
    assert [device.get_max_cuda_memory(1), device.get_max_cuda_memory("cuda:1")] == [7, 2]
    assert [device.get_max_cuda_memory(), device.get_max_cuda_memory()] == [5, 1]
    with pytest.raises(ValueError, match=r"must be a CUDA device.*Got 'cpu'"):
        device.get_max_cuda_memory("cpu")


def check_bfc_keeps_its_pool_and_says_so_once():
    report("cuda", 2, in_use=GIB, peak=GIB, limit=60 * GIB, reserved=0, pool=9, peak_pool=12)
    assert (device.memory_reserved("cuda:2"), device.max_memory_reserved("cuda:2")) == (9, 12)
    assert device.get_memory_info("cuda:2") == (59 * GIB, 60 * GIB)
    info = device.DeviceInfo("cuda:2")
    assert (info.platform, info.total_memory, info.l2_cache_size) == ("cuda", 80 * GIB, 50 * MIB)
    with pytest.warns(RuntimeWarning, match="allocator='cuda_async', preallocate=False"):
        assert device.empty_cache("cuda:2") == 0
    assert device.empty_cache("cuda:2") == 0  # A second warning would be an error.


def check_free_memory_leaves_out_what_others_hold():
    taken = (ctypes.c_uint64 * 4 * 4).in_dll(ctypes.CDLL(_cuda._LIBRARY), "pools")[1]
    taken[0] = 78 * GIB  # Our pool has 60 of them.
    report("cuda", 1, in_use=57 * GIB, limit=80 * GIB, reserved=0, pool=60 * GIB)
    assert device.get_memory_info("cuda:1") == ((3 + 2) * GIB, 80 * GIB)
    report("cuda", 1, in_use=57 * GIB, limit=60 * GIB, reserved=0, pool=60 * GIB)
    assert device.get_memory_info("cuda:1") == (3 * GIB, 60 * GIB)


def check_cuda_async_trims_that_devices_pool():
    driver = ctypes.CDLL(_cuda._LIBRARY)
    pools = (ctypes.c_uint64 * 4 * 4).in_dll(driver, "pools")
    pools[0][:] = pools[3][:] = 10 * GIB, 11 * GIB, 4 * GIB, GIB
    report("cuda", 3, in_use=3 * GIB, peak=5 * GIB, limit=60 * GIB, reserved=0)
    with allocator("cuda_async"):
        assert device.empty_cache("cuda:3") == 7 * GIB
        assert device.empty_cache("cuda:3") == 0
        assert device.memory_reserved("cuda:3") == 3 * GIB
        assert device.max_memory_reserved("cuda:3") == 11 * GIB
        assert device.memory_reserved("cuda:0") == 10 * GIB
    assert ctypes.c_int.in_dll(driver, "retained").value == 0
    assert ctypes.c_void_p.in_dll(driver, "current").value is None


def check_the_platform_allocator_reports_nothing():
    report("cuda", in_use=None)
    x = jax.device_put(np.ones(MIB, np.uint8), device.resolve("cuda"))
    with allocator("platform"):
        assert device.memory_allocated("cuda") >= x.nbytes
        assert device.memory_reserved("cuda") is None
        assert device.get_memory_info("cuda") == (70 * GIB, 80 * GIB)
        assert device.empty_cache("cuda") == 0
        _cuda._driver.cache_clear()
        with mock.patch.object(_cuda, "_LIBRARY", str(FOLDER / "missing.so")):
            assert device.get_memory_info("cuda") == (None, None)


def check_precompile_runs_and_pads_on_a_plugin():
    report("acme", 3, in_use=0, limit=GIB)
    x = jax.device_put(np.arange(3.0), device.resolve("acme:3"))
    double = precompile(lambda x: 2 * x, x, batch_sizes=[3, 4], pad=True)
    with compilations() as compiled:
        assert double(x).tolist() == [0, 2, 4]
    assert not compiled
    result = double(jax.device_put(np.arange(2.0), x.device))
    assert (result.tolist(), result.device, double.compiled_sizes) == ([0, 2], x.device, (3, 4))


def check_precompile_stays_lazy_on_a_full_plugin():
    report("acme", 3, in_use=GIB - MIB, limit=GIB)
    x = jax.device_put(np.arange(3.0), device.resolve("acme:3"))
    with pytest.warns(RuntimeWarning, match=r"short.*\[3, 4\].*acme:3 has 1,048,576") as caught:
        double = precompile(lambda x: 2 * x, x, batch_sizes=[3, 4])
    assert (len(caught), double.compiled_sizes) == (1, ())
    assert (double(x).tolist(), double.compiled_sizes) == ([0, 2, 4], (3,))


def check_the_cuda_graph_switch_reaches_the_compiler():
    sharding = jax.sharding.make_single_device_sharding(device.resolve("cuda"))
    x = jax.ShapeDtypeStruct((1,), "float32", sharding=sharding)
    compile_lowered = jax.stages.Lowered.compile
    options = []
    for switch in (None, False, True):
        with mock.patch.object(jax.stages.Lowered, "compile", autospec=True) as spy:
            spy.side_effect = compile_lowered  # XLA rejects an option that it does not know.
            precompile(lambda x: 2 * x, x, batch_sizes=[1], cuda_graphs=switch)
        options.append(spy.call_args.args[1])
    assert options[:2] == [None, {"xla_gpu_enable_command_buffer": ""}]
    assert "FUSION" in options[2]["xla_gpu_enable_command_buffer"]


if __name__ == "__main__":
    sys.modules["libtpu"] = None  # Never start a real one.
    _cuda._LIBRARY = str(FOLDER / "cuda_driver.so")
    warnings.simplefilter("error", RuntimeWarning)
    report_checks(globals())
