"""What `export` writes loads back as the model that it was given, or it is refused."""

import contextlib
import json
import random
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from models.checkpoints import FIXTURES, copy_of, edit_tensors, expected
from models.test_families import arguments_in, logits_of
from safetensors.numpy import load_file

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")


def load(source, **options):
    return pk.models.load(FIXTURES / source, device="cpu", **options)


def nudge(model, kind, seed=0):
    """What training does to an export, without compiling a step."""
    draw = np.random.default_rng(seed).normal
    for _, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, kind) and isinstance(value := node.get_value(), jax.Array):
            changed = np.asarray(value) + draw(0, 0.05, value.shape)
            node.set_value(jax.device_put(changed.astype(value.dtype), value.sharding))


def adapted(source, include=None, **options):
    pk.nnx.add_lora(model := load(source, **options), 2, rngs=nnx.Rngs(0), include=include)
    nudge(model, nnx.LoRAParam)
    return model


def assert_same_logits(one, other, name="llama"):
    arguments = arguments_in(expected(name))
    np.testing.assert_allclose(logits_of(one, arguments), logits_of(other, arguments), atol=2e-4)


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def second_round(model):
    pk.nnx.merge_lora(model)
    pk.nnx.add_lora(model, 2, rngs=nnx.Rngs(1))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: nudge(model, nnx.Param),
        lambda model: nudge(model.norm, nnx.Param),
        lambda model: pk.nnx.quantize(model, "int8", include="embed"),
        lambda model: model.embed.embedding.set_value(model.embed.embedding[::-1]),
        second_round,
    ],
)
def test_adapters_over_changed_weights_are_refused(change, tmp_path):
    change(model := adapted("llama"))
    with pytest.raises(ValueError, match=r"after it was loaded.*merge_lora"):
        pk.models.export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_adapters_never_replace_their_base_or_name_one_that_was_replaced(tmp_path):
    nudge(model := load("llama"), nnx.Param, seed=5)
    pk.models.export(model, base := tmp_path / "base")
    model = adapted(base)
    with pytest.raises(FileExistsError, match="is the base"):
        pk.models.export(model, base)
    pk.models.export(load("qwen2"), base)
    with pytest.raises(ValueError, match="was written again"):
        pk.models.export(model, tmp_path / "out")


def test_a_model_keeps_its_base_through_a_step_that_another_compiled(tmp_path):
    other = copy_of("llama", tmp_path)
    edit_tensors(other, lambda tensors: tensors["model.norm.weight"].fill(2))
    step = nnx.jit(lambda model: None)
    step(adapted("llama"))
    step(model := adapted(other))
    copy = jax.jit(lambda model: model)
    copy(adapted("llama"))
    for each in (model, copy(adapted(other))):
        pk.models.export(each, tmp_path / "out")
        assert config_in(tmp_path / "out")["base_model_name_or_path"] == str(other)


def test_an_export_replaces_an_export_and_nothing_else(tmp_path):
    for model in (load("bert"), adapted("llama"), adapted("llama"), load("llama")):
        pk.models.export(model, folder := tmp_path / "out")
    assert not (folder / "adapter_config.json").exists()
    with pytest.raises(FileExistsError, match="was exported"):
        pk.models.save(model, folder)
    pk.models.save(model, tmp_path / "saved")
    with pytest.raises(FileExistsError, match="was saved"):
        pk.models.export(model, tmp_path / "saved")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        pk.models.export(model, folder)
    (folder / "notes.txt").unlink()
    edit_tensors(folder, lambda tensors: None)  # as another program that trained it further
    with pytest.raises(FileExistsError, match="did not write"):
        pk.models.export(model, folder)


@pytest.mark.parametrize(
    ("name", "task", "tensor"),
    [
        ("gpt2", "CAUSAL_LM", "transformer.h.0.attn.c_attn.lora_A.weight"),
        ("gemma3", "CAUSAL_LM", "model.language_model.layers.0.mlp.up_proj.lora_A.weight"),
        ("qwen3_5", None, "model.language_model.layers.0.mlp.up_proj.lora_A.weight"),
        ("bert", "FEATURE_EXTRACTION", "encoder.layer.0.output.dense.lora_A.weight"),
        ("xlm-roberta-classes", "SEQ_CLS", "classifier.out_proj.weight"),
        ("bert-tags", "TOKEN_CLS", "classifier.bias"),
        ("roberta-spans", "QUESTION_ANS", "qa_outputs.weight"),
        ("vit-classes", None, "vit.layers.0.mlp.fc1.lora_A.weight"),
        ("whisper", None, "model.encoder.layers.0.fc1.lora_A.weight"),
        ("deepseek_v3", "CAUSAL_LM", "model.layers.0.self_attn.o_proj.lora_A.weight"),
    ],
)
def test_the_default_adapters_are_written_under_pefts_names(name, task, tensor, tmp_path):
    pk.models.export(adapted(name), tmp_path)
    assert config_in(tmp_path)["task_type"] == task
    assert f"base_model.model.{tensor}" in load_file(tmp_path / "adapter_model.safetensors")


