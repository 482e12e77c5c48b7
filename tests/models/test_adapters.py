"""PEFT's adapter folders, in and out."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from models.checkpoints import FIXTURES, copy_of, edit_json, expected, relative_error
from models.test_families import arguments_in, logits_of
from safetensors.numpy import load_file, save_file

import portakern as pk
from portakern._checkpoints.source import printable

ADAPTERS = Path(__file__).parent / "adapters"
PEFT = Path(__file__).parent / "peft"
TENSORS = "adapter_model.safetensors"
PHI3 = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]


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


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("name", sorted(path.name for path in PEFT.iterdir()))
def test_an_adapter_that_changes_the_model_matches_peft(name, tmp_path):
    wanted = dict(np.load(PEFT / name / "expected.npz"))
    base = json.loads((PEFT / name / "adapter_config.json").read_text())["base_model_name_or_path"]

    def assert_as_peft(model):
        got = logits_of(model, arguments_in(wanted))
        np.testing.assert_allclose(got, wanted["logits"], atol=2e-4)

    assert_as_peft(model := load(base, PEFT / name, dtype="float32"))
    if name in ("tied-kept", "tied-added-tokens", "tied-trained-tokens"):
        assert model.head is None
    for folder in ("adapter", "whole"):
        pk.models.export(model, tmp_path / folder)
        assert_as_peft(pk.models.load(tmp_path / folder, device="cpu", dtype="float32"))
        if (tmp_path / folder / TENSORS).exists():
            pk.nnx.merge_lora(model)


@pytest.mark.usefixtures("unoptimised")
def test_a_saved_quantized_base_takes_an_adapter_that_unties_it(tmp_path):
    pk.models.save(load("gemma2", quantize="int8"), tmp_path)
    model = pk.models.load(tmp_path, device="cpu", adapter=PEFT / "tied-embedding")
    assert isinstance(model.head.kernel.get_value(), pk.QuantizedArray)
    wanted = dict(np.load(PEFT / "tied-embedding/expected.npz"))
    assert relative_error(logits_of(model, arguments_in(wanted)), wanted["logits"]) < 0.1


def test_an_adapter_beside_its_model_is_applied_once(tmp_path):
    folder = copy_of("phi3", tmp_path)
    shutil.copytree(ADAPTERS / "phi3", folder, dirs_exist_ok=True)
    for adapter in (None, folder):
        np.testing.assert_allclose(
            logits(load(folder, adapter), "phi3"), as_peft("phi3"), atol=1e-4
        )
    with pytest.raises(ValueError, match="has an adapter of its own"):
        load(folder, ADAPTERS / "phi3")
    with pytest.raises(FileNotFoundError, match="names a base that is not there"):
        load(ADAPTERS / "phi3")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_windows_saves_it_means_the_same(encoding, tmp_path):
    folder = shutil.copytree(ADAPTERS / "phi3", tmp_path / "adapter")
    values = json.loads((path := folder / "adapter_config.json").read_text())
    values |= {"r": 3.0, "base_model_name_or_path": "C:\\Users\\Zoë\\modèle", "use_new": None}
    values |= {"remarks": "second run", "epochs": 3}
    path.write_text(json.dumps(values, ensure_ascii=False, indent=2), encoding, newline="\r\n")
    np.testing.assert_allclose(logits(load("phi3", folder), "phi3"), as_peft("phi3"), atol=1e-4)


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
        ({"bias": "some"}, "bias must be one of none"),
        ({"init_lora_weights": "astra"}, "changed the base weights"),
        ({"init_lora_weights": "yet_to_come"}, "init_lora_weights is yet_to_come"),
        ({"use_what_is_yet_to_come": True}, "use_what_is_yet_to_come is not supported"),
        ({"monteclora_config": {"num_samples": 8}}, "monteclora_config is not supported"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"r": 4}, "r is 4, but the factors"),
        ({"rank_pattern": {"o_proj": 4}}, "o_proj is 4, but the factors"),
        ({"target_modules": ["o_proj"]}, "target_modules leaves out"),
        ({"exclude_modules": ".*o_proj"}, "exclude_modules leaves out"),
        ({"target_modules": PHI3, "layers_to_transform": 0}, "layers_to_transform leaves out"),
        ({"modules_to_save": ["norm"]}, "modules_to_save names model.norm.weight"),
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


@pytest.mark.usefixtures("unoptimised")
def test_the_command_keeps_an_adapter_apart_from_a_quantized_base(command, tmp_path):
    pk.nnx.add_lora(model := load("llama", quantize="int4"), 2, rngs=nnx.Rngs(0), include="*.up")
    nnx.update(model, jax.tree.map(lambda x: x + 0.3, nnx.state(model, nnx.LoRAParam)))
    pk.models.export(model, folder := tmp_path / "adapter")
    tokenizer = pk.models.load_tokenizer(folder)
    new = pk.models.generate(model, [tokenizer.encode_chat("hi")], max_new_tokens=6)
    flags = "generate", "hi", "--quantize=int4", "--input-format=none", "--max-tokens=6"
    wanted = 0, printable(tokenizer.decode(new[0])) + "\n"
    assert command(*flags, f"--model={FIXTURES / 'llama'}", f"--adapter={folder}")[:2] == wanted
    assert command(*flags, f"--model={folder}")[:2] == wanted
    assert command(*flags, f"--model={FIXTURES / 'llama'}")[:2] != wanted
    status, _, error = command("quantize", str(folder), str(tmp_path / "quantized"))
    assert status == 1
    assert "holds a LoRA adapter" in error
