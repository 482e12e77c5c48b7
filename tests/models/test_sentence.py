"""`embed` gives sentence-transformers' vectors, or refuses by name."""

import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from models.checkpoints import copy_of, require_pretrained
from models.sentence_cases import CASES, FIRST, FOLDER, OVERALL, PROMPT_NAMES, TEXTS, changed, older
from models.test_encoders import PUBLISHED, load
from models.test_families import tensors_in
from safetensors.numpy import load_file

import portakern as pk
from portakern.models import _embed

pytestmark = pytest.mark.usefixtures("unoptimised")
WANTED = dict(np.load(FOLDER / "vectors.npz"))
MODEL = FOLDER / "model"


def vectors(folder):
    model, tokenizer = load(folder), pk.models.load_tokenizer(folder)
    return [pk.models.embed(model, TEXTS, tokenizer=tokenizer, prompt_name=x) for x in PROMPT_NAMES]


@pytest.mark.parametrize("name", CASES)
def test_texts_give_sentence_transformers_vectors_also_after_save_and_export(name, tmp_path):
    model = load(folder := changed(CASES[name], tmp_path))
    pk.models.save(model, tmp_path / "saved")
    pk.models.export(load(tmp_path / "saved"), tmp_path / "exported")
    for source in folder, tmp_path / "saved", tmp_path / "exported":
        np.testing.assert_allclose(vectors(source), WANTED[name], atol=2e-5)


def test_export_writes_each_modules_weights_where_they_came_from(tmp_path):
    pk.models.export(load(MODEL), tmp_path)
    assert tensors_in(tmp_path).keys() == tensors_in(MODEL).keys()
    paths = list(MODEL.glob("*/model.safetensors"))
    assert len(paths) == 4
    for path in paths:
        np.testing.assert_equal(load_file(tmp_path / path.relative_to(MODEL)), load_file(path))


def test_a_decoders_modules_are_exported_or_the_export_is_refused(tmp_path):
    folder, sentence = copy_of("qwen3", tmp_path), changed(older(), tmp_path)
    shutil.copytree(sentence / "1_Pooling", folder / "1_Pooling")
    shutil.copy(sentence / "modules.json", folder)
    pk.models.export(load(folder), exported := tmp_path / "exported")
    for name in "modules.json", "1_Pooling/config.json":
        assert (exported / name).read_text() == (folder / name).read_text()
    shutil.copy(MODEL / "modules.json", folder)
    with pytest.raises(ValueError, match="losing its module 2_Dense"):
        pk.models.export(load(folder), tmp_path / "other")


@pytest.mark.thorough
def test_a_published_model_gives_sentence_transformers_vectors():
    require_pretrained()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [
        "The Eiffel Tower is in Paris.",
        "Kernels",
        "A longer text, which sets the batch's width.",
    ]
    got = pk.models.embed(load(name), texts, tokenizer=pk.models.load_tokenizer(name))
    wanted = np.load(PUBLISHED / f"{name.replace('/', '--')}.npz")["embeddings"]
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_many_texts_keep_their_order_across_batches(monkeypatch):
    monkeypatch.setattr(_embed, "_BATCH_TOKENS", 20)
    model, tokenizer = load(MODEL), pk.models.load_tokenizer(MODEL)
    got = pk.models.embed(model, texts=np.array(TEXTS[:4] * 2), tokenizer=tokenizer)
    np.testing.assert_allclose(got, np.tile(WANTED["as saved"][0, :4], (2, 1)), atol=2e-5)
    assert pk.models.embed(model, [], tokenizer=tokenizer).shape == (0, 7)


def test_lower_case_is_applied_by_the_tokenizer_and_by_embed_with_any_tokenizer(tmp_path):
    folder = changed(CASES[name := "older, in lower case"], tmp_path)
    own, cased = pk.models.load_tokenizer(folder), pk.models.load_tokenizer(MODEL)
    assert own.encode("The Été") == cased.encode("the été") != cased.encode("The Été")
    got = pk.models.embed(load(folder), TEXTS, tokenizer=cased)
    np.testing.assert_allclose(got, WANTED[name][0], atol=2e-5)


