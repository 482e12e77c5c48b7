"""The server on loopback, driven by OpenAI's own client."""

import contextlib
import gc
import http.client
import json
import math
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jsonschema
import numpy as np
import openai
import pytest
from models.checkpoints import FIXTURES, copy_of, edit_json, loaded, random_adapters
from models.test_requests import SCHEMA, log_probabilities

import portakern as pk
from portakern import _server
from portakern._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # /v1/completions
HELLO = [{"role": "user", "content": "Hello"}]
CACHE = 2048


@contextlib.contextmanager
def running(served, api_key=None):
    with _server.bound("127.0.0.1", 0, api_key) as listener:
        listener.listen()
        server, port = _server.server_for(served, api_key), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_of(f"http://127.0.0.1:{port}/v1", api_key or "none") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_of(url, api_key):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, http_client=direct)


def served_of(model, adapters=()):
    engine = pk.models.Engine(model, cache_tokens=CACHE, max_requests=4, step_tokens=4)
    for folder in adapters:
        engine.add_adapter(folder.name, folder)
    return _server.Served("tiny", model, TOKENIZER, engine, [folder.name for folder in adapters])


TOKENIZER = pk.models.load_tokenizer(FIXTURES / "llama")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    adapters = list(random_adapters("llama", tmp_path_factory.mktemp("adapters")))
    with running(served_of(loaded("llama"), adapters)) as client:
        yield client


def raw(client, method, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port)) as link:
        link.request(method, path, body, {k.replace("_", "-"): x for k, x in headers.items()})
        response = link.getresponse()
        return response.status, response.read().decode()


def metric(client, name):
    return float(re.search(rf"^portakern_{name} (\S+)", raw(client, "GET", "/metrics")[1], re.M)[1])


def wait_until_idle(client):
    for _ in range(3000):
        if (metric(client, "open_sequences"), metric(client, "free_cache_tokens")) == (0, CACHE):
            return
        time.sleep(0.01)
    pytest.fail("Some request still holds pages.")


def chat(client, **options):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": HELLO, "max_tokens": 12} | options
    )


def complete(client, **options):
    return client.completions.create(**{"model": "tiny", "prompt": "Once"} | options)


def greedy(tokens, count):
    new = pk.models.generate(loaded("llama"), [tokens], max_new_tokens=count)
    return TOKENIZER.decode(new[0])


def test_models_health_and_metrics(client):
    assert [model.id for model in client.models.list()] == ["tiny", "rank2", "rank3", "rank4"]
    assert client.models.retrieve("rank2").id == "rank2"
    assert raw(client, "GET", "/health") == (200, '{"status":"ok"}')
    complete(client, max_tokens=1)
    before = metric(client, 'tokens_total{kind="completion"}')
    complete(client, max_tokens=5)
    assert metric(client, 'tokens_total{kind="completion"}') == before + 5


def test_a_chat_is_the_models_greedy_answer_whole_streamed_and_in_parts(client):
    prompt, answer = TOKENIZER.encode_chat(HELLO), chat(client)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (greedy(prompt, 12), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 12)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    *chunks, last = chat(
        client, messages=parts, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert last.usage == answer.usage
    assert chat(client, model="rank2").choices[0].message.content != choice.message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_may_span_tokens(client, stream):
    options = {"extra_body": {"regex": "abcabd xyz"}, "stop": ["abd", "zz"], "stream": stream}
    answer = complete(client, **options)
    choices = [each.choices[0] for each in (answer if stream else [answer])]
    assert ("".join(x.text for x in choices), choices[-1].finish_reason) == ("abc", "stop")


def test_choices_differ_and_follow_the_seed(client):
    def texts(**options):
        return [x.text for x in complete(client, temperature=1, **options).choices]

    three = texts(n=3, seed=7)
    assert len(set(three)) == 3
    assert texts(n=3, seed=7) == three != texts(n=3, seed=8)
    assert texts(n=3) != texts(n=3)
    assert texts(prompt=["Twice", "Once"], seed=7)[1] == three[0]


def test_echo_scores_a_batch_of_prompts_as_an_evaluation_needs(client):
    prompts = [[5, 9, 200, 31, 7], [70, 71]]
    answer = complete(client, prompt=prompts, echo=True, logprobs=2, max_tokens=1, temperature=0)
    for tokens, choice in zip(prompts, answer.choices, strict=True):
        first, *scores, _ = choice.logprobs.token_logprobs
        wanted = log_probabilities(loaded("llama"), tokens)
        assert first is None
        np.testing.assert_allclose(scores, wanted[np.arange(len(scores)), tokens[1:]], atol=1e-4)
        tops = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        np.testing.assert_allclose(tops, wanted.max(1), atol=1e-4)
    only = complete(client, echo=True, max_tokens=0)
    assert (only.choices[0].text, only.usage.completion_tokens) == ("Once", 0)


def test_a_chats_log_probabilities_spell_its_bytes(client):
    options = {"logprobs": True, "top_logprobs": 3, "extra_body": {"regex": "é日"}}
    content = chat(client, **options).choices[0].logprobs.content
    assert bytes(byte for each in content for byte in each.bytes).decode() == "é日"
    assert all(len(x.top_logprobs) == 3 and math.exp(x.logprob) < 1 for x in content)


def test_a_response_format_holds(client):
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    answer = chat(client, response_format=wanted, n=4, temperature=1, max_tokens=None)
    for choice in answer.choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
        assert choice.finish_reason == "stop"


NESTED = {"$defs": {"person": SCHEMA}, "properties": {"who": {"$ref": "#/$defs/person"}}}
NESTED |= {"required": ["who"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "greet", "parameters": NESTED}},
    {"type": "function", "function": {"name": "wave"}},
]


