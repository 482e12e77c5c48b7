"""What a request can ask of the engine, against the model's own logits for whole sequences."""

import json
import re

import jax
import jsonschema
import numpy as np
import pytest
from device.support import compilations
from models.checkpoints import FIXTURES, expected, loaded, random_adapters
from models.test_adapters import ADAPTERS, PEFT
from models.test_engine import SMALL, add, alone, drained, prompt, tokens_of

import portakern as pk
from portakern.models import Grammar

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "tags": {"type": "array", "items": {"enum": ["a", "é", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer():
    return pk.models.load_tokenizer(FIXTURES / "llama")


def log_probabilities(model, tokens):
    return np.array(jax.nn.log_softmax(jax.jit(model)(np.array([tokens]))[0]))


def events_of(engine):
    return [event for _ in range(999) if engine.busy for event in engine.step(8)]


def test_penalties_and_a_bias_are_openais():
    model, tokens, bias = loaded("llama"), prompt(9), {3: 2.5, 40: -np.inf, 41: -1.0}
    settings = {"presence_penalty": 0.5, "frequency_penalty": -0.2, "logit_bias": bias}
    answer = tokens_of(alone(model, tokens, 24, **settings))
    logits = log_probabilities(model, tokens + answer)[8:-1]
    for step, row in enumerate(logits):
        counts = np.bincount(np.int32(answer[:step]), minlength=len(row))
        row -= 0.5 * (counts > 0) - 0.2 * counts
        row[list(bias)] += list(bias.values())
    assert answer == logits.argmax(-1).tolist() != tokens_of(alone(model, tokens, 24))


def test_the_prompt_and_the_likeliest_tokens_are_scored_also_on_a_cached_prefix():
    model, tokens = loaded("llama"), prompt(37)
    engine = pk.models.Engine(model, **SMALL)
    for _ in range(2):
        add(engine, tokens, 3, top_log_probabilities=4, prompt_log_probabilities=True)
        first, *later = events_of(engine)
        scored = [*first.prompt, first, *later]
        whole = [tokens[0], *(each.token for each in scored)]
        assert (whole[:37], [event.prompt for event in later]) == (tokens, [None, None])
        for each, row in zip(scored, log_probabilities(model, whole), strict=False):
            order = np.argsort(-row)[:4]
            assert [token for token, _ in each.top] == order.tolist()
            got = [each.log_probability, *(x for _, x in each.top)]
            np.testing.assert_allclose(got, row[[each.token, *order]], atol=1e-4)


def test_a_scored_prompt_survives_preemption():
    engine = pk.models.Engine(loaded("mistral"), **SMALL | {"cache_tokens": 64})
    for seed in range(4):
        add(engine, prompt(14, seed), 40, prompt_log_probabilities=True)
    scored = {event.request: event.prompt for event in events_of(engine) if event.prompt}
    assert [[x.token for x in scored[i]] for i in range(4)] == [prompt(14, i)[1:] for i in range(4)]


def test_with_no_limit_a_request_fills_the_cache():
    engine = pk.models.Engine(loaded("llama"), **SMALL)
    engine.add(prompt(150), stop_tokens=())
    assert [event.reason for event in events_of(engine)] == [None] * 9 + ["length"]


@pytest.mark.usefixtures("optimised")
def test_200_sampled_answers_under_a_schema_all_validate(tokenizer):
    grammar, engine = (
        Grammar.from_json_schema(SCHEMA, tokenizer),
        pk.models.Engine(loaded("llama"), **SMALL),
    )
    for seed in range(200):
        engine.add([5], temperature=2.0, key=np.uint32([0, seed]), constraint=grammar)
    texts = [tokenizer.decode(tokens_of(answer)) for answer in drained(engine).values()]
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) > 150


def test_an_answer_matches_its_pattern_and_may_stop_only_then(tokenizer):
    engine, pattern = pk.models.Engine(loaded("llama"), **SMALL), r"\x41[0-9]{3}é*"
    engine.add([5], constraint=Grammar.from_regex(pattern, tokenizer), logit_bias={257: 99})
    *text, last = events_of(engine)
    assert re.fullmatch("A[0-9]{3}", tokenizer.decode([event.token for event in text]))
    assert (last.token, last.reason) == (257, "stop")


@pytest.mark.usefixtures("all_optimised")
def test_forced_tokens_take_fewer_steps_to_the_same_bits(tokenizer):
    def steps(max_requests):
        engine = pk.models.Engine(loaded("llama"), **SMALL | {"max_requests": max_requests})
        engine.add([5], constraint=Grammar.from_json_schema(SCHEMA, tokenizer))
        return [engine.step() for _ in range(200) if engine.busy]

    one_by_one, forced = steps(1), steps(4)  # One request leaves no room for more samples.
    assert [x for step in forced for x in step] == [x for step in one_by_one for x in step]
    assert len(forced) < len(one_by_one)


class Rising:
    def __init__(self):
        self.told = [9]

    def allowed(self):
        return np.arange(13) == self.told[-1] + 1

    def advance(self, token):
        self.told.append(token)

    def is_complete(self):
        return self.told[-1] == 12


class Failing(Rising):
    def advance(self, token):
        raise KeyError(token)


class Stuck(Rising):
    def is_complete(self):
        return False


def test_a_constraint_of_your_own_and_one_that_fails_beside_it():
    engine, own = pk.models.Engine(loaded("llama"), **SMALL), Rising()
    good, failing, stuck = (add(engine, [5], constraint=x) for x in (own, Failing(), Stuck()))
    with pytest.raises(ValueError, match="already follows another"):
        add(engine, [5], constraint=own)
    events, errors = [], {}
    while engine.busy:
        try:
            events += engine.step()
        except pk.models.RequestError as error:
            errors[error.request] = str(error)
    assert [(e.token, e.reason) for e in events if e.request == good] == [
        (10, None),
        (11, None),
        (12, "stop"),
    ]
    assert own.told == [9, 10, 11, 12]
    assert "failed: 10" in errors[failing]
    assert "allow no token" in errors[stuck]
    assert engine.free_tokens == 160


@pytest.mark.parametrize(
    ("make", "given", "message"),
    [
        (Grammar.from_json_schema, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (Grammar.from_json_schema, {"$ref": "file:///absent.json"}, "schema cannot be followed"),
        (Grammar.from_json_schema, {"const": {1}}, "not JSON"),
        (Grammar.from_json_schema, "{}", "must be a mapping"),
        (Grammar.from_regex, "(", "pattern cannot be followed"),
    ],
)
def test_a_grammar_that_cannot_hold_is_refused(make, given, message, tokenizer):
    with pytest.raises(ValueError, match=message):
        make(given, tokenizer)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"presence_penalty": np.nan}, "presence_penalty"),
        ({"logit_bias": {260: 1}}, "tokens from 0 to 259"),
        ({"logit_bias": {1: np.inf}}, r"logit_bias\[1\]"),
        ({"top_log_probabilities": 21}, "from 0 to 20"),
        ({"constraint": "a+"}, "must be a pk.models.Grammar"),
        ({"adapter": "absent"}, "adapter must be None or one of"),
        ({"features": np.ones((2, 2))}, "features is for speech"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    engine = pk.models.Engine(loaded("llama"), **SMALL)
    with pytest.raises(ValueError, match=message):
        add(engine, [1], **settings)
    assert not engine.busy


@pytest.mark.parametrize(
    "loading",
    [{}, pytest.param({"quantize": "int4", "input_format": "int8"}, marks=pytest.mark.thorough)],
)
@pytest.mark.usefixtures("all_optimised")
def test_three_adapters_in_a_batch_give_what_each_does_alone(loading, tmp_path):
    folders = {folder.name: folder for folder in random_adapters("llama", tmp_path)}
    engine = pk.models.Engine(loaded("llama", **loading), **SMALL)
    for name, folder in folders.items():
        engine.add_adapter(name, folder)
    names, tokens = [*folders, None], prompt(20)
    requests = [add(engine, tokens, adapter=name) for name in names]
    together = drained(engine)
    for name, request in zip(names, requests, strict=True):
        own = add(engine, tokens, adapter=name)
        assert drained(engine)[own] == together[request]
        if not loading:  # Rounded inputs would magnify the last bits, in which the two differ.
            model = pk.models.load(FIXTURES / "llama", device="cpu", adapter=folders.get(name))
            answer = tokens_of(together[request])
            assert answer == log_probabilities(model, tokens + answer)[19:-1].argmax(-1).tolist()
    assert len({str(tokens_of(answer)) for answer in together.values()}) == 4


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gpt2", "mistral", "phi3"])
def test_an_adapter_gives_pefts_probabilities(name):
    engine, tokens = pk.models.Engine(loaded(name), **SMALL), expected(name)["tokens"][0]
    engine.add_adapter("own", ADAPTERS / name)
    add(engine, tokens, 1, adapter="own", prompt_log_probabilities=True)
    wanted = jax.nn.log_softmax(np.load(ADAPTERS / name / "expected.npz")["logits"][0])
    got = [each.log_probability for each in events_of(engine)[0].prompt]
    np.testing.assert_allclose(got, wanted[np.arange(len(got)), tokens[1:]], atol=2e-4)


@pytest.mark.parametrize("name", ["biases", "tied-embedding-factors", "tied-head"])
def test_an_adapter_that_changes_whole_tensors_is_refused(name):
    config = json.loads((PEFT / name / "adapter_config.json").read_text())
    engine = pk.models.Engine(loaded(config["base_model_name_or_path"]), **SMALL)
    with pytest.raises(ValueError, match="only the factors of dense layers"):
        engine.add_adapter("own", PEFT / name)


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_mesh_takes_adapters_biases_and_scores(axis_type):
    def events(device):
        model = pk.models.load(FIXTURES / "mistral", device=device)
        engine = pk.models.Engine(model, **SMALL | {"step_tokens": 4})
        engine.add_adapter("own", ADAPTERS / "mistral")
        add(engine, prompt(4), 3, adapter="own", logit_bias={3: 1.0}, prompt_log_probabilities=True)
        first, *later = events_of(engine)
        return [(x.token, x.log_probability) for x in (*first.prompt, first, *later)]

    mesh = jax.make_mesh((2,), ("model",), axis_types=(axis_type,))
    np.testing.assert_allclose(events(mesh), events("cpu"), atol=1e-4)


def test_the_head_that_peft_saves_must_be_the_models():
    model = loaded("mistral", quantize="int4")
    pk.models.Engine(model, **SMALL).add_adapter("own", ADAPTERS / "mistral")
    other = jax.tree.map(lambda leaf: leaf[::-1], loaded("mistral"))
    with pytest.raises(ValueError, match=r"changes lm_head\.weight"):
        pk.models.Engine(other, **SMALL).add_adapter("own", ADAPTERS / "mistral")


@pytest.mark.usefixtures("all_optimised")
def test_new_weights_compile_nothing_and_reuse_no_prefix():
    model, tokens = loaded("llama"), prompt(40)
    other = jax.tree.map(lambda leaf: leaf[::-1], model)
    engine = pk.models.Engine(model, **SMALL)
    engine.precompile()
    running = add(engine, tokens)
    (first,) = next(events for _ in range(9) if (events := engine.step()))
    with compilations() as compiled:
        engine.set_weights(other)
        new = add(engine, tokens)
        answers = drained(engine)
    assert not compiled
    assert answers[new] == alone(other, tokens) != alone(model, tokens)
    assert answers[running] == alone(other, [*tokens, first.token], 11)
    with pytest.raises(ValueError, match=r"model has float32.* at embed.embedding.*bfloat16"):
        engine.set_weights(loaded("llama", dtype="float32"))


def test_speech_requests_share_a_batch_but_no_prefix():
    model, wanted = loaded("whisper"), expected("whisper")
    engine = pk.models.Engine(model, **SMALL)
    for tokens, features in zip(wanted["tokens"], wanted["features"], strict=True):
        add(engine, tokens, wanted["greedy"].shape[1], features=features)
    assert [tokens_of(x) for _, x in sorted(drained(engine).items())] == wanted["greedy"].tolist()
    add(engine, [1] * 17, 1, features=wanted["features"][0])
    add(engine, [1] * 17, 1, features=wanted["features"][1])
    assert len({answer[0][1] for answer in drained(engine).values()}) == 2
