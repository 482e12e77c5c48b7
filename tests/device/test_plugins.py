import pytest
from device import support


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    support.install_plugin(folder, "acme", priority=500)
    for platform in ("METAL", "ascend", "cuda", "tpu"):
        support.install_plugin(folder, platform)
    support.install_plugin_module(folder, "musa", "raise OSError('no driver')")
    support.install_plugin_module(
        folder, "mlu", "xla_bridge.register_backend_factory('mlu', lambda: 1 / 0)"
    )
    support.install_backend(folder, "acme", "device.acme_vendor:backend")
    support.build_library("cuda_driver.c", folder / "cuda_driver.so")
    return support.run_checks(
        "plugin_checks", path=folder, JAX_PLATFORMS="", PLUGIN_FOLDER=str(folder)
    )


@pytest.mark.parametrize("name", support.check_names("plugin_checks"))
def test_plugin(results, name):
    assert results[name] is None, results[name]


def test_a_requested_platform_that_fails_gives_false_and_the_reason():
    script = """
import pytest
from portakern import device
with pytest.warns(RuntimeWarning, match="'npu' failed to start"):
    print(device.is_npu_available())
with pytest.raises(RuntimeError, match="no default device.*'npu' failed to start"):
    device.get_device()
"""
    assert support.run_python("-c", script, JAX_PLATFORMS="npu").strip() == "False"
