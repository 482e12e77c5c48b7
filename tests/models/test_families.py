"""What every family must do. A new one inherits it all by adding a folder to `fixtures/`.

The folder is one that Transformers wrote, with `expected.npz`: the model's arguments by name, its
`logits`, and for a decoder its `loss` and `greedy` continuation.
"""

import contextlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from models.checkpoints import FIXTURES, copy_of, edit_json, expected, loaded, relative_error
from models.gguf_files import FOLDER

import portakern as pk
from portakern._checkpoints.safetensors import open_tensors
from portakern._checkpoints.source import Source
from portakern.models._registry import families
from portakern.models._slots import slots

CHECKPOINTS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.npz"))
DECODERS = [name for name in CHECKPOINTS if "greedy" in expected(name)]
CONVERTED = sorted((FOLDER / "converted").glob("*.gguf"))
# Each of these has a state or a way of generating of its own. The rest are alike.
QUICK = ("deepseek_v3", "gpt2", "gpt_oss-mxfp4", "phi3-longrope", "qwen3_next", "whisper")
ARGUMENTS = ("tokens", "mask", "token_type_ids", "pixels", "features")


def arguments_in(wanted):
    return {name: wanted[name] for name in ARGUMENTS if name in wanted}


def loss_of(model, arguments):
    if hasattr(model, "loss"):
        return model.loss(**arguments)
    return jnp.sin(model(**arguments)).mean()


logits_of = jax.jit(lambda model, arguments: model(**arguments))
forward = jax.jit(lambda model, arguments: (model(**arguments), loss_of(model, arguments)))


def config_of(name):
    return json.loads((FIXTURES / name / "config.json").read_text())


def each(names, quick=()):
    cases = [pytest.param(x, marks=() if x in quick else pytest.mark.thorough) for x in names]
    return pytest.mark.parametrize("name", cases)


def assert_as_transformers(model, wanted):
    logits, loss = forward(model, arguments_in(wanted))
    np.testing.assert_allclose(logits, wanted["logits"], atol=1e-4)
    if hasattr(model, "loss"):
        assert loss == pytest.approx(wanted["loss"], rel=1e-5)


def assert_continues_as_transformers(model, wanted):
    new = pk.models.generate(model, **arguments_in(wanted), max_new_tokens=8, stop_tokens=())
    np.testing.assert_array_equal(new, wanted["greedy"])


def floats_of(slot):
    """In the float parameter's orientation."""
    if not isinstance(value := slot.parameter.get_value(), pk.QuantizedArray):
        return np.asarray(value, np.float32)
    return np.asarray(value.dequantize()) if slot.role.is_transposed else value.dequantize().T


def assert_same_values(model, wanted):
    assert model._config == wanted._config
    for ours, theirs in zip(slots(model), slots(wanted), strict=True):
        np.testing.assert_array_equal(floats_of(ours), floats_of(theirs), err_msg=ours.path)


def tensors_in(folder):
    with contextlib.ExitStack() as files:
        return {name: x.read() for name, x in open_tensors(Source(folder), files).items()}


def test_every_family_has_a_checkpoint_here():
    model_types = {config_of(name)["model_type"] for name in CHECKPOINTS}
    assert {x.model_type for x in families()} <= model_types | {"gpt-sw3"}


def test_gpt_sw3_is_gpt2(tmp_path):
    """Transformers reads that name with GPT-2's classes, so it has no checkpoint of its own."""
    edit_json((folder := copy_of("gpt2", tmp_path)) / "config.json", model_type="gpt-sw3")
    assert_same_values(pk.models.load(folder, device="cpu"), loaded("gpt2"))


@each(CHECKPOINTS, CHECKPOINTS)
def test_logits_and_loss_match_transformers(name):
    assert_as_transformers(loaded(name), expected(name))


@each(DECODERS, QUICK)
def test_cached_generation_matches_transformers(name):
    assert_continues_as_transformers(loaded(name), expected(name))


@each([path.stem for path in CONVERTED], [path.stem for path in CONVERTED])
def test_what_llama_cpp_converted_matches_transformers(name):
    path = FOLDER / "converted" / f"{name}.gguf"
    model, wanted = pk.models.load(path, device="cpu"), np.load(path.with_suffix(".npz"))
    assert isinstance(model.layers[1].attention.out.kernel.get_value(), pk.QuantizedArray)
    tokens = np.concatenate([wanted["tokens"], wanted["greedy"]], 1)
    logits = jax.jit(lambda model: (model(tokens[:, :20]), model(tokens)[:, -1]))(model)
    np.testing.assert_allclose(logits[0], wanted["logits"], atol=1e-4)
    np.testing.assert_allclose(logits[1], wanted["later_logits"], atol=1e-4)


