import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from flax import linen, nnx

from portakern.device import DeviceInfo, _host, _info

GIB = 2**30


def test_each_device_has_one_immutable_instance(monkeypatch):
    monkeypatch.setattr(_info, "_instances", {})
    with ThreadPoolExecutor(4) as pool:
        (info,) = set(pool.map(DeviceInfo, ["cpu:2"] * 8))
    assert info is DeviceInfo(jax.devices("cpu")[2]) is DeviceInfo(device=info)
    assert info != DeviceInfo("cpu:1")
    assert (info.platform, info.index, info.process, str(info)) == ("cpu", 2, 0, "cpu:2")
    assert info.total_memory > GIB // 4
    assert info.core_count >= 1
    assert info.compute_capability is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.index = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        del info.kind


def test_copies_are_the_instance_and_leave_other_devices_alone():
    first, last = DeviceInfo("cpu:0"), DeviceInfo("cpu:3")
    before = dataclasses.asdict(first)
    assert copy.copy(last) is copy.deepcopy({"a": last})["a"] is last
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(last, protocol)) is last
    assert dataclasses.asdict(first) == before


@pytest.mark.parametrize("identity", [("cpu", 4, 0), ("abacus", 0, 0), ("cpu", 0, 1)])
def test_unpickling_an_absent_device_says_so(identity):
    restore, _ = DeviceInfo("cpu").__reduce__()

    class Elsewhere:
        def __reduce__(self):
            return restore, identity

    with pytest.raises(ValueError, match=f"unpickle .* {identity[0]}:{identity[1]} .*cpu:3"):
        pickle.loads(pickle.dumps(Elsewhere()))


def test_it_is_built_inside_jit_and_passed_as_a_static_argument(monkeypatch):
    monkeypatch.setattr(_info, "_instances", {})
    add = jax.jit(lambda x, info: x + info.index + DeviceInfo("cpu:1").index, static_argnums=1)
    assert [add(10, DeviceInfo(name)) for name in ("cpu:2", "cpu:3")] == [13, 14]


def test_cloned_flax_modules_keep_it():
    class New(nnx.Module):
        def __init__(self, info):
            self.info = info

    class Old(linen.Module):
        info: DeviceInfo

    info = DeviceInfo("cpu:3")
    assert nnx.clone(New(info)).info is copy.deepcopy(New(info)).info is info
    assert Old(info).clone().info is info


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the files that Linux would show."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(_host, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(_host, "_CPUS", tmp_path / "cpus")
    monkeypatch.setattr(_host, "_cgroups", _host._cgroups.__wrapped__)
    monkeypatch.setattr(_host.os, "sched_getaffinity", lambda _: set(range(64)))
    write({"proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {32 * 2**20} kB"})
    return write


def test_cgroup_v2_limits_come_from_any_ancestor(machine, tmp_path):
    machine(
        {
            "proc/self/cgroup": "0::/pod/box",
            "proc/self/mountinfo": f"1 0 0:1 / {tmp_path}/cg rw - cgroup2 cgroup2 rw",
            "cg/pod/box/memory.max": "max",
            "cg/pod/box/cpu.max": "max 100000",
            "cg/pod/cpu.max": "250000 100000",
            "cg/pod/memory.max": 8 * GIB,
            "cg/pod/memory.current": 7 * GIB,
            "cg/pod/memory.stat": f"anon 1\ninactive_file {2 * GIB}",
        }
    )
    assert _host.memory_info() == (3 * GIB, 8 * GIB)
    assert _host.properties()["core_count"] == 3


def test_cgroup_v1_limits_are_found_at_a_containers_mount(machine, tmp_path):
    machine(
        {
            "proc/self/cgroup": "2:cpu,cpuacct:/docker/a\n1:memory:/docker/a",
            "proc/self/mountinfo": (
                f"1 0 0:1 /docker/a {tmp_path}/m rw - cgroup cgroup rw,memory\n"
                f"2 0 0:2 /docker/a {tmp_path}/c rw - cgroup cgroup rw,cpu,cpuacct"
            ),
            "m/memory.limit_in_bytes": 2 * GIB,
            "m/memory.usage_in_bytes": GIB,
            "c/cpu.cfs_quota_us": 50000,
            "c/cpu.cfs_period_us": 100000,
        }
    )
    assert _host.memory_info() == (GIB, 2 * GIB)
    assert _host.properties()["core_count"] == 1


def test_cgroup_v1_tells_the_limit_of_a_parent_that_is_out_of_sight(machine, tmp_path):
    machine(
        {
            "proc/self/cgroup": "1:memory:/task/box",
            "proc/self/mountinfo": f"1 0 0:1 /task/box {tmp_path}/m rw - cgroup cgroup rw,memory",
            "m/memory.limit_in_bytes": 2**63 - 4096,
            "m/memory.usage_in_bytes": GIB,
            "m/memory.stat": f"cache 0\nhierarchical_memory_limit {4 * GIB}",
        }
    )
    assert _host.memory_info() == (3 * GIB, 4 * GIB)


def test_a_machine_without_limits(machine):
    files = {"proc/cpuinfo": "model name\t: Abacus\nflags\t: fpu sse2 smep avx2"}
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "2048K")]
    for i, cache in enumerate(caches):
        names = (f"cpus/cpu0/cache/index{i}/{name}" for name in ("level", "type", "size"))
        files.update(zip(names, cache, strict=True))
    machine(files)
    assert _host.properties() == {
        "kind": "Abacus",
        "total_memory": 64 * GIB,
        "core_count": 64,
        "instruction_sets": ["sse2", "avx2"],
        "l1_cache_size": 48 * 1024,
        "l2_cache_size": 2048 * 1024,
    }
    assert _host.resident() == (None, None)