def test_a_forced_tool_is_called_and_its_result_can_be_sent_back(client):
    options = {"tools": TOOLS, "max_tokens": None}
    named = {"type": "function", "function": {"name": "greet"}}
    (choice,) = chat(client, tool_choice=named, **options).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("greet", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), NESTED)
    *_, last = chat(client, tool_choice=named, stream=True, **options)
    assert last.choices[0].delta.tool_calls[0].function.arguments == call.function.arguments
    many = chat(client, tool_choice="required", n=16, temperature=9, seed=0, **options).choices
    assert {x.message.tool_calls[0].function.name for x in many} == {"greet", "wave"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    later = chat(client, messages=[*HELLO, choice.message, result], tools=TOOLS, tool_choice="none")
    assert later.usage.completion_tokens == 12


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a"}}]}]
BAD = [
    ({"reasoning_effort": "low"}, 400, "reasoning_effort: it is not supported"),
    ({"store": True}, 400, "store"),
    ({"tools": TOOLS}, 400, 'tool_choice "auto"'),
    ({"tool_choice": "required"}, 400, "among the tools"),
    ({"messages": IMAGE}, 400, "messages.0.content.0.type"),
    ({"messages": []}, 400, "messages"),
    ({"model": str(FIXTURES / "qwen2")}, 404, "There is no model"),
    ({"max_tokens": 10**6}, 400, "context of 1024"),
    ({"temperature": -1}, 400, "temperature"),
    ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
    ({"n": 10**9}, 400, "256 sequences"),
    ({"stop": [""]}, 400, "stop"),
    ({"extra_body": {"regex": "a" * 70_000}}, 400, "the limit is 65536"),
    ({"extra_body": {"regex": "("}}, 400, "regex"),
    ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
]


@pytest.mark.parametrize(("options", "status", "message"), BAD, ids=[row[2] for row in BAD])
def test_what_cannot_be_honoured_is_refused_by_name(client, options, status, message):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, **options)
    assert caught.value.status_code == status
    assert message in caught.value.body["message"]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("completions", b"{", {}, 400),
        ("completions", b"[" * 100_000, {}, 400),
        ("completions", b'{"prompt": "\\ud800"}', {}, 400),
        ("completions", b'{"prompt": [[]]}', {}, 400),
        ("completions", b'{"prompt": [-1, 99999999999999999999999]}', {}, 400),
        ("completions", b'{"prompt": "a", "top_p": NaN}', {}, 400),
        ("completions", None, {"content_length": "99999999"}, 413),
        ("completions", b'{"prompt": "a"}', {"host": "site.invalid"}, 403),
        ("completions", b'{"prompt": "a"}', {"origin": "https://site.invalid"}, 403),
        ("embeddings", b'{"input": "a"}', {}, 400),
        ("images", b"{}", {}, 404),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_a_bad_body_or_origin_gets_an_error_in_openais_format(client, path, body, headers, status):
    got, text = raw(client, "POST", f"/v1/{path}", body, **headers)
    assert (got, json.loads(text)["error"].keys()) == (status, {"message", "type", "param", "code"})


def test_a_body_that_stalls_or_has_no_end_is_refused(client, monkeypatch):
    assert raw(client, "POST", "/v1/completions", iter([b" " * (1 << 20)] * 4 + [b" "]))[0] == 413
    monkeypatch.setattr(_server.app, "_BODY_SECONDS", 0.05)
    assert raw(client, "POST", "/v1/completions", content_length="9")[0] == 408


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_empties_it(client):
    with (
        complete(client, n=256, max_tokens=1000, stream=True),
        pytest.raises(openai.RateLimitError),
    ):
        complete(client)
    wait_until_idle(client)
    with pytest.raises(openai.APITimeoutError):
        complete(client, n=256, max_tokens=1000, timeout=0.2, extra_body={"ignore_eos": True})
    wait_until_idle(client)
    assert metric(client, 'requests_total{path="/v1/completions",status="499"}') >= 1


