"""Every example in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device.support import run_python
from flax import nnx
from models.checkpoints import require_pretrained

import portakern as pk

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def examples_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def pages_with_examples():
    for page in filter(examples_in, PAGES):
        marks = [pytest.mark.thorough] if "pk.models.load" in examples_in(page) else []
        yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_a_pages_examples_run_in_order(page, tmp_path):
    if "pk.models.load" in examples_in(page):
        require_pretrained()
    script = tmp_path / "examples.py"
    start = f"import os; os.chdir({str(tmp_path)!r})\n"
    script.write_text(f"{start}{examples_in(page)}\nprint('reached the end')", "utf-8")
    assert run_python(str(script)).endswith("reached the end\n")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_has_every_public_module_and_each_name_a_docstring():
    listed = runpy.run_path(str(ROOT / "docs" / "reference.py"))["MODULES"]
    names = (m.name for m in pkgutil.walk_packages(pk.__path__, "portakern."))
    public = {name for name in names if "._" not in name and ".families" not in name}
    assert public | {"portakern"} == {f"portakern{suffix}" for suffix in listed}
    for module in map(importlib.import_module, public | {"portakern"}):
        assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_docstring_examples():
    scope = {"pk": pk, "jax": jax, "jnp": jnp, "np": np, "nnx": nnx}
    names = [m.name for m in pkgutil.walk_packages(pk.__path__, "portakern.")]
    # The kernel libraries look like extension modules, but only ctypes can load them.
    names = [name for name in names if not re.search(r"\.(__main__|portakern_\w+)$", name)]
    modules = [importlib.import_module(name) for name in names]
    results = [doctest.testmod(module, extraglobs=scope) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) >= 30
