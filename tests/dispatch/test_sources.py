"""A verdict or a tuning record does not outlive the sources of its kernel."""

import dataclasses
import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from dispatch.commands import command

import portakern as pk
from portakern import _plugins
from portakern._backends.cuda.nvrtc import compiler, files
from portakern._dispatch.tuning import race, sources

FILES = {
    "glue/__init__.py": "import engine\ndef forward(x):\n"
    "    from glue import inner\n    return engine.run(x, inner.GAIN)\n",
    "glue/inner.py": "GAIN = 2\n",
    "glue/native/kernel.cu": "// one\n",
    "glue/native/libglue.so.1": "one",
    "engine.py": "def run(x, gain):\n    return x * gain\n",
}
X = np.ones((2, 4), np.float32)


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    """Changes a vendor's files, and gives its kernel's function as a new process would find it."""

    def forget():
        for name in ("glue", "glue.inner", "engine"):
            sys.modules.pop(name, None)
        sources._contents.cache_clear()

    def load(changes, folder=tmp_path / "site"):
        shutil.rmtree(folder, ignore_errors=True)
        for name, text in (FILES | changes).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        forget()
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("glue").forward

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("PORTAKERN_VERIFY", raising=False)
    yield load
    forget()


def digest(forward):
    return sources.digest(pk.Kernel("any", name="any", forward=forward))


def doubled(x):
    return 2 * x


def op_with(forward, **fields):
    op = pk.op(doubled, cases=[(X,)])
    pk.register(op, platform="cpu", name="glue", forward=forward, **fields)
    return op


@pytest.mark.parametrize("name", FILES)
def test_each_source_counts(vendor, name):
    assert digest(vendor({})) != digest(vendor({name: FILES[name] + "\n"}))


def test_its_place_and_its_logs_do_not_count(vendor, tmp_path):
    assert digest(vendor({})) == digest(vendor({"glue/run.log": "ran"}, tmp_path / "elsewhere"))


@pytest.mark.parametrize("kind", [str, Path])
def test_a_library_that_it_names_counts(vendor, tmp_path, kind):
    library, found = tmp_path / "library", set()
    for text in ("one", "two"):
        library.write_text(text)
        kernel = pk.Kernel("any", name="any", forward=vendor({}), sources=lambda: [kind(library)])
        found.add(sources.digest(kernel))
    assert len(found) == 2


def test_the_built_in_kernels_name_what_lies_outside_the_package(monkeypatch):
    kernels = {k.name: k for backend in _plugins.backends().values() for k in backend.kernels}
    (library,) = kernels["native"].sources()
    assert Path(library).name == f"portakern_{pk.device.DeviceInfo('cpu').kernel_isa}.so"
    found, edited = {sources.digest(kernels["cuda"])}, files.sources() | {"product.cu": ""}
    for module, name, value in ((files, "sources", edited), (compiler, "version", [99, 0])):
        monkeypatch.setattr(module, name, lambda value=value: value)
        found.add(sources.digest(dataclasses.replace(kernels["cuda"])))
    assert len(found) == 3


@pytest.mark.usefixtures("restored_registry")
def test_a_verdict_is_not_inherited(vendor):
    assert pk.explain(op_with(vendor({}), verify=True), X)[0].verification == "verified"
    op = op_with(vendor({"glue/inner.py": "GAIN = 3\n"}), verify=True)
    with pytest.warns(RuntimeWarning, match="failed verification"):
        assert pk.explain(op, X)[0].kernel == "xla"


@pytest.mark.usefixtures("restored_registry")
def test_tuning_is_not_inherited(vendor, tuning_path, monkeypatch):
    monkeypatch.setattr(race, "seconds_in_turns", lambda runs, _: range(len(runs), 0, -1))
    op_with(vendor({}), priority=-1)
    assert command("tune", "--op=doubled")[0] == 0
    assert json.loads(tuning_path.read_text())["version"] == 1
    assert pk.explain(op_with(vendor({}), priority=-1), X)[0].kernel == "glue"
    op = op_with(vendor({"glue/native/kernel.cu": "// two\n"}), priority=-1)
    with pytest.warns(RuntimeWarning, match="stale.*'glue', whose sources have changed"):
        assert pk.explain(op, X)[0].kernel == "xla"
