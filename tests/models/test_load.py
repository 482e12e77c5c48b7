import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models.checkpoints import (
    FAMILIES,
    FIXTURES,
    ODD_VALUES,
    REMOVE,
    SMOLLM,
    copy_of,
    edit_json,
    edit_tensors,
    expected,
    loaded,
    relative_error,
    require_pretrained,
)

import portakern as pk

EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def assert_matches(folder, family):
    model = pk.models.load(folder, device="cpu")
    assert model._config == loaded(family)._config
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (model, loaded(family))))


@pytest.mark.parametrize("kernel", ["native", "xla"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_loss_match_transformers(family, kernel):
    model, wanted = loaded(family), expected(family)
    with pk.use(kernel):
        run = jax.jit(lambda model, tokens: (model(tokens), model.loss(tokens)))
        logits, loss = run(model, wanted["tokens"])
        records = pk.explain(run, model, wanted["tokens"])
    assert logits.dtype == jnp.float32
    assert relative_error(logits, wanted["logits"]) < 1e-5
    assert loss == pytest.approx(wanted["loss"], rel=1e-5)
    assert {r.kernel for r in records if r.op not in ("rms_norm", "rope")} == {kernel}


def test_pretrained_logits_match_transformers():
    require_pretrained()
    wanted = np.load(FIXTURES / "smollm2.npz")
    tokens = pk.models.load_tokenizer(SMOLLM).encode_chat("What is the capital of France?")
    assert [tokens] == wanted["tokens"].tolist()
    logits = pk.models.load(SMOLLM, device="cpu")([tokens])
    assert relative_error(logits[..., ::61], wanted["logits"]) < 1e-4


def test_weights_stay_as_stored_unless_a_dtype_is_given():
    assert {leaf.dtype for leaf in jax.tree.leaves(loaded("qwen2"))} == {jnp.dtype("float16")}
    model, wanted = loaded("qwen2", dtype="bfloat16"), expected("qwen2")
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {jnp.dtype("bfloat16")}
    logits = jax.jit(model)(wanted["tokens"])
    assert logits.dtype == jnp.bfloat16
    assert relative_error(logits, wanted["logits"]) < 0.05


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_quantizing_while_loading_is_quantizing_afterwards(family, all_optimised):
    model, floats = loaded(family, quantize="int4", input_format="int8"), loaded(family)
    pairs = [
        (model.embed.embedding, floats.embed.embedding[...].T, "int8"),
        (model.layers[0].attention.key.kernel, floats.layers[0].attention.key.kernel[...], "int4"),
    ]
    if family == "qwen3_moe":
        pairs.append((model.head.kernel, floats.head.kernel[...], "int8"))
        pairs.append((model.layers[1].mlp.down, floats.layers[1].mlp.down[...], "int4"))
        assert model.layers[1].mlp.router.kernel.dtype == jnp.bfloat16
    for parameter, weight, format in pairs:
        assert parameter.get_value().format == format
        wanted = pk.quantize(weight, format).dequantize()
        np.testing.assert_array_equal(parameter.get_value().dequantize(), wanted)
    records = pk.explain(model, expected(family)["tokens"])
    assert {r.kernel for r in records if r.op not in ("rms_norm", "rope")} == {"native"}


def test_int8_logits_stay_close():
    wanted = expected("llama")
    logits = jax.jit(loaded("llama", quantize="int8", input_format="int8"))(wanted["tokens"])
    assert 1e-3 < relative_error(logits, wanted["logits"]) < 0.05


def test_loss_counts_only_the_masked_in_tokens():
    wanted = expected("llama")
    tokens, mask = wanted["tokens"], np.arange(20) >= np.array([[5], [17]])
    log_probabilities = np.asarray(jax.nn.log_softmax(wanted["logits"][:, :-1]))
    losses = -np.take_along_axis(log_probabilities, tokens[:, 1:, None], -1)[..., 0]
    assert loaded("llama").loss(tokens, mask) == pytest.approx(losses[mask[:, 1:]].mean(), rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral"])
def test_config_as_transformers_4_writes_it(family, tmp_path):
    path = copy_of(family, tmp_path) / "config.json"
    rope = json.loads(path.read_text())["rope_parameters"]
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    scaling = None if kind == "default" else {"type": kind, **rope}
    edit_json(
        path, rope_parameters=REMOVE, layer_types=REMOVE, rope_theta=theta, rope_scaling=scaling
    )
    assert pk.models.load(path.parent, device="cpu")._config == loaded(family)._config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding, tmp_path):
    folder = copy_of("llama", tmp_path)
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert_matches(str(folder), "llama")
    chat = pk.models.load_tokenizer(folder).encode_chat("é")
    assert chat == pk.models.load_tokenizer(FIXTURES / "llama").encode_chat("é")


def test_whole_numbers_may_have_a_point(tmp_path):
    folder = copy_of("llama", tmp_path)
    for path in folder.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text("utf-8"), parse_int=float)))
    assert pk.models.load(folder, device="cpu")._config == loaded("llama")._config


def test_a_tied_table_may_be_saved_as_the_head(tmp_path):
    folder = copy_of("llama", tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(EMBEDDING)}))
    assert_matches(folder, "llama")


