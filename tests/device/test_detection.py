import types

import jax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from portakern import device
from portakern.device._detection import platform_of, platforms
from portakern.device._placement import placement


def test_the_cpu_is_available_and_absent_platforms_are_not():
    assert device.is_available("CPU")
    assert device.device_count("cpu") == 4
    assert platforms()[0]["cpu"] == jax.devices("cpu")
    assert not device.is_available("abacus")
    assert device.device_count("abacus") == 0


@pytest.mark.parametrize(("name", "index"), [("cpu", 0), ("CPU:3", 3), (" cpu:1 ", 1)])
def test_resolve_takes_names(name, index):
    expected = jax.devices("cpu")[index]
    assert device.resolve(name) is device.resolve(expected) is expected
    assert device.resolve(device.DeviceInfo(name)) is expected


def test_the_default_follows_jax():
    assert device.resolve() is jax.devices()[0]
    with jax.default_device(jax.devices("cpu")[2]):
        assert device.resolve(None) is jax.devices("cpu")[2]
        assert device.resolve(3) is jax.devices("cpu")[3]
        assert device.get_device() == "cpu"


@pytest.mark.parametrize("name", ["abacus", "cpu:4", "cpu:-1", "cpu:", "cpu:x", "", ":0", 99, -1])
def test_a_wrong_name_or_index_lists_what_exists(name):
    with pytest.raises(ValueError, match=f"{name!r}.*cpu:0, cpu:1, cpu:2, cpu:3"):
        device.resolve(name)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: device.resolve(1.0), TypeError, "device must be .* Got float"),
        (lambda: device.resolve(True), TypeError, "device must be .* Got bool"),
        (lambda: device.is_available(None), TypeError, "name must be .* Got None"),
        (lambda: device.device_count("cpu:1"), ValueError, "platform must be .* no index"),
        (lambda: device.configure(allocator="async"), ValueError, "cuda_async.* Got 'async'"),
        (lambda: device.configure(preallocate="no"), TypeError, "preallocate must be"),
        (lambda: device.configure(memory_fraction=75), ValueError, "up to 1. Got 75"),
        (lambda: device.configure(memory_fraction="0.5"), TypeError, "memory_fraction must be"),
        (lambda: device.empty_cache(compiled="yes"), TypeError, "compiled must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("version", "name"), [("cuda 13000", "cuda"), ("rocm 70000", "rocm")])
def test_gpus_are_told_apart_by_their_version(version, name):
    client = types.SimpleNamespace(platform_version=f"PJRT C API\n{version}")
    assert platform_of(types.SimpleNamespace(platform="gpu", client=client)) == name


def test_placement():
    last, mesh = jax.devices("cpu")[3], Mesh(jax.devices("cpu"), ("x",))
    for given in ("cpu:3", last, device.DeviceInfo(last)):
        assert placement(given) == make_single_device_sharding(last)
    assert placement(mesh) == NamedSharding(mesh, PartitionSpec())
    split = NamedSharding(mesh, PartitionSpec("x"))
    assert placement(split) is split
    for given in (None, 3, PartitionSpec("x"), mesh.abstract_mesh):
        with pytest.raises(TypeError, match=r"device must be .* a Mesh or a Sharding\. Got"):
            placement(given)
    with pytest.raises(ValueError, match="holds no devices"):
        placement(NamedSharding(mesh.abstract_mesh, PartitionSpec()))