def formats_of(model):
    leaves = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, pk.QuantizedArray))
    return {leaf.format for leaf in leaves if isinstance(leaf, pk.QuantizedArray)}


def assert_same_weights(one, other):
    for first, second in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        np.testing.assert_array_equal(first, second, strict=True)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "bert-classes"])
def test_an_export_is_not_rounded_again(name, tmp_path):
    model = load(name, quantize="fp4", dtype="bfloat16")
    for _ in range(2):
        pk.models.export(model, tmp_path)
    assert_same_weights(load(tmp_path, quantize="fp4_e2m1", dtype="bfloat16"), model)
    assert not formats_of(load(tmp_path, dtype="bfloat16"))


def test_without_quantize_the_codes_serve_only_where_floats_would_differ(tmp_path):
    model = load(FIXTURES.parent / "quantized" / "gptq_act_order", input_format="int8")
    pk.models.export(model, tmp_path)
    assert_same_weights(load(tmp_path, input_format="int8"), model)
    assert not formats_of(load(tmp_path))
    assert formats_of(load(tmp_path, quantize="int8")) == {"int8"}


def test_codes_never_outlive_their_floats(tmp_path):
    pk.models.export(load("llama", quantize="int8"), tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].fill(0))
    for _ in range(2):
        weight = load(tmp_path, quantize="int8").layers[0].mlp.up.kernel.get_value()
        assert not np.any(weight.dequantize())
        shutil.rmtree(tmp_path / "codes", ignore_errors=True)


def train(model, kind):
    tokens = expected("llama")["tokens"][:1, :6]
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=kind)
    gradient = nnx.grad(lambda model: model.loss(tokens), argnums=nnx.DiffState(0, kind))
    nnx.jit(lambda model, optimizer: optimizer.update(model, gradient(model)))(model, optimizer)


@pytest.mark.parametrize(
    ("seed", "quantize", "dtype", "input_format"),
    [
        (0, "int4", "float32", None),
        (1, None, "bfloat16", None),
        *(
            pytest.param(*row, marks=pytest.mark.thorough)
            for row in [
                (2, None, "float32", None),
                (3, None, "float32", "int8"),
                (4, "int8", "float32", "int8"),
                (5, "int4", "bfloat16", None),
                (6, "int4", "float32", "int8"),
                (7, "int8", "float32", None),
            ]
        ),
    ],
)
def test_any_order_of_changes_is_exported_whole_or_refused(
    seed, quantize, dtype, input_format, tmp_path
):
    draw, folder = random.Random(seed), tmp_path / "out"
    options = {"quantize": quantize, "dtype": dtype, "input_format": input_format}
    model, is_adapted, is_changed = load("llama", **options), False, False
    for step in range(6):
        weights = [x.get_value() for x in (model.embed.embedding, model.layers[0].mlp.up.kernel)]
        is_float = [not isinstance(weight, pk.QuantizedArray) for weight in weights]
        actions = ["train adapters", "merge"] if is_adapted else ["adapt"] * 3
        action = draw.choice([*actions, "train", *["quantize"] * any(is_float)])
        if action == "adapt":
            pk.nnx.add_lora(model, 2, rngs=nnx.Rngs(step), include=["*.0.mlp.up", "*.1.*.value"])
            nudge(model, nnx.LoRAParam, step)
        elif action == "train adapters":
            train(model, nnx.LoRAParam)
        elif action == "train":  # Codes have no gradient.
            train(model, nnx.Param if all(is_float) else nnx.PathContains("scale"))
        elif action == "merge":
            pk.nnx.merge_lora(model)
        else:
            pk.nnx.quantize(model, "int8")
        is_adapted = action == "adapt" or (is_adapted and action != "merge")
        is_changed |= action in ("train", "merge", "quantize")

        is_refused = is_adapted and is_changed
        with pytest.raises(ValueError, match="merge") if is_refused else contextlib.nullcontext():
            pk.models.export(model, folder)
        if not is_refused:
            assert_same_logits(load(folder, **options), model)
