"""The package beside this file, whose op meets the same transformations as the built-in ones."""

import functools
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import unittest
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from device import support
from dispatch.helpers import restoring_registry
from dispatch.op_table import BATCH, Row, floats, weight
from dispatch.test_transformations import CHECKS

import portakern as pk

HERE = Path(__file__).parent
USUAL = ("grad", "grad_of_vmap", "explicit_contraction", "automatic_batch", "export")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder that holds the package as its wheel would leave it."""
    folder = tmp_path_factory.mktemp("site")
    package = shutil.copytree(HERE / "swish_ops", folder / "swish_ops")
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}"]
    files = [package / "swish.cc", "-o", package / "swish.so"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *files], check=True)
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    for name, target in project["entry-points"]["portakern.backends"].items():
        support.install_backend(folder, name, target)
    return folder


@pytest.fixture(scope="module")
def row(installed):
    def plain(x, w):
        return x / (1 + jnp.exp(-1.5 * x)) @ w

    with restoring_registry(), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(installed)
        op = functools.partial(importlib.import_module("swish_ops").swish_linear, beta=1.5)
        arguments = floats(BATCH, 3, 32), weight(32, 6)
        yield Row("swish", op, plain, arguments, (0, None), (None, 1), (2, 0), native=2, gathers=())
        del sys.modules["swish_ops"], sys.modules["swish_ops.kernel"]


def combinations():
    for kernel in ("native", "xla"):
        for name in CHECKS:
            is_usual = kernel == "native" and name in USUAL
            yield pytest.param(kernel, name, marks=[] if is_usual else [pytest.mark.thorough])


@pytest.mark.parametrize(("kernel", "transformation"), list(combinations()))
def test_transformation(row, kernel, transformation):
    CHECKS[transformation](row, kernel, functools.partial(row.op, implementation=kernel))


def test_it_uses_only_public_names():
    for file in (HERE / "swish_ops").glob("*.py"):
        source = file.read_text()
        assert set(re.findall(r"^.*import portakern.*|^from portakern.*", source, re.M)) <= {
            "import portakern as pk"
        }
        assert set(re.findall(r"\bpk\.(\w+)", source)) <= set(pk.__all__)


@pytest.mark.thorough
def test_its_kernel_inherits_a_conformance_suite(row):
    members = {"kernel": "native", "device": "cpu", "ops": [row.op.func], "declines": ["float32"]}
    suite = type("SwishTest", (pk.testing.ConformanceTest,), members)
    unittest.defaultTestLoader.loadTestsFromTestCase(suite).run(result := unittest.TestResult())
    # Two cases in three dtypes, that some case is taken, and that `beta` is followed.
    assert (result.testsRun, result.errors, result.failures) == (8, [], [])


@pytest.mark.thorough
def test_the_commands_find_it_through_the_entry_point(installed, tmp_path):
    script = """
import sys
from portakern._cli import main
assert "swish_ops" not in sys.modules
for command in ("check --op=swish_linear --kernel=native", "tune --op=swish_linear", "info --json"):
    assert main(command.split()) == 0
    print("---")
"""
    file = str(tmp_path / "tuning.json")
    output = support.run_python("-c", script, path=installed, PORTAKERN_TUNING_FILE=file)
    checked, tuned, info, _ = output.split("---")
    assert re.search(r"swish_linear +native +float32 .* ok\n", checked)
    assert "reached" not in checked
    assert tuned.count(" ms  native") == tuned.count(" ms  xla") == 2
    assert json.loads(info)["tuning"]["kinds"] == {"cpu": 2}
    assert "swish_linear" in json.loads(info)["kernels"]["cpu"]
