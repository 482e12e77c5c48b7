"""What is particular to the encoders, to `embed` and to Whisper."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from models.checkpoints import (
    copy_of,
    edit_json,
    edit_tensors,
    expected,
    loaded,
    require_pretrained,
)
from models.test_families import arguments_in, logits_of

import portakern as pk
from portakern.models import _embed

PUBLISHED = Path(__file__).parent / "published"
TEXTS = expected("bert")["tokens"], expected("bert")["mask"]


def load(folder):
    return pk.models.load(folder, device="cpu")


def waves(*shape):
    return np.sin(np.arange(np.prod(shape)) ** 1.1).reshape(shape).astype(np.float32)


@pytest.mark.thorough
@pytest.mark.parametrize("file", sorted(path.stem for path in PUBLISHED.glob("*.npz")))
def test_a_published_model_matches_transformers(file):
    require_pretrained()
    model, wanted = load(file.replace("--", "/")), np.load(PUBLISHED / f"{file}.npz")
    arguments = arguments_in(wanted) or {"pixels": waves(1, 224, 224, 3)}
    if "greedy" in wanted:
        arguments["features"] = waves(1, 3000, 80)
        new = pk.models.generate(model, **arguments, max_new_tokens=wanted["greedy"].shape[1])
        np.testing.assert_array_equal(new, wanted["greedy"])
    if "embeddings" in wanted:
        embeddings = pk.models.embed(model, **arguments)
        np.testing.assert_allclose(embeddings, wanted["embeddings"], atol=1e-5)
    logits = logits_of(model, arguments)
    kept = logits[..., :: -(-logits.shape[-1] // 64)]
    np.testing.assert_allclose(kept, wanted["logits"], atol=1e-3)


@pytest.mark.parametrize(
    "embed", [pk.models.embed, jax.jit(pk.models.embed)], ids=["packed", "jit"]
)
def test_every_pooling_mode_matches_sentence_transformers(embed):
    assert len(_embed._packing(TEXTS[1] != 0)[0]) == 3
    embeddings = embed(loaded("bert"), *TEXTS)
    np.testing.assert_allclose(embeddings, expected("bert")["embeddings"], atol=1e-5)


def test_packing_changes_no_texts_embedding():
    rng, model = np.random.default_rng(0), loaded("roberta-words")
    tokens = rng.integers(0, 67, (40, 20))
    mask = (rng.random((40, 20)) < rng.random((40, 1))) & (np.arange(40) != 7)[:, None]
    assert len(_embed._packing(mask)[0]) < 30
    packed = pk.models.embed(model, tokens, mask)
    np.testing.assert_allclose(packed, jax.jit(pk.models.embed)(model, tokens, mask), atol=1e-5)
    assert not packed[7].any()


def test_older_pooling_files_are_read_and_none_gives_the_mean(tmp_path):
    folder, (tokens, mask) = copy_of("bert", tmp_path), TEXTS
    states = np.asarray(logits_of(loaded("bert"), {"tokens": tokens, "mask": mask}))
    mean = (states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))
    both = np.concatenate([states[np.arange(4), mask.argmax(1)], mean], 1)
    np.testing.assert_allclose(pk.models.embed(load(folder), *TEXTS), both, atol=1e-5)
    (folder / "modules.json").unlink()
    np.testing.assert_allclose(pk.models.embed(load(folder), *TEXTS), mean, atol=1e-5)


def test_a_bare_model_loads_without_its_pooler_and_under_a_heads_name(tmp_path):
    folder = copy_of("bert", tmp_path)
    edit_tensors(folder, lambda x: [x.pop(f"pooler.dense.{name}") for name in ("weight", "bias")])
    edit_json(folder / "config.json", architectures=["BertForMaskedLM"])
    pk.models.save(load(folder), tmp_path / "saved")
    embeddings = pk.models.embed(load(tmp_path / "saved"), *TEXTS)
    np.testing.assert_allclose(embeddings, expected("bert")["embeddings"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "must be one of absolute"),
        ("bert", {"is_decoder": True}, "is_decoder is not supported"),
        ("bert", {"architectures": ["BertForMultipleChoice"]}, "architectures must be"),
        ("bert", {"num_attention_heads": 3}, "must divide hidden_size"),
        ("bert-tags", {"architectures": ["BertForQuestionAnswering"]}, "lack tensor qa_outputs"),
        ("vit", {"patch_size": 99}, "no larger than image_size"),
        ("whisper", {"encoder_layers": 10**6}, "at most 256"),
    ],
)
def test_a_config_that_cannot_work_is_refused(name, changes, message, tmp_path):
    edit_json((folder := copy_of(name, tmp_path)) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        load(folder)


ONE = np.ones((1, 4), int)
SOUND = np.zeros((1, 18, 7), np.float32)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("bert", lambda m: m(np.ones((1, 24), int)), "only 23 positions"),
        ("roberta-words", lambda m: m(np.ones((1, 21), int)), "only 20 positions"),
        ("bert", lambda m: m(ONE, ONE[0]), "mask must have tokens' shape"),
        ("bert", lambda m: m(ONE, token_type_ids=3 * ONE), "token_type_ids must be from 0 to 2"),
        ("bert", lambda m: pk.models.generate(m, ONE, max_new_tokens=1), "must be a decoder"),
        ("llama", lambda m: pk.models.embed(m, ONE), "must be a text encoder"),
        ("llama", lambda m: m(ONE, features=SOUND), "features is for speech"),
        ("vit", lambda m: m(np.ones((1, 2, 9, 14))), r"\[batch, 9, 14, 2\], with the channels"),
        ("vit", lambda m: m(np.ones((1, 9, 14, 2), np.uint8)), "must be floats"),
        ("whisper", lambda m: m(ONE), r"features must be floats \[1, 18, 7\]"),
        ("whisper", lambda m: m(ONE, features=SOUND.mT), r"transpose\(0, 2, 1\)"),
        ("whisper", lambda m: m(ONE, features=SOUND * np.nan), "NaN"),
        ("whisper", lambda m: pk.models.Engine(m, cache_tokens=16).add([1]), r"floats \[18, 7\]"),
    ],
)
def test_a_bad_call_is_told_why(name, call, message):
    with pytest.raises(ValueError, match=message):
        call(loaded(name))