@each(CHECKPOINTS, CHECKPOINTS)
def test_saving_keeps_everything(name, tmp_path):
    pk.models.save(model := loaded(name), tmp_path)
    again = pk.models.load(tmp_path, device="cpu")
    assert again._origin == model._origin
    assert jax.tree.structure(again) == jax.tree.structure(model)
    for ours, theirs in zip(jax.tree.leaves(again), jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@each(CHECKPOINTS, CHECKPOINTS)
def test_export_gives_back_what_transformers_wrote(name, tmp_path):
    pk.models.export(model := loaded(name), tmp_path)
    assert_same_values(pk.models.load(tmp_path, device="cpu"), model)
    source, config = config_of(name), json.loads((tmp_path / "config.json").read_text())
    if "quantization_config" in source or source["model_type"] != config["model_type"]:
        return  # It comes back as floats, or as only the language model.
    assert config | {"dtype": None} == source | {"dtype": None}
    exported, written = tensors_in(tmp_path), tensors_in(FIXTURES / name)
    assert exported.keys() <= written.keys()
    for key, tensor in exported.items():
        np.testing.assert_array_equal(tensor, written[key], err_msg=key, strict=True)


FLOATS = [name for name in CHECKPOINTS if "quantization_config" not in config_of(name)]


@pytest.mark.usefixtures("unoptimised")
@each(FLOATS, ["gpt2", "bert-words"])
def test_quantizing_changes_only_the_matrices(name, tmp_path):
    model, wanted = loaded(name, quantize="int8"), expected(name)
    for slot, original in zip(slots(model), slots(loaded(name)), strict=True):
        assert isinstance(slot.parameter.get_value(), pk.QuantizedArray) == slot.role.is_quantized
        assert relative_error(floats_of(slot), floats_of(original)) < 0.01
    pk.models.save(model, tmp_path / "saved")
    assert_same_values(pk.models.load(tmp_path / "saved", device="cpu"), model)
    pk.models.export(model, tmp_path / "floats")
    assert_same_values(floats := pk.models.load(tmp_path / "floats", device="cpu"), model)
    logits, rounded = (logits_of(x, arguments_in(wanted)) for x in (model, floats))
    np.testing.assert_allclose(logits, rounded, atol=1e-4)


@pytest.mark.usefixtures("unoptimised")
@each(FLOATS, ["gpt_oss", "vit-classes"])
def test_a_training_step_lowers_the_loss_by_what_its_gradient_says(name):
    model, arguments = loaded(name, dtype="float32"), arguments_in(expected(name))
    step = jax.jit(jax.value_and_grad(lambda model: loss_of(model, arguments)))
    before, gradient = step(model)
    gradient = jax.tree.map(np.asarray, gradient)
    # A bias that only sways the choice of experts has no gradient, nor has a bare model's pooler.
    unused = [x.path for x in slots(gradient) if x.row.cast and not x.parameter.get_value().any()]
    assert unused == (["pooler.kernel", "pooler.bias"] if name in ("bert", "vit") else [])
    rate = 1e-3 / sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient))
    after, _ = step(jax.tree.map(lambda x, dx: np.asarray(x) - rate * dx, model, gradient))
    assert before - after == pytest.approx(1e-3, rel=0.05)


@pytest.mark.usefixtures("unoptimised")
@each(CHECKPOINTS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_a_mesh_gives_the_same(name, kind):
    model = pk.models.load(FIXTURES / name, device=jax.make_mesh((2,), ("model",), (kind,)))
    assert not all(leaf.is_fully_replicated for leaf in jax.tree.leaves(model.layers))
    assert_as_transformers(model, expected(name))
    if name in QUICK:
        assert_continues_as_transformers(model, expected(name))


@each(CHECKPOINTS, CHECKPOINTS)
def test_a_model_tells_its_sizes_and_stop_tokens(name):
    model, config = loaded(name), config_of(name)
    config = config.get("text_config", config)
    assert model.vocabulary_size == config.get("vocab_size")
    if name not in DECODERS:
        assert model.stop_tokens == ()
    elif (file := FIXTURES / name / "generation_config.json").exists():
        stops = json.loads(file.read_text()).get("eos_token_id", config["eos_token_id"])
        assert model.stop_tokens == tuple(np.atleast_1d(stops))
    known = {"gpt2": 29, "whisper": 31, "bert": 23, "roberta-words": 20, "vit": None}
    if name in known:
        assert model.context_length == known[name]
