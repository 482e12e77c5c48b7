"""`portakern generate --input`."""

import json
import signal
import subprocess
import sys

import pytest
from models.checkpoints import FIXTURES, loaded

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")

LLAMA = str(FIXTURES / "llama")
GOOD = [
    {"id": "é", "prompt": "héllo", "max_tokens": 5},
    {"messages": [{"role": "user", "content": "hi"}], "temperature": 1, "seed": 3},
]
TEXT = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in GOOD)


@pytest.fixture
def answer(command, tmp_path):
    def run(data, *options):
        (path := tmp_path / "requests.jsonl").write_bytes(data)
        options = "--max-tokens", "4", "--cache-tokens", "128", *options
        status, out, err = command("generate", "--model", LLAMA, "--input", str(path), *options)
        return status, sorted(map(json.loads, out.splitlines()), key=lambda x: x["line"]), err

    return run


def test_it_writes_what_the_library_generates(answer):
    status, (first, second), err = answer(TEXT.encode())
    tokenizer = pk.models.load_tokenizer(LLAMA)
    prompt = tokenizer.encode_chat("héllo")
    text = tokenizer.decode(pk.models.generate(loaded("llama"), [prompt], max_new_tokens=5)[0])
    counts = {"prompt_tokens": len(prompt), "new_tokens": 5}
    assert first == {"line": 1, "id": "é", **counts, "reason": "length", "text": text}
    assert (status, second["new_tokens"]) == (0, 4)
    assert "Answering: 2 of 2 requests" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same(answer, encoding):
    saved = (TEXT + " \n").replace("\n", "\r\n").encode(encoding)
    assert answer(saved)[:2] == answer(TEXT.rstrip().encode())[:2]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_with_keys_of_the_users_own_gives_the_same(answer, indent):
    own = [request | {"remarks": "mine", "prompt_id": 4, "topic": "a"} for request in GOOD]
    assert answer(json.dumps(own, indent=indent).encode())[:2] == answer(TEXT.encode())[:2]


def test_whole_numbers_may_have_a_point(answer):
    line = b'{"prompt": "hi", "temperature": 1, "max_tokens": 3#, "seed": 5#, "top_k": 9#}'
    status, results, _ = answer(line.replace(b"#", b".0"))
    assert (status, results) == (0, answer(line.replace(b"#", b""))[1])
    assert results[0]["new_tokens"] == 3


def test_a_bad_line_gives_an_error_and_the_rest_go_on(answer):
    bad = {
        b"{prompt}": "not valid JSON",
        b'"hi"': "must hold a JSON object",
        b'{"promt": "hi"}': "'promt' is not a key",
        b'{"prompt": "hi", "stop": ["a"]}': "'stop' is not a key",
        b'{"prompt": 3}': "prompt must be text",
        b'{"prompt": "hi", "messages": []}': "either a prompt or messages",
        b'{"prompt": "hi", "top_p": 7, "id": 1}': "top_p must be",
        b'{"prompt": "hi", "max_tokens": 2.5}': "max_tokens must be an integer",
        b'{"prompt": "hi", "max_tokens": 200}': "the engine's cache of 128",
        b'{"prompt": "caf\xe9"}': "not valid Unicode",
        b'{"prompt": "' + b"a" * 5_000_000 + b'"}': "the limit",
    }
    status, results, _ = answer(b"\n".join([*bad, TEXT.encode()]))
    assert (status, len(results)) == (1, len(bad) + 2)
    for result, message in zip(results, bad.values(), strict=False):
        assert message in result["error"]
    assert [x["text"] for x in results[-2:]] == [x["text"] for x in answer(TEXT.encode())[1]]


def test_a_prompt_and_a_file_exclude_each_other(command):
    assert command("generate", "hi", "--input", "-")[0] == command("generate")[0] == 2
    status, _, err = command("generate", "--model", LLAMA, "--input", "absent.jsonl")
    assert (status, err.count("\n")) == (1, 1)


def test_ctrl_c_leaves_whole_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "requests.jsonl").write_text('{"prompt": "hi", "max_tokens": 2}\n' * 10**5)
    arguments = [sys.executable, "-m", "portakern", "generate", "--model", LLAMA, "--input", path]
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        out = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        out += process.stdout.read()
    assert (process.returncode, out[-1]) == (130, "\n")
    assert all(json.loads(line)["new_tokens"] == 2 for line in out.splitlines())