def test_tokens_past_the_length_are_refused_or_nan():
    model, row = load(MODEL), pk.models.load_tokenizer(MODEL).encode(TEXTS[0])
    tokens = np.array([row + [-1] * (15 - len(row)), [5] * 15])
    with pytest.raises(ValueError, match="text of 15, but the checkpoint's max_seq_length is 14"):
        pk.models.embed(model, tokens, tokens >= 0)
    short, long = jax.jit(pk.models.embed)(model, tokens, tokens >= 0)
    np.testing.assert_allclose(short, WANTED["as saved"][0, 0], atol=2e-5)
    assert np.isnan(long).all()


def test_lora_leaves_the_modules_alone():
    report = pk.nnx.add_lora(load(MODEL), 2, rngs=nnx.Rngs(0))
    assert {"sentence_modules.0.linear", "sentence_modules.3.residual"} <= report.left.keys()


def with_keys(name, **keys):
    return {name: lambda values: values | keys}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (older(("LSTM", "2_Dense")), "lists Transformer, Pooling, LSTM"),
        ({"modules.json": lambda x: [x[0] | {"type": "own.Transformer"}, *x[1:]]}, "own.Trans"),
        ({"2_Dense/model.safetensors": None}, "2_Dense/model.safetensors is missing"),
        (with_keys("2_Dense/config.json", activation_function="own.Tanh"), "activation_function"),
        (with_keys("2_Dense/config.json", module_input_name="token_embeddings"), "module_input"),
        (with_keys("2_Dense/config.json", in_features=20), "in_features must be 40"),
        (with_keys(FIRST, transformer_task="fill-mask"), "transformer_task"),
        (with_keys(FIRST, config_args={"num_hidden_layers": 1}), "config_args"),
        (with_keys(FIRST, processing_kwargs={"text": {"add_special_tokens": False}}), "add_spec"),
        (with_keys(OVERALL, model_type="SparseEncoder"), "SparseEncoder"),
        (with_keys(OVERALL, default_prompt_name="other"), "default_prompt_name"),
    ],
)
def test_what_embed_lacks_is_named_and_the_model_still_loads(changes, message, tmp_path):
    pk.models.save(load(changed(changes, tmp_path)), tmp_path / "saved")
    with pytest.raises(ValueError, match=message):
        pk.models.embed(model := load(tmp_path / "saved"), [[2, 3]])
    with pytest.raises(ValueError, match=f"losing its module 2_Dense.*{message}"):
        pk.models.export(model, tmp_path / "exported")


@pytest.mark.parametrize(
    ("modules", "message"), [({}, "must hold a list"), ([{"path": "../x"}], "a folder inside")]
)
def test_a_damaged_list_of_modules_is_refused(modules, message, tmp_path):
    with pytest.raises(ValueError, match=rf"modules\.json.* {message}"):
        load(changed({"modules.json": modules}, tmp_path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": TEXTS, "tokenizer": None}, "need tokenizer"),
        ({"texts": "one text"}, "a list of strings, got str"),
        ({"texts": ["a", None]}, r"texts\[1\] must be a string"),
        ({"texts": TEXTS, "mask": [1]}, "mask goes with tokens"),
        ({"texts": TEXTS, "prompt_name": "y"}, "one of query, document, x; got 'y'"),
        ({"tokens": [[2, 3]], "tokenizer": None}, "include_prompt"),
        ({}, "either tokens or texts"),
    ],
)
def test_a_bad_call_is_told_why(arguments, message, tmp_path):
    folder = changed(CASES["every mode without the prompt"], tmp_path)
    with pytest.raises(ValueError, match=message):
        pk.models.embed(load(folder), **{"tokenizer": pk.models.load_tokenizer(folder)} | arguments)
