"""Configs and tensors that Transformers reads in a way of its own, and what goes wrong loudly."""

import json
import shutil
import struct
import tracemalloc

import jax
import numpy as np
import pytest
from models import gguf_files
from models.checkpoints import (
    REMOVE,
    copy_of,
    edit_json,
    edit_tensors,
    expected,
    loaded,
    read_tensors,
    relative_error,
)
from safetensors.numpy import save_file

import portakern as pk
from portakern.nnx import RMSNorm

pytestmark = pytest.mark.same_on_every_jax

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ORIGINAL = "original_max_position_embeddings"


def load(folder, **options):
    return pk.models.load(folder, device="cpu", **options)


def changed(family, tmp_path, changes, rope=()):
    path = copy_of(family, tmp_path) / "config.json"
    parameters = json.loads(path.read_text())["rope_parameters"] | dict(rope)
    edit_json(path, **{"rope_parameters": parameters, **changes})
    return path.parent


def assert_same(model, family):
    assert model._config == loaded(family)._config
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (model, loaded(family))))


# Transformers gives the fixture's own logits for each of these.
SAME_MODEL = [
    ("qwen3", {ORIGINAL: 256}, {ORIGINAL: 16}, None),
    ("qwen3", {}, {"factor": None}, None),
    ("qwen3", {}, {"attn_factor": 0.88, "finetuned": True}, "attn_factor, .*finetuned"),
    ("qwen2", {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
    ("qwen2", {}, {"factor": 4.0}, "rope_parameters.factor"),
    ("llama", {"attn_logit_softcapping": 1.0}, {}, "attn_logit_softcapping"),
    ("llama", {"architectures": ["LLaMAForCausalLM"], "is_causal": True}, {}, None),
    ("llama", {"sliding_window": 2, "max_window_layers": -1, "mlp_only_layers": "x"}, {}, None),
    ("mixtral", {"mlp_only_layers": [0], "moe_intermediate_size": 8}, {}, None),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("family", "changes", "rope", "warning"), SAME_MODEL)
def test_precedence_and_ignored_keys(family, changes, rope, warning, tmp_path):
    folder = changed(family, tmp_path, changes, rope)
    if warning is None:
        assert_same(load(folder), family)
    else:
        with pytest.warns(UserWarning, match=f"ignoring .*{warning}"):
            assert_same(load(folder), family)


def test_rope_scaling_takes_the_place_of_all_the_rope_parameters(tmp_path):
    scaling = {"type": "linear", "factor": 2}
    folder = changed("qwen2", tmp_path, {"rope_scaling": scaling}, {"rope_theta": 500})
    with pytest.warns(UserWarning, match=r"rope_parameters\.rope_theta"):
        config = load(folder)._config
    assert (config.rope["rope_theta"], config.context_length) == (10_000, 2048)


@pytest.mark.parametrize(("family", "first"), [("mixtral", 4), ("qwen3_moe", 4), ("qwen3", None)])
def test_layer_types_count_only_where_transformers_reads_them(family, first, tmp_path):
    changes = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
    model = load(changed(family, tmp_path, changes | {"use_sliding_window": True}))
    assert [layer.window for layer in model._config.layers] == [first, 4]


def test_llama_stops_at_token_2_unless_told_otherwise(tmp_path):
    folder = changed("llama", tmp_path, {"eos_token_id": REMOVE})
    (folder / "generation_config.json").unlink()
    assert load(folder)._config.stop_tokens == (2,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_causal": False}, "is_causal must be true"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "each type of layer"),
        ({"architectures": ["OwnModel"], "auto_map": {"AutoModel": "own.OwnModel"}}, "OwnModel"),
        ({"transformers_weights": "../model.safetensors"}, "not a file inside"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(changed("llama", tmp_path, changes))


def test_the_config_may_name_the_weights(tmp_path):
    folder = changed("llama", tmp_path, {"transformers_weights": "other.safetensors"})
    shutil.copy(folder / "model.safetensors", folder / "other.safetensors")
    edit_tensors(folder, lambda tensors: tensors.update({EMBEDDING: -tensors[EMBEDDING]}))
    assert_same(load(folder), "llama")


def renamed(rename):
    return lambda tensors: tensors.update({rename(key): tensors.pop(key) for key in list(tensors)})


@pytest.mark.parametrize(
    "edit",
    [
        renamed(lambda name: name.removeprefix("model.")),
        renamed(lambda name: f"model.{name}"),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].astype(np.float32)}),
        lambda tensors: tensors.update({"model.norm.bias": np.zeros(48, np.float16)}),
    ],
    ids=["no prefix", "two prefixes", "an equal head", "an idle bias"],
)
def test_tensors_that_change_nothing(edit, tmp_path):
    edit_tensors(folder := copy_of("llama", tmp_path), edit)
    assert_same(load(folder), "llama")


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.norm.bias", "has no place"), ("norm.weight", "takes the place of")],
)
def test_no_tensor_is_dropped_in_silence(name, message, tmp_path):
    folder = copy_of("llama", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({name: np.eye(48, dtype=np.float32)[9]}))
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_stored_head_that_differs_is_used_and_saved(tmp_path):
    folder, wanted = copy_of("llama", tmp_path), expected("llama")
    edit_tensors(folder, lambda tensors: tensors.update({HEAD: -tensors[EMBEDDING]}))
    pk.models.save(load(folder), tmp_path / "saved")
    logits = jax.jit(load(tmp_path / "saved"))(wanted["tokens"])
    assert relative_error(logits, -wanted["logits"]) < 1e-5


