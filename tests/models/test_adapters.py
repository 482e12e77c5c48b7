"""PEFT's adapter folders, in and out."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from models.checkpoints import FIXTURES, edit_json, expected, relative_error
from models.test_families import arguments_in, logits_of
from safetensors.numpy import load_file, save_file

import portakern as pk

ADAPTERS = Path(__file__).parent / "adapters"
TENSORS = "adapter_model.safetensors"


def load(name, adapter=None, **options):
    return pk.models.load(FIXTURES / name, **{"device": "cpu", "adapter": adapter} | options)


def logits(model, name):
    return logits_of(model, arguments_in(expected(name)))


def as_peft(name):
    return np.load(ADAPTERS / name / "expected.npz")["logits"]


@pytest.mark.parametrize("name", sorted(path.name for path in ADAPTERS.iterdir()))
def test_an_adapter_matches_peft_when_read_written_and_merged(name, tmp_path):
    model = load(name, ADAPTERS / name)
    assert relative_error(expected(name)["logits"], as_peft(name)) > 0.1
    np.testing.assert_allclose(logits(model, name), as_peft(name), atol=1e-4)

    pk.models.export(model, folder := tmp_path / "adapter")
    assert load_file(folder / TENSORS).keys() == load_file(ADAPTERS / name / TENSORS).keys()
    config = json.loads((folder / "adapter_config.json").read_text())
    again = pk.models.load(config["base_model_name_or_path"], device="cpu", adapter=folder)
    np.testing.assert_allclose(logits(again, name), as_peft(name), atol=1e-4)

    pk.nnx.merge_lora(model)
    assert not jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    pk.models.export(model, tmp_path / "whole")
    whole = pk.models.load(tmp_path / "whole", device="cpu")
    np.testing.assert_allclose(logits(whole, name), as_peft(name), atol=1e-4)


def test_an_adapter_on_part_of_a_fused_tensor_is_written_whole(tmp_path):
    pk.nnx.add_lora(model := load("phi3"), 2, rngs=nnx.Rngs(0), include="*.value")
    pk.nnx.add_lora(model, 3, rngs=nnx.Rngs(1), alpha=12, include="*.0.attention.query")
    nnx.update(model, jax.tree.map(lambda x: x + 0.1, nnx.state(model, nnx.LoRAParam)))
    pk.models.export(model, tmp_path)
    again = load("phi3", tmp_path)
    np.testing.assert_allclose(logits(again, "phi3"), logits(model, "phi3"), atol=1e-4)


def test_a_quantized_model_generates_and_scores_with_its_adapter():
    model, tokens = load("phi3", ADAPTERS / "phi3", quantize="int8"), expected("phi3")["tokens"]
    assert isinstance(model.layers[0].mlp.up.kernel.get_value(), pk.QuantizedArray)
    whole = logits(model, "phi3")
    assert relative_error(whole, as_peft("phi3")) < 0.1
    new = pk.models.generate(model, tokens[:, :-1], max_new_tokens=1, stop_tokens=())
    np.testing.assert_array_equal(new[:, 0], whole[:, -2].argmax(-1))
    pk.nnx.merge_lora(model)
    np.testing.assert_allclose(logits(model, "phi3"), whole, atol=1e-4)


def test_the_loss_and_the_scores_see_an_adapter_on_the_head():
    model, tokens = load("mistral", ADAPTERS / "mistral"), expected("mistral")["tokens"]
    wanted = jax.nn.log_softmax(as_peft("mistral")[:, :-1])
    wanted = np.take_along_axis(wanted, tokens[:, 1:, None], 2)[..., 0]
    np.testing.assert_allclose(pk.models.score(model, tokens), wanted, atol=1e-4)
    np.testing.assert_allclose(jax.jit(lambda m: m.loss(tokens))(model), -wanted.mean(), rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_gives_the_same(kind):
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType[kind],))
    model = load("phi3", ADAPTERS / "phi3", device=mesh)
    np.testing.assert_allclose(logits(model, "phi3"), as_peft("phi3"), atol=1e-4)
    pk.nnx.merge_lora(model)
    assert not model.layers[0].mlp.up.kernel.get_value().is_fully_replicated
    np.testing.assert_allclose(logits(model, "phi3"), as_peft("phi3"), atol=1e-4)


def test_the_head_and_the_routers_are_left_unless_named():
    report = pk.nnx.add_lora(model := load("mixtral"), 2, rngs=nnx.Rngs(0))
    assert set(report.left) == {"head", "layers.0.mlp.router", "layers.1.mlp.router"}
    with pytest.raises(ValueError, match="merge_lora"):
        pk.models.save(model, "unused")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora is not supported"),
        ({"peft_type": "IA3"}, "peft_type must be one of LORA"),
        ({"bias": "all"}, "bias must be one of none"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base weights"),
        ({"alpha_pattern": {"(": 1}}, "is not a pattern"),
    ],
)
def test_another_method_is_refused(changes, message, tmp_path):
    folder = shutil.copytree(ADAPTERS / "phi3", tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load("phi3", folder)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no place"):
        load("llama", ADAPTERS / "gpt2")
    with pytest.raises(ValueError, match="for another model"):
        load("phi3-longrope", ADAPTERS / "phi3")
    folder = shutil.copytree(ADAPTERS / "phi3", tmp_path / "adapter")
    save_file(dict(sorted(load_file(folder / TENSORS).items())[1:]), folder / TENSORS)
    with pytest.raises(ValueError, match="lacks its other factor"):
        load("phi3", folder)
