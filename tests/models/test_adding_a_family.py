"""A family from outside: the manual's example, the entry point, and what a wrong one is told."""

import dataclasses
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from models.checkpoints import copy_of, edit_json
from models.test_families import (
    assert_as_transformers,
    assert_continues_as_transformers,
    assert_same_values,
)

import portakern as pk
from portakern.models import _registry
from portakern.models.families import llama

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[0]
OLMO = Path(__file__).parent / "example" / "olmo2"


@pytest.fixture(autouse=True)
def only_the_built_in_families(monkeypatch):
    monkeypatch.setattr(_registry, "_registered", {})
    _registry._entry_points.cache_clear()
    yield
    _registry._entry_points.cache_clear()


def load(folder, **options):
    return pk.models.load(folder, device="cpu", **options)


def install(folder, monkeypatch, module, source):
    (folder / f"{module}.py").write_text(source)
    (metadata := folder / f"{module}-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[portakern.families]\nolmo2 = {module}:FAMILY\n")
    monkeypatch.syspath_prepend(folder)


def test_an_unknown_model_type_is_told_the_known_ones_and_the_page():
    with pytest.raises(ValueError, match=r"deepseek_v3, .*qwen3.*; got 'olmo2'") as caught:
        load(OLMO)
    assert f"docs/{PAGE.name}" in str(caught.value)
    assert "_version_1" not in str(caught.value)


def test_the_manuals_example_is_a_whole_family(tmp_path):
    exec(EXAMPLE, {})
    model, wanted = load(OLMO), np.load(OLMO / "expected.npz")
    assert_as_transformers(model, wanted)
    assert_continues_as_transformers(model, wanted)
    for write in (pk.models.save, pk.models.export):
        write(model, tmp_path / write.__name__)
        assert_same_values(load(tmp_path / write.__name__), model)
    _registry._registered.clear()
    with pytest.raises(ValueError, match=r"got 'olmo2'.*docs/families\.md"):
        load(tmp_path / "save")


def test_a_package_adds_one_through_its_entry_point(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "olmo_family", EXAMPLE.replace("pk.models.register_family", ""))
    assert type(load(OLMO).layers[0]).__module__ == "olmo_family"


def test_a_broken_package_is_named_and_hides_no_other_family(tmp_path, monkeypatch):
    install(tmp_path, monkeypatch, "broken_family", "raise RuntimeError('no luck')")
    with pytest.raises(ValueError, match=r"'olmo2' failed to load from broken_family.*no luck"):
        load(OLMO)
    with pytest.warns(RuntimeWarning, match="no luck"):
        model = load(Path(__file__).parent / "fixtures_gguf" / "qwen2.gguf")
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": ""}, "model_type must be a name"),
        ({"architectures": "LlamaForCausalLM"}, "architectures must be a list"),
        ({"weights": [("norm", "model.norm")]}, "weights must be a list of Weight"),
        ({"weights": llama.FAMILY.weights[1:-1]}, r"'mine' has no row .* embed\.embedding"),
        ({"module": lambda settings, make: make.linear(2, 2)}, "must be a Model .*got Linear"),
    ],
)
def test_a_wrong_family_is_told_why(changes, message, tmp_path):
    edit_json((folder := copy_of("llama", tmp_path)) / "config.json", model_type="mine")

    def register_and_load():
        family = dataclasses.replace(llama.FAMILY, **{"model_type": "mine"} | changes)
        pk.models.register_family(family)
        load(folder)

    with pytest.raises(ValueError, match=message):
        register_and_load()
