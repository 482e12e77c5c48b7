"""The tiny checkpoints that make_fixtures.py wrote, and ways to alter a copy of one."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import portakern as pk

FIXTURES = Path(__file__).parent / "fixtures"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
REMOVE = object()


@functools.cache
def loaded(family, **options):
    return pk.models.load(FIXTURES / family, device="cpu", **options)


def expected(family):
    return dict(np.load(FIXTURES / family / "expected.npz"))


def relative_error(got, wanted):
    return np.linalg.norm(np.asarray(got, np.float64) - wanted) / np.linalg.norm(wanted)


def copy_of(family, parent):
    return Path(shutil.copytree(FIXTURES / family, parent / "modèle d'été"))


def edit_json(path, **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: v for key, v in values.items() if v is not REMOVE}))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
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
