import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from device.support import install_backend, install_plugin_module, run_python
from huggingface_hub import constants
from models import gguf_files
from models.checkpoints import (
    FIXTURES,
    copy_of,
    edit_json,
    edit_tensors,
    loaded,
    relative_error,
    require_pretrained,
)

import portakern as pk

LLAMA = str(FIXTURES / "llama")


def assert_one_line(result, message):
    status, out, err = result
    assert status != 0
    assert (out, err.count("\n")) == ("", 1), err
    assert message in err


def test_the_default_model_answers(tmp_path, monkeypatch):
    require_pretrained()
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    command = [sys.executable, "-m", "portakern", "generate", "What is the capital of France?"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": constants.HF_HOME}
    done = subprocess.run(
        [*command, "--quantize=int4"], env=environment, capture_output=True, text=True
    )
    assert "Paris" in done.stdout, done.stderr
    for part in ("device: cpu:0", "inputs int8", "matmul=native", "attention=native", "tokens/s"):
        assert part in done.stderr
    assert list((tmp_path / "portakern").iterdir())


def test_it_prints_what_the_library_generates(command):
    tokenizer = pk.models.load_tokenizer(LLAMA)
    options = {"temperature": 0.9, "top_k": 50, "top_p": 0.95}
    prompt = [tokenizer.encode_chat("hi")]
    new = pk.models.generate(
        loaded("llama"), prompt, max_new_tokens=30, key=jax.random.key(5), **options
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    status, out, err = command(
        "generate", "hi", "--model", LLAMA, "--max-tokens=30", "--seed=5", "--device=cpu:2", *flags
    )
    assert (status, out) == (0, tokenizer.decode(new[0]) + "\n")
    assert re.search(r"device: cpu:2.*as stored, inputs float32.* tokens/s\nseed: 5\n", err, re.S)


def test_generated_escapes_stay_text(command, monkeypatch):
    tokens = pk.models.load_tokenizer(LLAMA).encode("a\x1b]0;b\x07\x9b2J\r\n\t日本語")
    monkeypatch.setattr("portakern.models._generate.in_step", lambda *_: np.array(tokens)[:, None])
    status, out, _ = command("generate", "hi", "--model", LLAMA)
    assert (status, out) == (0, "a\\x1b]0;b\\x07\\x9b2J\\r\n\t日本語\n")


def test_programs_that_a_full_disk_cut_short_are_compiled_and_kept_again(tmp_path):
    program = """
import jax, numpy as np, os, pathlib, sys, warnings
from portakern._cli.program_cache import keep_compiled_programs
warnings.showwarning = lambda message, *_: print(message)
keep_compiled_programs()
jax.jit(jax.numpy.sin)(np.ones(3))
(entry,) = pathlib.Path(os.environ["XDG_CACHE_HOME"]).glob("portakern/*-cache")
for kept in (0, 100):
    entry.write_bytes(entry.read_bytes()[:kept])
    jax.clear_caches()
    jax.jit(jax.numpy.sin)(np.ones(3))
    print(entry.stat().st_size > 100)
"""
    assert run_python("-c", program, XDG_CACHE_HOME=str(tmp_path)) == "True\nTrue\n"


def test_it_stops_at_the_end_of_the_context(command, tmp_path):
    folder = copy_of("llama", tmp_path)
    edit_json(folder / "config.json", max_position_embeddings=21)
    status, _, err = command(
        "generate", "hi", "--model", str(folder), "--quantize=int8", "--input-format=none"
    )
    assert status == 0
    assert re.search(r"weights int8, inputs float32.*20 prompt tokens.* 1 new", err, re.S)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "./missing"], "neither a folder nor a hub name"),
        (["--model", str(FIXTURES)], "has no config.json"),
        (["--model", str(FIXTURES / "qwen2")], "has no tokenizer.json"),
        (["--device", "nothing"], "cpu"),
        (["--quantize", "int9"], "int4"),
        (["--max-tokens", "0"], "--max-tokens"),
        (["--temperature", "nan"], "temperature"),
        (["--top-p", "2"], "top_p"),
        (["--input-format", "int4"], "--input-format"),
        ([], "context of 1024"),
    ],
)
def test_bad_input_gives_one_line(command, arguments, message):
    assert_one_line(command("generate", "x" * 1024, "--model", LLAMA, *arguments), message)


def test_it_runs_a_gguf_file(command):
    path = gguf_files.FOLDER / "qwen2.gguf"
    tokenizer = pk.models.load_tokenizer(path)
    model = pk.models.load(path, device="cpu", input_format="int8")
    new = pk.models.generate(model, [tokenizer.encode_chat("hi")], max_new_tokens=8)
    status, out, err = command("generate", "hi", "--model", str(path), "--max-tokens=8")
    assert (status, out) == (0, tokenizer.decode(new[0]) + "\n")
    assert re.search(r"Loading: .*weights int4, inputs int8.*matmul=native", err, re.S)


def cut(path):
    path.write_bytes(path.read_bytes()[:-10])


