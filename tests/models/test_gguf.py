import functools
import json
import re
import struct
import tracemalloc

import gguf
import jax
import numpy as np
import pytest
from models.checkpoints import REMOVE, relative_error
from models.gguf_files import FOLDER, MODELS, TYPES, floats, reader, rewritten, stored

import portakern as pk

RECORDED = json.loads((FOLDER / "tokens.json").read_text())
UP = "blk.1.ffn_up.weight"


@functools.cache
def loaded(name):
    return pk.models.load(FOLDER / f"{name}.gguf", device="cpu")


def layer(name, path=FOLDER / "types.gguf", device="cpu"):
    return pk.models.load_gguf_weight(path, name, device=device)


def assert_same_model(model, wanted):
    assert model._config == wanted._config
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_refused(path, message):
    with pytest.raises(ValueError, match=message) as caught:
        pk.models.load(path, device="cpu")
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_has_its_writers_values(kind):
    data, number = stored("types")[kind]
    wanted, weight = gguf.dequantize(data, number).T, layer(kind)
    assert isinstance(weight, pk.QuantizedArray) == kind.startswith("Q")
    values = weight.dequantize() if kind.startswith("Q") else weight.astype(np.float32)
    if kind in ("Q4_1", "Q5_1", "Q4_K", "Q5_K"):
        # The offset is moved to the middle code, which rounds it once in float32.
        largest = np.abs(wanted).reshape(-1, 32, wanted.shape[1]).max(1).repeat(32, 0)
        assert (np.abs(values - wanted) <= 2.0**-21 * largest).all()
    else:
        np.testing.assert_array_equal(values, wanted)


@pytest.mark.parametrize("kind", TYPES[1:])
def test_each_type_runs_natively_at_its_own_width(kind):
    data, number = stored("types")[kind]
    weight, x = layer(kind), np.random.default_rng(0).normal(size=(3, 512)).astype(np.float32)
    wanted = x.astype(np.float64) @ gguf.dequantize(data, number).T
    assert relative_error(pk.matmul(x, weight, implementation="native"), wanted) < 1e-5
    if kind.startswith("Q"):
        assert weight.format == f"int{kind[1]}"


def test_a_layer_may_be_experts_or_a_vector_and_lands_on_its_device():
    path, tensors = FOLDER / "mixtral.gguf", stored("mixtral")
    experts = layer(name := "blk.0.ffn_down_exps.weight", path, "cpu:2")
    assert {d.id for leaf in jax.tree.leaves(experts) for d in leaf.devices()} == {2}
    np.testing.assert_allclose(experts.dequantize(), gguf.dequantize(*tensors[name]).mT, atol=1e-6)
    np.testing.assert_array_equal(layer(name := "output_norm.weight", path), tensors[name][0])


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_llama_cpp(name):
    recorded = np.load(FOLDER / "logits.npz")
    logits = jax.jit(lambda model: model(recorded[f"{name}.tokens"][None]))(loaded(name))
    assert relative_error(logits[0, -4:], recorded[f"{name}.logits"]) < 1e-4
    assert isinstance(loaded(name).layers[0].attention.key.kernel.get_value(), pk.QuantizedArray)


def test_a_split_file_loads_from_its_first_part(tmp_path):
    first = rewritten("llama", tmp_path, split_max_tensors=10)
    assert_same_model(pk.models.load(first, device="cpu"), loaded("llama"))
    last = max(tmp_path.iterdir())
    assert_refused(last, "Give the first")
    last.unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00003"):
        pk.models.load(first, device="cpu")


def test_another_alignment_and_no_suffix(tmp_path):
    path = rewritten("llama", tmp_path, {"general.alignment": 256}).rename(tmp_path / "blob")
    assert_same_model(pk.models.load(path, device="cpu"), loaded("llama"))


@pytest.mark.parametrize("name", RECORDED["tokens"])
def test_tokens_match_llama_cpp(name, tmp_path):
    path = FOLDER / "mixtral.gguf"
    if name != "spm":
        path = rewritten("llama", tmp_path, {"tokenizer.ggml.pre": name})
    tokenizer = pk.models.load_tokenizer(path)
    assert [tokenizer.encode(text) for text in RECORDED["texts"]] == RECORDED["tokens"][name]
    for text in RECORDED["texts"][:4]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_files_own_chat_template_and_stop_tokens():
    tokenizer = pk.models.load_tokenizer(FOLDER / "llama.gguf")
    words = tokenizer.encode("user: hi bot:", add_special_tokens=False)
    assert tokenizer.encode_chat("hi") == [1, *words]
    assert loaded("llama")._config.stop_tokens == (2, 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer.ggml.pre": "unheard-of"}, "pre must be one of.*unheard-of"),
        ({"tokenizer.ggml.model": "bert"}, "model must be one of.*bert"),
        ({"tokenizer.ggml.merges": REMOVE}, "merges must be an array of strings"),
        ({"tokenizer.ggml.model": REMOVE}, "has no tokenizer"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_named_and_the_model_still_loads(
    keys, message, tmp_path
):
    path = rewritten("llama", tmp_path, keys)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pk.models.load_tokenizer(path)
    assert_same_model(pk.models.load(path, device="cpu"), loaded("llama"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture must be one of.*mamba"),
        ({"llama.block_count": REMOVE}, "block_count must be.*missing"),
        ({"llama.block_count": 2**30}, "lacks tensor blk.2.attn_q.weight"),
        ({"llama.block_count": 1}, "holds tensor blk.1"),
        ({"llama.embedding_length": "wide"}, "embedding_length must be.*wide"),
        ({"llama.feed_forward_length": 2**30}, "blk.0.ffn_gate.weight has shape"),
        ({"llama.attention.head_count_kv": 3}, "must divide the 4 heads"),
        ({"llama.rope.dimension_count": 8}, "dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.final_logit_softcapping": 30.0}, "softcapping is not supported"),
    ],
)
def test_a_bad_key_is_named(keys, message, tmp_path):
    assert_refused(rewritten("llama", tmp_path, keys), message)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({UP: REMOVE}, UP),
        ({"blk.1.attn_k.bias": REMOVE}, "blk.1.attn_k.bias"),
        ({"output_norm.weight": REMOVE}, "output_norm.weight"),
        ({UP: floats(np.ones((64, 32)))}, rf"{UP} has shape \(64, 32\).*implies \(32, 64\)"),
        ({UP: (np.zeros((32, 36), np.uint8), gguf.GGMLQuantizationType.IQ4_NL)}, f"{UP} is IQ4_NL"),
        ({UP: (np.full((32, 36), 255, np.uint8), gguf.GGMLQuantizationType.Q4_0)}, f"{UP}.*finite"),
        ({"blk.0.ssm_a": floats([1])}, "blk.0.ssm_a, for which .* no place"),
        ({"rope_freqs.weight": floats([1, 5, 1, 5, 1, 5, 1, 5])}, "rope_freqs"),
    ],
)
def test_a_bad_tensor_is_named(tensors, message, tmp_path):
    assert_refused(rewritten("llama", tmp_path, tensors=tensors), message)


