"""Loading backends and the native libraries, each in a fresh process."""

import json
import re
import shutil
from pathlib import Path

import pytest
from device import support

import portakern as pk
from portakern._backends.cpu import library

CHECKS = Path(__file__).with_name("backend_checks.py").read_text()
FIRST_USE = """
import warnings, numpy as np, portakern as pk
x = np.ones((2, 2), np.float32)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert pk.matmul(x, x).sum() == 8 and pk.gated_mlp(x, x, x, x, activation="relu").sum() == 32
    (record,) = pk.explain(pk.matmul, x, x)
assert record.kernel == "xla" and "not available" in record.rejected["native"]
(warning,) = caught
print(warning.message)
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    for platform in ("acme", "METAL"):
        support.install_plugin(folder, platform)
    for name in ("acme", "careless", "nameless", "lone_kernel", "kernel_list", "registers"):
        support.install_backend(folder, name, f"dispatch.vendors:{name}")
    support.install_backend(folder, "missing", "no_such_vendor:backend")
    output = support.run_python("-m", "dispatch.backend_checks", path=folder, JAX_PLATFORMS="")
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("name", re.findall(r"^def (check_\w+)", CHECKS, re.MULTILINE))
def test_backend(results, name):
    assert results[name] is None, results[name]


def test_import_is_light_and_a_vendor_may_be_imported_first(tmp_path):
    source = "import portakern as pk\npk.use('xla')\nbackend = pk.Backend('acme', kernels=[{}])"
    (tmp_path / "early.py").write_text(
        source.format("pk.Kernel('rms_norm', name='a', forward=abs)")
    )
    support.install_backend(tmp_path, "early", "early:backend")
    script = """
import sys, portakern as pk
from jax._src import xla_bridge
assert not [name for name in sys.modules if "flax" in name or "pallas" in name]
import early, numpy as np
assert not xla_bridge.backends_are_initialized()
print(pk.explain(pk.rms_norm, np.ones(2, np.float32), platform="acme")[0].kernel)
"""
    output = support.run_python("-W", "error::RuntimeWarning", "-c", script, path=tmp_path)
    assert output.strip() == "a"


@pytest.mark.parametrize("state", ["missing", "damaged"])
def test_without_the_libraries_ops_are_portable_and_warn_once(tmp_path, state):
    package = tmp_path / "portakern"
    shutil.copytree(Path(pk.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    if state == "damaged":
        (package / "_backends/cpu/portakern_baseline.so").write_text("not a library")
    # The search would otherwise find the libraries of an installed copy.
    hide = "import importlib.metadata as m\nall_of = m.distributions\n"
    hide += "m.distributions = lambda **query: [] if query else all_of()\n"
    hide += "import sys; sys.meta_path[:] = [f for f in sys.meta_path if isinstance(f, type)]\n"
    output = support.run_python("-P", "-c", hide + FIRST_USE, path=tmp_path)
    assert "slower portable forms" in output
    assert ("install a C++ compiler" in output) == (state == "missing")


def test_a_bad_instruction_set_raises_and_lists_the_usable_ones(monkeypatch):
    monkeypatch.setenv("PORTAKERN_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"PORTAKERN_CPU_ISA is 'mmx', but .* runs .*baseline"):
        library.load.__wrapped__()


def test_an_automatically_sharded_kernel_hits_the_persistent_cache(tmp_path):
    script = """
import jax, numpy as np, portakern as pk
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
x = jax.device_put(np.ones((4, 8), np.float32), jax.NamedSharding(mesh, jax.P("batch")))
w = pk.QuantizedArray(
    np.full((1, 8, 16), 0x81818181, np.uint32), np.ones((1, 1, 16), "bfloat16"), "int8", 32, (24, 0)
)
program = jax.jit(pk.matmul).lower(x, w).compile()
assert "portakern_matmul" in program.as_text()
print(sum(hits), np.unique(program(x, w)))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    runs = [support.run_python("-c", script, **cache).strip() for _ in range(2)]
    assert runs == ["0 [8.]", "1 [8.]"]