def test_experts_may_be_saved_as_whole_stacks(tmp_path):
    def fuse(tensors):
        prefix = "model.layers.1.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{e}.{name}_proj.weight") for e in range(5)])
            for name in ("gate", "up", "down")
        )
        tensors[f"{prefix}.gate_up_proj"] = np.concatenate([gate, up], 1)
        tensors[f"{prefix}.down_proj"] = down

    folder = copy_of("qwen3_moe", tmp_path)
    edit_tensors(folder, fuse)
    assert_matches(folder, "qwen3_moe")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type must be one of .*llama, .*'mamba'.*docs/families.md"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "tanh"}, "hidden_act must be one of .*'tanh'"),
        ({"hidden_size": REMOVE}, "hidden_size .* it is missing"),
        ({"hidden_size": "48"}, "hidden_size must be a whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a number"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps must be a number"),
        ({"hidden_size": 48.5}, "hidden_size must be a whole number"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings must be true or false"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters .*'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling .*'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"intermediate_size": 80}, r"gate_proj.weight has shape \(72, 48\).* \(80, 48\)"),
        ({"vocab_size": 2**31 - 1}, f"{EMBEDDING} has shape"),
        ({"num_hidden_layers": 3}, "lack tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "holds tensor model.layers.1"),
        ({"mlp_bias": False}, "holds tensor model.layers.0.mlp.down_proj.bias"),
        ({"tie_word_embeddings": False}, "lack tensor lm_head.weight"),
    ],
)
def test_a_bad_config_is_named(changes, message, tmp_path):
    folder = copy_of("llama", tmp_path)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=f"{folder.name}.*{message}"):
        pk.models.load(folder, device="cpu")


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "model.safetensors.index.json",
        "model-00002-of-00004.safetensors",
    ],
)
@pytest.mark.parametrize("kept", [0, 0.02, 0.9])
def test_a_cut_file_is_named(name, kept, tmp_path):
    path = copy_of("mistral", tmp_path) / name
    data = path.read_bytes()
    path.write_bytes(data[: int(kept * len(data))])
    with pytest.raises(ValueError, match=name):
        pk.models.load(path.parent, device="cpu")


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "model-00003-of-00004.safetensors"]
)
def test_a_missing_file_is_named(name, tmp_path):
    folder = copy_of("mistral", tmp_path)
    (folder / name).unlink()
    (folder / "pytorch_model.bin").write_bytes(b"never read")
    with pytest.raises(FileNotFoundError, match=name):
        pk.models.load(folder, device="cpu")


@pytest.mark.parametrize("shard", ["../w.safetensors", "..\\w.safetensors", "C:\\w", None, 3])
def test_an_index_cannot_name_a_file_outside_its_folder(shard, tmp_path):
    folder = copy_of("llama", tmp_path)
    outside = (folder / "model.safetensors").rename(tmp_path / "w.safetensors")
    index = {"weight_map": {EMBEDDING: shard or str(outside)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="not a file inside the model's folder"):
        pk.models.load(folder, device="cpu")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"lack tensor {UP}"),
        (lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)}), f"{UP} is I8"),
        (lambda tensors: tensors[UP].put(7, np.nan), f"{UP} holds NaN"),
        (lambda tensors: tensors[UP].put(7, -np.inf), f"{UP} holds NaN or infinity"),
    ],
)
def test_a_bad_tensor_is_named(edit, message, tmp_path):
    folder = copy_of("llama", tmp_path)
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=message):
        pk.models.load(folder, device="cpu", quantize="int4")


@pytest.mark.parametrize("family", FAMILIES)
def test_an_odd_setting_gives_an_error_or_a_model(family, tmp_path):
    path, random = copy_of(family, tmp_path) / "config.json", np.random.default_rng(0)
    config, refused = json.loads(path.read_text()), 0
    for _ in range(60):
        changed = copy.deepcopy(config)
        section = changed["rope_parameters"] if random.random() < 0.3 else changed
        section[random.choice(list(section))] = ODD_VALUES[random.integers(len(ODD_VALUES))]
        path.write_text(json.dumps(changed))
        try:
            model = pk.models.load(path.parent, device="cpu")
        except ValueError as error:
            message = str(error)
        else:
            assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model))
            continue
        assert path.parent.name in message
        refused += 1
    assert refused > 20


def test_a_damaged_header_gives_an_error_or_the_same_model(tmp_path):
    path = copy_of("llama", tmp_path) / "model.safetensors"
    data, random = path.read_bytes(), np.random.default_rng(0)
    refused = 0
    for position in random.integers(0, 8 + int.from_bytes(data[:8], "little"), 100):
        path.write_bytes(data[:position] + bytes([random.integers(32, 127)]) + data[position + 1 :])
        try:
            model = pk.models.load(path.parent, device="cpu")
        except ValueError:
            refused += 1
        else:
            jax.tree.map(
                np.testing.assert_array_equal, *map(jax.tree.leaves, (model, loaded("llama")))
            )
    assert refused > 80


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("/no/such/folder", {}, "neither a folder nor a hub name"),
        (FIXTURES / "smollm2.npz", {}, "is a file"),
        (None, {}, "source must be"),
        (FIXTURES / "llama", {"quantize": "int9"}, "quantize must be one of .*int4"),
        (FIXTURES / "llama", {"input_format": "int4"}, "input_format must be"),
        (FIXTURES / "llama", {"dtype": "int8"}, "dtype must be"),
        (FIXTURES / "llama", {"device": "cpu:9"}, "cpu:9"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises((ValueError, OSError), match=message):
        pk.models.load(source, **{"device": "cpu", **options})


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 2], r"\[batch, length\]"),
        ([[0.5]], "integers"),
        ([[260]], "0 to 259"),
        ([[-1]], "got -1"),
    ],
)
def test_bad_tokens(tokens, message):
    with pytest.raises(ValueError, match=message):
        loaded("llama")(tokens)
