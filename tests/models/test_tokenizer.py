import numpy as np
import pytest
from models.checkpoints import FIXTURES, copy_of, edit_json

import portakern as pk

pytestmark = pytest.mark.same_on_every_jax

START, END = 256, 257


def with_template(tmp_path, template):
    folder = copy_of("llama", tmp_path)
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return pk.models.load_tokenizer(folder)


def test_text_survives_a_round_trip():
    tokenizer = pk.models.load_tokenizer(FIXTURES / "llama")
    tokens = tokenizer.encode("naïve 猫")
    assert len(tokens) == len("naïve 猫".encode())
    assert tokenizer.decode(np.array([*tokens, END, -1])) == "naïve 猫"


def test_the_chat_template_is_applied():
    tokenizer = pk.models.load_tokenizer(FIXTURES / "llama")
    wanted = [START, *tokenizer.encode("user: hi"), END, *tokenizer.encode("assistant:")]
    assert tokenizer.encode_chat("hi") == wanted
    assert tokenizer.encode_chat([{"role": "user", "content": "hi"}]) == wanted


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (None, "é"),
        ("{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}", '"é"'),
        ([{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}], "b"),
    ],
)
def test_templates_in_the_tokenizer_config(template, text, tmp_path):
    tokenizer = with_template(tmp_path, template)
    assert tokenizer.decode(tokenizer.encode_chat("é")) == text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ raise_exception('no users') }}", "no users"),
        ("{% for %}", "chat template failed"),
    ],
)
def test_a_template_is_sandboxed_and_fails_clearly(template, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        with_template(tmp_path, template).encode_chat("hi")


def test_a_missing_or_cut_tokenizer_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json"):
        pk.models.load_tokenizer(FIXTURES / "qwen2")
    path = copy_of("llama", tmp_path) / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a tokenizer"):
        pk.models.load_tokenizer(path.parent)