def with_a_token_beyond_the_vocabulary(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    plain = added[0] | {"special": False}
    more = [plain | {"id": 256 + len(added) + i, "content": c * 2} for i, c in enumerate("abch")]
    edit_json(folder / "tokenizer.json", added_tokens=added + more)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "neither model.safetensors"),
        (lambda f: cut(f / "model.safetensors"), "model.safetensors is cut short"),
        (lambda f: cut(f / "config.json"), "config.json is not valid JSON"),
        (lambda f: cut(f / "tokenizer.json"), "tokenizer.json is not a tokenizer"),
        (lambda f: edit_json(f / "config.json", intermediate_size=8), "the config implies"),
        (lambda f: edit_json(f / "config.json", model_type="mamba"), "'mamba'"),
        (lambda f: edit_json(f / "config.json", hidden_act="mish"), "hidden_act"),
        (with_a_token_beyond_the_vocabulary, "vocabulary has only 260"),
    ],
)
def test_a_bad_checkpoint_gives_one_line(command, damage, message, tmp_path):
    damage(folder := copy_of("llama", tmp_path))
    assert_one_line(command("generate", "hh", "--model", str(folder)), message)


def test_a_cut_gguf_file_gives_one_line(command, tmp_path):
    cut(path := gguf_files.rewritten("llama", tmp_path))
    assert_one_line(command("generate", "hi", "--model", str(path)), f"{path} is cut short")


def test_quantize_saves_what_load_makes_and_reports_each_layer(command, tmp_path):
    status, out, err = command("quantize", LLAMA, str(tmp_path), "--input-format=int8")
    assert status == 0
    assert re.search(r"Quantizing: (\d+) of \1 tensors", err)
    saved, wanted = pk.models.load(tmp_path, device="cpu"), loaded("llama", quantize="int4")
    for ours, theirs in zip(jax.tree.leaves(saved), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert saved.layers[1].mlp.down.input_format == "int8"
    assert pk.models.load_tokenizer(tmp_path).encode_chat("hi")[0] == 256

    rows = {name: cells for name, *cells in map(str.split, out.splitlines()[1:-2])}
    assert (len(rows), rows["model.embed_tokens"][0]) == (1 + 2 * 7, "int8")
    weight, original = (m.layers[1].mlp.down.kernel.get_value() for m in (saved, loaded("llama")))
    error = relative_error(weight.dequantize(), np.asarray(original, np.float64))
    bits = 8 * weight.nbytes / original.size
    cells = ["int4", f"{weight.nbytes:,}", f"{bits:.2f}", f"{error:.2%}"]
    assert rows["model.layers.1.mlp.down_proj"] == cells


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([LLAMA, "--format=int9"], "int4"),
        ([LLAMA, "--group-size=0"], "group_size"),
        ([LLAMA, "--format=nf4", "--zero-point=float"], "zero_point"),
        ([LLAMA, "--rotation=3"], "rotation"),
        ([LLAMA, "--dtype=int8"], "dtype"),
        ([str(gguf_files.FOLDER / "llama.gguf")], "already quantized"),
    ],
)
def test_quantize_refuses_in_one_line(command, arguments, message, tmp_path):
    assert_one_line(command("quantize", arguments[0], str(tmp_path / "q"), *arguments[1:]), message)
    assert not list(tmp_path.iterdir())


def test_quantize_keeps_its_source_and_names_a_weight_that_is_not_finite(command, tmp_path):
    folder, name = copy_of("llama", tmp_path), "model.embed_tokens.weight"
    assert_one_line(command("quantize", str(folder), str(folder)), "portakern did not write")
    edit_tensors(
        folder, lambda tensors: tensors.update({name: np.full_like(tensors[name], np.nan)})
    )
    result = command("quantize", str(folder), str(tmp_path / "q"))
    assert_one_line(result, f"model.safetensors: tensor {name} holds NaN")
    assert list(tmp_path.iterdir()) == [folder]


def test_info(command):
    status, text, _ = command("info")
    report = json.loads(command("info", "--json")[1])
    assert status == 0
    assert report["versions"]["jax"] == jax.__version__
    assert [device["name"] for device in report["devices"]] == [f"cpu:{i}" for i in range(4)]
    assert 0 < report["devices"][0]["memory"]["free"] <= report["devices"][0]["total_memory"]
    assert f"instruction set: {pk.device.DeviceInfo('cpu').kernel_isa}" in text
    kernels = {op: choice["kernel"] for op, choice in report["kernels"]["cpu"].items()}
    assert kernels.keys() == pk._dispatch.registry._ops.keys()
    assert kernels["matmul"] == kernels["dot_product_attention"] == "native"
    assert re.search(r"rope +xla", text)


def test_info_says_why_a_plugin_or_a_backend_is_missing(tmp_path):
    statement = "xla_bridge.register_plugin('broken', library_path='/no/such/plugin.so')"
    install_plugin_module(tmp_path, "broken", statement)
    install_backend(tmp_path, "vendor", "no_such_module:BACKEND")
    text = run_python("-m", "portakern", "info", path=tmp_path, JAX_PLATFORMS="")
    assert re.search(r"broken: not available.*plugin\.so", text)
    assert re.search(r"vendor: not available.*no_such_module", text)
