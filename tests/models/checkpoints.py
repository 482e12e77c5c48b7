"""The tiny checkpoints that the make_*.py scripts wrote, and ways to alter a copy of one."""

import contextlib
import functools
import json
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import portakern as pk
from portakern._checkpoints.safetensors import open_file

FIXTURES = Path(__file__).parent / "fixtures"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe")
QUANTIZED = Path(__file__).parent / "quantized"
# Each folder there, with the format of its down projection.
IMPORTED = {
    **dict.fromkeys(("awq", "gptq_4bit", "gptq_act_order", "ct_int4_zero_points"), "int4"),
    **dict.fromkeys(("fp8_block", "ct_fp8_block", "ct_fp8_channel", "modelopt_fp8"), "fp8_e4m3"),
    **dict.fromkeys(("fp8_edge_blocks", "fp8_tensor"), "fp8_e4m3"),
    "fp8_experts": "mxfp8",
    **dict.fromkeys(("ct_mxfp4", "mxfp4_experts"), "mxfp4"),
    **dict.fromkeys(("ct_nvfp4", "modelopt_nvfp4"), "nvfp4"),
    **dict.fromkeys(("gptq_3bit", "ct_mixed"), "int3"),
    **dict.fromkeys(("ct_int8", "gptq_mixed"), "int8"),
    "gptq_v2_2bit": "int2",
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REMOVE = object()
ODD_VALUES = (None, True, -1, 0, 3, 2**31 - 1, 10**400, 0.5, 1e308, "", "x", [], [0, 1], {"a": 1})


def folder_of(name):
    return (QUANTIZED if name in IMPORTED else FIXTURES) / name


def config_of(name):
    return json.loads((folder_of(name) / "config.json").read_text())["quantization_config"]


@functools.cache
def loaded(family, **options):
    return pk.models.load(folder_of(family), device="cpu", **options)


def expected(family):
    return dict(np.load(folder_of(family) / "expected.npz"))


def relative_error(got, wanted):
    return np.linalg.norm(np.asarray(got, np.float64) - wanted) / np.linalg.norm(wanted)


def random_adapters(family, parent):
    """Three folders, whose ranks and layers differ."""
    for rank, include in enumerate((None, "*.mlp.*", ["*.query", "*.out"]), 2):
        model = pk.models.load(folder_of(family), device="cpu")
        pk.nnx.add_lora(model, rank, rngs=nnx.Rngs(rank), include=include)
        for _, layer in nnx.iter_graph(model):
            if hasattr(layer, "lora_b"):
                values = np.random.default_rng(rank).normal(size=layer.lora_b.shape)
                layer.lora_b.set_value(jnp.float32(values))
        pk.models.export(model, folder := parent / f"rank{rank}")
        yield folder


def copy_of(family, parent):
    return Path(shutil.copytree(folder_of(family), parent / "modèle d'été"))


def edit_json(path, **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: v for key, v in values.items() if v is not REMOVE}))


def read_tensors(folder):
    """The safetensors package cannot give NumPy the 8-bit floats."""
    with contextlib.ExitStack() as files:
        return {k: v.read() for k, v in open_file(folder / "model.safetensors", files).items()}


def edit_tensors(folder, edit):
    tensors = read_tensors(folder)
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


@functools.cache
def require_pretrained():
    """Skips a test that needs the hub when it cannot be reached, but never in CI."""
    from huggingface_hub import hf_hub_download

    try:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            hf_hub_download(SMOLLM, name)
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{SMOLLM} could not be downloaded ({type(error).__name__}); is this offline?")