@pytest.mark.parametrize(
    ("after", "replacement", "message"),
    [
        (b"", b"GGML", "not a GGUF file"),
        (b"GGUF", struct.pack("<I", 4), "version 4"),
        (b"GGUF", struct.pack(">I", 3), "big-endian"),
        (b"GGUF", struct.pack("<IQ", 3, 2**40), "limit for each is 65536"),
        (b"general.architecture", struct.pack("<IQ", 8, 2**32), "architecture passes the end"),
        (b"ggml.tokens", struct.pack("<IIQ", 9, 8, 2**28), "tokens passes the end"),
        (b"ggml.token_type", struct.pack("<IIQ", 9, 5, 2**28), "token_type passes the end"),
        (UP.encode(), struct.pack("<I", 2**31), f"{UP} has 2147483648 dimensions"),
        (UP.encode(), struct.pack("<IQQ", 2, 2**15, 2**15), f"cut short.*{UP}"),
        (UP.encode(), struct.pack("<IQQ", 2, 63, 32), f"{UP}.*not whole blocks"),
        (UP.encode(), struct.pack("<IQQI", 2, 64, 32, 999), f"{UP} has type 999"),
        (UP.encode(), struct.pack("<IQQIQ", 2, 64, 32, 2, 0), f"{UP} is at offset 0"),
    ],
)
def test_a_header_is_checked_before_anything_is_allocated(after, replacement, message, tmp_path):
    data = bytearray((FOLDER / "llama.gguf").read_bytes())
    start = data.index(after) + len(after)
    data[start : start + len(replacement)] = replacement
    (path := tmp_path / "bad.gguf").write_bytes(data)
    loaded("llama")  # so that imports are not counted
    tracemalloc.start()
    try:
        assert_refused(path, message)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_cut_file_names_the_tensor(tmp_path):
    data, path = (FOLDER / "llama.gguf").read_bytes(), tmp_path / "cut.gguf"
    for tensor in reader("llama").tensors:
        path.write_bytes(data[: tensor.data_offset + tensor.n_bytes - 1])
        assert_refused(path, f"cut short.*{re.escape(tensor.name)}")
    for length in (0, 3, 10, 100, 5000):
        path.write_bytes(data[:length])
        assert_refused(path, "cut short|not a GGUF file")


def test_a_header_that_lost_a_tensor_does_not_shift_the_others(tmp_path):
    data = bytearray((FOLDER / "types.gguf").read_bytes())
    data[8] -= 1
    (path := tmp_path / "short.gguf").write_bytes(data)
    with pytest.raises(ValueError, match="belong to no tensor"):
        layer("F32", path)


def test_what_a_layer_cannot_be():
    with pytest.raises(ValueError, match=r"types\.gguf: tensor Q2_K is Q2_K; supported.*Q6_K"):
        layer("Q2_K")
    with pytest.raises(ValueError, match=r"no tensor Q8_1.*Q8_0"):
        layer("Q8_1")
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        layer("Q4_0", FOLDER / "absent.gguf")


def test_only_floats_are_quantized_while_loading(tmp_path):
    with pytest.raises(ValueError, match=r"token_embd\.weight is already quantized"):
        pk.models.load(FOLDER / "qwen2.gguf", device="cpu", quantize="int4")
    tensors = {name: floats(gguf.dequantize(*value)) for name, value in stored("qwen2").items()}
    path = rewritten("qwen2", tmp_path, tensors=tensors)
    weight = pk.models.load(path, device="cpu", quantize="int8").layers[1].mlp.up.kernel.get_value()
    assert relative_error(weight.dequantize(), tensors[UP][0].T) < 0.01
    tensors[UP][0][3, 5] = np.inf
    with pytest.raises(ValueError, match=rf"\.gguf: tensor {UP} holds NaN or infinity"):
        pk.models.load(rewritten("qwen2", tmp_path, tensors=tensors), device="cpu", quantize="int8")
