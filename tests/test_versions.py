"""What a jax or a Flax that portakern was not tested with costs."""

import json
import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device.support import run_python
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import portakern as pk
from portakern import _compat, _versions

ROOT = Path(__file__).parent.parent


def test_the_bound_is_the_jax_that_errors_name():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = (line for line in project["dependencies"] if line.startswith("jax>"))
    assert requirement.endswith(f",<={_compat.NEWEST_TESTED_JAX}")


def test_only_one_file_names_jaxs_private_modules():
    files = (ROOT / "portakern").rglob("*.py")
    private = re.compile(r"\b(jax|jaxlib)\._(?!_)|from jax(lib)? import _(?!_)")
    assert [path.name for path in files if private.search(path.read_text())] == ["_compat.py"]


@pytest.mark.parametrize("feature", _compat._PRIVATE_NAMES)
def test_this_jax_has_every_name(feature):
    assert _compat.lacking(feature) is None


def test_the_ops_and_devices_work_with_no_private_name():
    program = """
import pkgutil
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve(name.replace("jax._src", "jax._moved"))

import jax, jax.numpy as jnp, portakern as pk
x = jnp.ones((2, 8))
print(jax.vmap(jax.grad(lambda row: pk.matmul(row, x.T).sum()))(x)[0, 0])
print(pk.explain(pk.rms_norm, x)[0].kernel, pk.device.memory_allocated() > 0)
pk.device.empty_cache()
try:
    pk.precompile(lambda x: x, x, batch_sizes=[2])
except ImportError as error:
    print(error)
"""
    gradient, kernel, error = run_python("-c", program).splitlines()
    assert (gradient, kernel) == ("2.0", "native True")
    assert error.startswith("precompile needs jax._src.config.trace_context, which jax")


def test_without_a_partitioners_name_the_portable_form_runs(monkeypatch):
    monkeypatch.setitem(_compat._HOMES, "custom_call", ("jax._moved", _compat.PARTITIONING))
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    x = jax.device_put(jnp.full((12, 5), 3.0), NamedSharding(mesh, PartitionSpec("x")))
    (record,) = pk.explain(pk.rms_norm, x)
    assert record.kernel == "xla"
    assert "needs jax._moved.custom_call" in record.rejected["native"]
    np.testing.assert_allclose(pk.rms_norm(x), 1, rtol=1e-5)


def test_a_broken_flax_costs_only_the_layers_and_models(tmp_path):
    (tmp_path / "flax").mkdir()
    (tmp_path / "flax/__init__.py").write_text("from jax._src.tree_util import _gone")
    program = """
import jax.numpy as jnp, portakern as pk
from portakern._cli import main
print(pk.matmul(jnp.ones(3), jnp.ones((3, 1)))[0], pk.device.get_device())
for name in "nnx", "linen", "models":
    try:
        getattr(pk, name)
    except ImportError as error:
        print(error)
main(["info", "--json"])
"""
    works, *errors, report = run_python("-c", program, path=tmp_path).split("\n", 4)
    assert works == "3.0 cpu"
    for error in (*errors, json.loads(report)["flax_problem"]):
        versions = (
            f"flax {_versions.installed('flax')} cannot be imported with jax {jax.__version__}"
        )
        assert versions in error
        assert "'_gone'" in error
        assert re.search(r"pip install jax==[\d.]+ flax==[\d.]+$", error)
