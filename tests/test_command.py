import json
import os
import re
import subprocess
import sys

import jax
import pytest
from device.support import install_backend, install_plugin_module, run_python
from huggingface_hub import constants
from models.checkpoints import FIXTURES, copy_of, edit_json, loaded, require_pretrained

import portakern as pk
from portakern._cli import generate, main

LLAMA = str(FIXTURES / "llama")


@pytest.fixture
def command(capsys, monkeypatch):
    # In this process it would turn on the persistent cache for every later test.
    monkeypatch.setattr(generate, "_keep_compiled_programs", lambda: None)

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_the_default_model_answers(tmp_path):
    require_pretrained()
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
        (["--model", LLAMA], "context of 1024"),
    ],
)
def test_bad_input_gives_one_line(command, arguments, message):
    status, out, err = command("generate", "x" * 1024, *arguments)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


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
