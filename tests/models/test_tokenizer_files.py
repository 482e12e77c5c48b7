"""Tokens, text and stop tokens, against those that Transformers and llama.cpp gave."""

import contextlib
import json

import pytest
from models import tokenizer_cases as cases
from models.checkpoints import copy_of

import portakern as pk
from portakern._checkpoints.gguf.container import open_container
from portakern._checkpoints.gguf.metadata import Metadata
from portakern._checkpoints.gguf.token_types import read_vocabulary
from portakern._checkpoints.tokenizer import files

pytestmark = pytest.mark.same_on_every_jax

ANSWERS = json.loads(cases.ANSWERS.read_text())


def and_as_saved(source, tmp_path):
    texts = {name: data.decode() for name, data in files.Kept.of(source).contents().items()}
    saved = cases.write_folder(tmp_path / "saved", texts)
    assert not any(path.is_dir() for path in saved.iterdir())
    (saved / "config.json").write_text('{"format": "portakern"}')
    return map(pk.models.load_tokenizer, (source, saved))


@pytest.mark.parametrize("name", cases.FOLDERS)
def test_side_files_give_transformers_tokens(name, tmp_path):
    folder = cases.write_folder(tmp_path / "source", cases.FOLDERS[name])
    for tokenizer in and_as_saved(folder, tmp_path):
        tokens = [tokenizer.encode(text) for text in cases.TEXTS]
        assert ANSWERS[name] == {
            "tokens": tokens,
            "literal": [tokenizer.encode(text, parse_special=False) for text in cases.TEXTS],
            "decoded": list(map(tokenizer.decode, tokens)),
            "chats": [tokenizer.encode_chat(m, **options) for m, options in cases.CONVERSATIONS],
        }


@pytest.mark.parametrize("name", cases.GGUFS)
def test_each_token_type_is_as_in_llama_cpp(name, tmp_path):
    path, texts = cases.write_gguf(tmp_path / "words.gguf", name), cases.gguf_texts(name)
    with contextlib.ExitStack() as opened:
        stops = read_vocabulary(Metadata(open_container(path, opened), "tokenizer.ggml")).stops
    for tokenizer in and_as_saved(path, tmp_path):
        assert ANSWERS[name] == {
            "tokens": [tokenizer.encode(text) for text in texts],
            "literal": [tokenizer.encode(text, parse_special=False) for text in texts],
            "decoded": [tokenizer.decode([token]) for token in range(len(texts))],
            "stops": sorted(stops),
        }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("special_tokens_map.json", "{", r"special_tokens_map\.json is not valid JSON"),
        ("special_tokens_map.json", '{"bos_token": {"text": "a"}}', "must be text, or have a"),
        ("added_tokens.json", '{"a": "b"}', r"added_tokens\.json: each token must have a whole"),
        ("tokenizer_config.json", '{"added_tokens_decoder": []}', "added_tokens_decoder must be"),
        ("tokenizer.json", "[" + "[]," * 4_000_000, "more than 8,000,000 items"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_side_file_is_named(name, text, message, tmp_path):
    (folder := copy_of("llama", tmp_path)).joinpath(name).write_text(text)
    with pytest.raises(ValueError, match=message):
        pk.models.load_tokenizer(folder)


def test_a_broken_link_is_not_an_absent_file(tmp_path):
    (template := copy_of("llama", tmp_path) / "chat_template.jinja").unlink()
    template.symlink_to("../../blobs/0123")
    with pytest.raises(FileNotFoundError, match=r"chat_template\.jinja is a link"):
        pk.models.load_tokenizer(template.parent)
