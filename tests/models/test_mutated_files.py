"""Seeded damage to GGUF files and saved models: an error that names the file, or a right load."""

import collections
import json
import random
import shutil
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from models.gguf_files import FOLDER, TYPES, reader, stored

import portakern as pk

pytestmark = pytest.mark.same_on_every_jax

VERSION_1 = Path(__file__).parent / "saved" / "version_1"
EXTREMES = (0, 1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1)
JSON_VALUES = (None, True, -1, 0, 1, 7, 0.5, 2**31 - 1, 10**400, float("nan"), "", [], [[]], {})
ROUNDS = [range(60), pytest.param(range(60, 500), marks=pytest.mark.thorough)]
rounds = pytest.mark.parametrize("seeds", ROUNDS, ids=["few", "many"])


def mutated(data, places, seed):
    """One bit flipped, a number overwritten, bytes dropped or added, or the end cut off."""
    draw, data = random.Random(seed), bytearray(data)
    at, kind = draw.choice(places), draw.randrange(8)
    if kind < 4:
        data[at] ^= 1 << draw.randrange(8)
    elif kind < 6:
        size = draw.choice((4, 8))
        data[at : at + size] = draw.choice(EXTREMES).to_bytes(8, "little")[:size]
    elif kind < 7:
        data[at : at + draw.randrange(9)] = draw.randbytes(draw.randrange(9))
    else:
        del data[draw.randrange(len(data)) :]
    return bytes(data)


def survey(path, contents, read, check, named=None):
    """Both outcomes must occur, or the damage would be testing little."""
    outcomes = collections.Counter()
    for seed, data in contents:
        path.write_bytes(data)
        try:
            try:
                result = read()
            except (ValueError, OSError) as error:
                outcomes["named" if str(named or path) in str(error) else repr(error)] += 1
            else:
                check(result)
                outcomes["loaded"] += 1
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
    assert outcomes.keys() == {"named", "loaded"}


def has_the_weights_of(wanted):
    """A changed setting, such as epsilon, is right to load, but the model must then trace."""

    def check(model):
        for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(wanted), strict=True):
            assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
        if model._config != wanted._config:
            assert jax.eval_shape(lambda m: m(np.zeros((1, 2), int)), model).shape[:2] == (1, 2)

    return check


def header_of(name, in_vocabulary):
    """Where the vocabulary is, or the rest of the header."""
    fields = reader(name).fields
    start, end = (fields[f"tokenizer.ggml.{key}"].offset for key in ("tokens", "bos_token_id"))
    if in_vocabulary:
        start = fields["tokenizer.ggml.model"].offset
        return range(start, reader(name).tensors[0].field.offset)
    return [*range(start), *range(end, reader(name).data_offset)]


@rounds
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_gguf_model(name, seeds, tmp_path):
    source, path, places = FOLDER / f"{name}.gguf", tmp_path / "m.gguf", header_of(name, False)
    contents = ((seed, mutated(source.read_bytes(), places, seed)) for seed in seeds)
    check = has_the_weights_of(pk.models.load(source, device="cpu"))
    survey(path, contents, lambda: pk.models.load(path, device="cpu"), check)


@rounds
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_gguf_tokenizer(name, seeds, tmp_path):
    def check(tokenizer):
        tokens = tokenizer.encode("Hello world, naïve 猫<s>")
        assert 0 <= min(tokens) <= max(tokens) < 400
        assert isinstance(tokenizer.decode(range(400)), str)

    data, path = (FOLDER / f"{name}.gguf").read_bytes(), tmp_path / "m.gguf"
    contents = ((seed, mutated(data, header_of(name, True), seed)) for seed in seeds)
    survey(path, contents, lambda: pk.models.load_tokenizer(path), check)


@pytest.mark.parametrize("kind", TYPES[3:])
def test_random_blocks_have_the_values_that_gguf_gives(kind, tmp_path):
    tensor = next(tensor for tensor in reader("types").tensors if tensor.name == kind)
    (original, number), path = stored("types")[kind], tmp_path / "m.gguf"
    blocks = np.random.default_rng(0).integers(0, 256, original.shape, np.uint8)
    # A float16 whose exponent is not all ones is finite.
    halves = {"Q6_K": [209]}.get(kind, [1] if kind.endswith("0") else [1, 3])
    blocks.reshape(-1, gguf.GGML_QUANT_SIZES[number][1])[:, halves] &= 0b1011_1111
    data = bytearray((FOLDER / "types.gguf").read_bytes())
    data[tensor.data_offset : tensor.data_offset + blocks.size] = blocks.tobytes()
    path.write_bytes(data)
    wanted = gguf.dequantize(blocks, number)
    values = np.asarray(pk.models.load_gguf_weight(path, kind, device="cpu").dequantize()).T
    assert (np.abs(values - wanted) <= 2.0**-21 * np.abs(wanted).max(1, keepdims=True)).all()


def survey_saved(name, contents, tmp_path):
    folder = Path(shutil.copytree(VERSION_1, tmp_path / "saved"))
    check = has_the_weights_of(pk.models.load(VERSION_1, device="cpu"))
    survey(folder / name, contents, lambda: pk.models.load(folder, device="cpu"), check, folder)


@rounds
def test_a_saved_models_tensors(seeds, tmp_path):
    data = (VERSION_1 / "model.safetensors").read_bytes()
    header = range(8 + int.from_bytes(data[:8], "little"))
    contents = [(s, mutated(data, header if s % 2 else range(len(data)), s)) for s in seeds]
    # Every byte of this file is checked, so only the file itself loads.
    survey_saved("model.safetensors", [(None, data), *contents], tmp_path)


def with_one_value_changed(text, seed):
    draw, root = random.Random(seed), json.loads(text)
    node = root[draw.choice(("model", "weights"))] if seed % 8 else root
    while True:
        key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or draw.random() < 0.2:
            break
        node = node[key]
    if draw.random() < 0.1:
        del node[key]
    else:
        node[key] = draw.choice(JSON_VALUES)
    return json.dumps(root).encode()


@rounds
def test_a_saved_models_config(seeds, tmp_path):
    text = (VERSION_1 / "config.json").read_text()
    survey_saved("config.json", ((s, with_one_value_changed(text, s)) for s in seeds), tmp_path)