def test_a_tensor_that_the_index_leaves_out_is_read(tmp_path):
    folder = copy_of("llama", tmp_path)
    save_file(read_tensors(folder), folder / "shard.safetensors")
    (folder / "model.safetensors").unlink()
    index = {"weight_map": {EMBEDDING: "shard.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same(load(folder), "llama")


def test_layers_that_the_file_lacks_are_never_built(tmp_path, monkeypatch):
    built, build = [], RMSNorm.__init__
    monkeypatch.setattr(RMSNorm, "__init__", lambda *a, **k: built.append(build(*a, **k)))
    with pytest.raises(ValueError, match=r"lack tensor model\.layers\.2\."):
        load(changed("llama", tmp_path, {"num_hidden_layers": 4096}))
    assert 0 < len(built) < 10


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_too_many_items_are_refused_before_they_are_parsed(name, tmp_path):
    text = b'{"a": [' + b"[]," * 1_000_000 + b"[]]}"
    length = struct.pack("<Q", len(text)) if name == "model.safetensors" else b""
    (folder := copy_of("llama", tmp_path)).joinpath(name).write_bytes(length + text)
    tracemalloc.start()
    with pytest.raises(ValueError, match=f"{name}.* more than 1,000,000 items"):
        load(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(text)


def test_too_many_strings_in_a_gguf_header_are_refused(tmp_path):
    key, count = b"tokenizer.ggml.tokens", 1_500_001
    header = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, len(key)) + key
    (path := tmp_path / "a.gguf").write_bytes(
        header + struct.pack("<IIQ", 9, 8, count) + bytes(8 * count)
    )
    with pytest.raises(ValueError, match="limit of 1,500,000 strings"):
        load(path)


def test_a_gguf_stops_at_an_end_token_of_any_type(tmp_path):
    kinds = gguf_files.reader("llama").fields["tokenizer.ggml.token_type"].contents()
    path = gguf_files.rewritten(
        "llama", tmp_path, {"tokenizer.ggml.token_type": [*kinds[:3], 1, *kinds[4:]]}
    )
    assert load(path)._config.stop_tokens == (2, 3)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_model_keeps_its_tokenizer_when_its_source_is_gone(is_gguf, tmp_path):
    (parent := tmp_path / "sources").mkdir()
    source = gguf_files.rewritten("llama", parent) if is_gguf else copy_of("llama", parent)
    model, wanted = load(source), pk.models.load_tokenizer(source).encode_chat("hi")
    assert jax.tree.structure(model) == jax.tree.structure(load(source))
    pk.models.save(model, tmp_path / "saved")
    shutil.rmtree(parent)
    pk.models.save(jax.tree.map(lambda leaf: leaf, model), tmp_path / "saved")
    assert pk.models.load_tokenizer(tmp_path / "saved").encode_chat("hi") == wanted


@pytest.mark.parametrize("input_format", [None, "int8"])
def test_a_nan_weight_stops_generation_and_is_named(input_format, tmp_path):
    folder, name = copy_of("llama", tmp_path), "model.layers.1.mlp.gate_proj.weight"
    edit_tensors(folder, lambda tensors: tensors[name].put(7, np.nan))
    model = load(folder, input_format=input_format)
    with pytest.raises(
        ValueError, match=r"token 0 of row 0 .* weight layers\.1\.mlp\.gate\.kernel"
    ):
        pk.models.generate(model, [[5, 6]], max_new_tokens=3)


def test_nan_that_comes_later_stops_a_stream_after_the_sound_tokens(tmp_path):
    folder, wanted = copy_of("qwen3_moe", tmp_path), expected("qwen3_moe")
    prompt, greedy = wanted["tokens"][:1], wanted["greedy"][0].tolist()
    last = next(i for i in range(2, 8) if greedy[i] not in [*prompt[0], *greedy[:i]])
    edit_tensors(folder, lambda tensors: tensors[EMBEDDING][greedy[last]].fill(np.nan))
    steps = pk.models.stream(load(folder), prompt, max_new_tokens=9, stop_tokens=())
    assert [int(next(steps)[0]) for _ in range(last + 1)] == greedy[: last + 1]
    with pytest.raises(ValueError, match=f"new token {last + 1} of row 0"):
        next(steps)