@pytest.mark.usefixtures("optimised")
def test_64_clients_of_which_some_leave_or_misbehave(client):
    def text_of(index):
        options = {"prompt": f"Number {index}", "temperature": 1, "seed": index, "stream": True}
        if index % 8 == 1:
            with pytest.raises(openai.APIStatusError):
                chat(client, **BAD[index // 8][0])
        if index % 3 == 0:
            with complete(client, **options, max_tokens=900) as stream:
                next(stream)
                return None
        return "".join(x.choices[0].text for x in complete(client, **options, max_tokens=20))

    def crowd():
        with ThreadPoolExecutor(64) as pool:
            assert list(pool.map(text_of, range(64))) == wanted
        wait_until_idle(client)
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces(
            [
                tracemalloc.Filter(True, "*portakern/_*"),
                tracemalloc.Filter(True, "*portakern/models/*"),
            ]
        )
        return sum(trace.size for trace in ours.traces), len(jax.live_arrays())

    wanted = list(map(text_of, range(64)))
    tracemalloc.start()
    try:
        (memory, arrays), (later_memory, later_arrays) = crowd(), crowd()
    finally:
        tracemalloc.stop()
    assert later_memory < memory + 50_000
    assert later_arrays <= arrays


def test_a_request_whose_logits_are_nan_gets_its_own_error():
    model = pk.models.load(FIXTURES / "qwen2", device="cpu")
    model.embed.embedding.set_value(model.embed.embedding[...].at[0].set(np.nan))
    with running(served_of(model)) as client, complete(client, prompt=[5], stream=True) as good:
        with pytest.raises(openai.UnprocessableEntityError, match="NaN"):
            complete(client, prompt=[0])
        with pytest.raises(openai.APIError, match="NaN"):
            list(complete(client, prompt=[0], stream=True))
        assert list(good)[-1].choices[0].finish_reason == "length"


def test_sampling_defaults_are_the_checkpoints_and_a_key_is_checked(client, tmp_path):
    folder = copy_of("llama", tmp_path)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=3.0, top_k=5)
    wanted = complete(client, seed=1, temperature=3.0, extra_body={"top_k": 5}).choices[0].text
    with running(served_of(pk.models.load(folder, device="cpu")), "secret") as own:
        assert complete(own, seed=1).choices[0].text == wanted != complete(client).choices[0].text
        with pytest.raises(openai.AuthenticationError):
            complete(own.with_options(api_key="other"))
        assert [raw(own, "GET", path)[0] for path in ("/metrics", "/health")] == [401, 200]


def test_embeddings_are_the_librarys():
    folder = next((FIXTURES.parent / "sentence").glob("*/tokenizer.json")).parent
    model, tokenizer = pk.models.load(folder, device="cpu"), pk.models.load_tokenizer(folder)
    wanted = pk.models.embed(model, ["a b", "c"], tokenizer=tokenizer)
    with running(_server.Served("tiny", model, tokenizer, None)) as client:
        for options in ({}, {"encoding_format": "float"}):
            answer = client.embeddings.create(model="tiny", input=["a b", "c"], **options)
            np.testing.assert_array_equal([each.embedding for each in answer.data], wanted)
        with pytest.raises(openai.BadRequestError, match="does not generate"):
            complete(client)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--host", ""], "needs --api-key"),
        (["--api-key", ""], "not blank"),
        (["--adapter", "folder"], "NAME=SOURCE"),
    ],
)
def test_the_command_refuses_before_it_binds_or_loads(options, message, capsys, monkeypatch):
    monkeypatch.delenv("PORTAKERN_API_KEY", raising=False)
    monkeypatch.setattr("portakern._cli.serve.keep_compiled_programs", lambda: None)
    assert main(["serve", "--model", "/absent", *options]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.thorough
def test_sigterm_finishes_the_requests_in_flight():
    command = [
        sys.executable,
        "-m",
        "portakern",
        "serve",
        "--model",
        FIXTURES / "llama",
        "--port=0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for x in process.stderr if (found := re.search(r"http://\S+", x)))
            assert url.startswith("http://127.0.0.1:")
            options = {
                "max_tokens": 1000,
                "n": 8,
                "stream": True,
                "extra_body": {"ignore_eos": True},
            }
            with client_of(url, "none") as client:
                stream = complete(client, model=str(FIXTURES / "llama"), **options)
                process.send_signal(signal.SIGTERM)
                assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 8
            assert process.wait(60) == 0
        finally:
            process.kill()
