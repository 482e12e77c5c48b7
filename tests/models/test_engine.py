"""The engine, against the model's own logits for whole sequences."""

import contextlib
import gc
import signal
import sys
import traceback
import tracemalloc

import jax
import numpy as np
import pytest
from device.support import compilations
from models.checkpoints import FIXTURES, expected, loaded

import portakern as pk
from portakern.models._engine.pools import Pages

DECODERS = sorted(
    path.parent.name
    for path in FIXTURES.glob("*/expected.npz")
    if "greedy" in np.load(path) and path.parent.name != "whisper"
)
# The others leave more arithmetic to XLA, whose rounding can follow the size of the batch.
BIT_FOR_BIT = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
# With these, an engine compiles three programs, and the tests share them.
SMALL = {"cache_tokens": 160, "max_requests": 4, "step_tokens": 8}


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 200, length).tolist()


def add(engine, tokens, count=12, **settings):
    return engine.add(tokens, max_new_tokens=count, **{"stop_tokens": (), **settings})


def drained(engine):
    """Each request's tokens and their log probabilities."""
    answers = {}
    while engine.busy:
        for event in engine.step():
            answers.setdefault(event.request, []).append((event.token, event.log_probability))
    return answers


def alone(model, tokens, count=12, engine=SMALL, **settings):
    engine = pk.models.Engine(model, **engine)
    request = add(engine, tokens, count, **settings)
    return drained(engine)[request]


def tokens_of(answer):
    return [token for token, _ in answer]


def steps_to_first_event(engine):
    return next(count for count in range(1, 999) if engine.step())


def by_default(*families):
    return [pytest.param(x, marks=[] if x in families else pytest.mark.thorough) for x in DECODERS]


@pytest.mark.parametrize("family", by_default("llama", "mistral"))
def test_a_mixed_batch_gives_transformers_tokens_and_the_models_probabilities(family):
    model, wanted = loaded(family), expected(family)
    engine = pk.models.Engine(model, **SMALL | {"step_tokens": 4})
    steps = wanted["greedy"].shape[1]
    requests = [add(engine, row, steps) for row in wanted["tokens"]]
    length = min(53, model._config.context_length - 12)
    long = [token % model._config.vocabulary_size for token in prompt(length)]
    first, again = add(engine, long), add(engine, long)
    answers = drained(engine)
    assert [tokens_of(answers[each]) for each in requests] == wanted["greedy"].tolist()
    assert tokens_of(answers[first]) == tokens_of(answers[again])
    if family in BIT_FOR_BIT:
        assert answers[first] == answers[again]
    tokens = np.array([long + tokens_of(answers[first])])
    scores = jax.jit(lambda: jax.nn.log_softmax(model(tokens[:, :-1])[0, length - 1 :]))()
    np.testing.assert_array_equal(tokens[0, length:], np.argmax(scores, -1))
    for answer in (answers[first], answers[again]):
        np.testing.assert_allclose([x for _, x in answer], np.max(scores, -1), atol=1e-4)
    assert engine.free_tokens == 160


INT8_INPUTS = {"quantize": "int4", "input_format": "int8"}


@pytest.mark.parametrize(
    ("family", "loading", "cache_format"),
    [
        ("llama", {}, None),
        *(
            pytest.param(*row, marks=pytest.mark.thorough)
            for row in (
                ("llama", INT8_INPUTS, "int8"),
                ("qwen3", {"quantize": "int4"}, "fp8"),
                ("qwen2", {"dtype": "bfloat16"}, None),
                ("qwen3_moe", INT8_INPUTS, None),
                ("mixtral", {}, None),
            )
        ),
    ],
)
@pytest.mark.usefixtures("all_optimised")
def test_a_requests_bits_are_the_same_alone_in_a_batch_set_back_and_on_a_prefix(
    family, loading, cache_format, monkeypatch
):
    model = pk.models.load(FIXTURES / family, device="cpu", **loading)
    options = SMALL | {"cache_format": cache_format}
    requests = [
        (
            prompt(35, seed % 2) + prompt(seed, 9),
            {"temperature": seed % 3, "key": jax.random.key(seed)},
        )
        for seed in range(6)
    ]
    wanted = [alone(model, tokens, 60, options, **settings) for tokens, settings in requests]
    admitted, admit = [], Pages.admit
    monkeypatch.setattr(
        Pages, "admit", lambda *a: admitted.append((a[1].new_tokens, a[1].cached)) or admit(*a)
    )
    engine = pk.models.Engine(model, **options)
    ids = [add(engine, tokens, 60, **settings) for tokens, settings in requests]
    answers = drained(engine)
    assert [answers[each] for each in ids] == wanted
    assert any(new for new, _ in admitted), "none was set back"
    assert any(cached and not new for new, cached in admitted), "none reused a prefix"


def test_a_long_prompt_is_read_beside_others_decoding():
    engine = pk.models.Engine(loaded("llama"), **SMALL)
    short = add(engine, prompt(3), 30)
    engine.step()
    long = add(engine, prompt(70, 1))
    steps = [[event.request for event in engine.step()] for _ in range(10)]
    assert steps == [[short]] * 9 + [[short, long]]


def test_a_prefix_is_read_once_and_kept_until_its_pages_are_needed():
    engine = pk.models.Engine(loaded("llama"), **SMALL)
    for ending in range(3):
        add(engine, [*prompt(64), ending], 1)
    assert steps_to_first_event(engine) == 9
    assert not engine.busy
    add(engine, prompt(80, 1), 1)
    drained(engine)
    add(engine, [*prompt(64), 7], 1)
    assert steps_to_first_event(engine) == 1
    add(engine, prompt(159, 2), 1)
    drained(engine)
    add(engine, [*prompt(64), 7], 1)
    assert steps_to_first_event(engine) == 9


def test_a_window_gives_back_the_pages_behind_it():
    engine = pk.models.Engine(loaded("mistral"), **SMALL | {"step_tokens": 4})
    add(engine, prompt(120), 2)
    steps_to_first_event(engine)
    assert engine.free_tokens >= 160 - 32


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.02, "repetition_penalty": 0.5}])
@pytest.mark.usefixtures("all_optimised")
def test_speculation_takes_fewer_steps_to_the_same_bits(settings):
    model, settings = loaded("llama"), settings | {"key": jax.random.key(0)}
    wanted = alone(model, prompt(6), 100, **settings)
    engine = pk.models.Engine(model, **SMALL | {"max_requests": 1, "speculation": 3})
    add(engine, prompt(6), 100, **settings)
    steps = [engine.step() for _ in range(100) if engine.busy]
    assert [(event.token, event.log_probability) for step in steps for event in step] == wanted
    assert len(steps) < len(wanted)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"temperature": 1.5, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.2},
    ],
)
def test_sampling_agrees_with_generate(settings):
    model, settings = loaded("llama"), settings | {"key": jax.random.key(3), "stop_tokens": ()}
    wanted = pk.models.generate(model, [prompt(9)], max_new_tokens=30, **settings)
    assert tokens_of(alone(model, prompt(9), 30, **settings)) == wanted[0].tolist()


@pytest.mark.parametrize(
    ("settings", "count_kept"),
    [
        ({"top_k": 3}, lambda p: 3),
        (
            {"top_k": 70, "top_p": 0.1},
            lambda p: np.searchsorted(p.cumsum(), 0.1 * p[:70].sum()) + 1,
        ),
        ({"top_p": 0.1}, lambda p: np.searchsorted(p.cumsum(), 0.1) + 1),
        ({"min_p": 0.5}, lambda p: (p >= 0.5 * p[0]).sum()),
    ],
)
def test_each_filter_keeps_just_the_likeliest_tokens(settings, count_kept):
    model = loaded("llama")
    probabilities = np.asarray(jax.nn.softmax(jax.jit(model)(np.array([[5]]))[0, 0] / 4))
    order = np.argsort(-probabilities)
    engine = pk.models.Engine(model, **SMALL)
    for seed in range(600):
        add(engine, [5], 1, temperature=4.0, key=np.array([0, seed], np.uint32), **settings)
    picked = {answer[0][0] for answer in drained(engine).values()}
    assert picked == set(order[: count_kept(probabilities[order])].tolist())


def test_a_repetition_penalty_is_transformers():
    model, tokens = loaded("llama"), prompt(40)
    answer = tokens_of(alone(model, tokens, 20, repetition_penalty=1.5))
    logits = np.array(jax.jit(model)(np.array([tokens + answer]))[0, 39:-1])
    for step, row in enumerate(logits):
        seen = np.unique(tokens + answer[:step])
        row[seen] = np.where(row[seen] < 0, row[seen] * 1.5, row[seen] / 1.5)
    assert answer == logits.argmax(-1).tolist() != tokens_of(alone(model, tokens, 20))


def test_events_say_why_a_request_ended_and_none_follows_a_cancellation():
    model = loaded("llama")
    first, second = tokens_of(alone(model, prompt(2), 2))
    engine = pk.models.Engine(model, **SMALL)
    stopped, cut = add(engine, prompt(2), stop_tokens=[first]), add(engine, prompt(2), 2)
    cancelled, never_run = add(engine, prompt(2)), add(engine, prompt(2))
    assert engine.cancel(never_run)
    assert [(e.request, e.finished, e.reason) for e in engine.step()] == [
        (stopped, True, "stop"),
        (cut, False, None),
        (cancelled, False, None),
    ]
    assert engine.cancel(cancelled)
    assert not engine.cancel(stopped)
    assert [(e.request, e.token, e.reason) for e in engine.step()] == [(cut, second, "length")]
    assert (engine.busy, engine.step(), engine.free_tokens) == (False, [], 160)


def test_nothing_compiles_after_precompile():
    engine, key = pk.models.Engine(loaded("llama"), **SMALL), jax.random.key(0)
    engine.precompile()
    with compilations() as compiled:
        for length in (1, 3, 40):
            add(engine, prompt(length), length, temperature=1.0, top_k=length, top_p=0.5, key=key)
        assert len(drained(engine)) == 3
    assert not compiled


def test_an_interrupted_step_is_taken_up_again(monkeypatch):
    model = loaded("llama")
    engine = pk.models.Engine(model, **SMALL)
    requests = [add(engine, prompt(20)) for _ in range(2)]
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(
            engine._runner, "run", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    engine.cancel(requests[0])
    assert drained(engine) == {requests[1]: alone(model, prompt(20))}


def test_real_signals_at_any_point_change_no_token():
    model, rng = loaded("llama"), np.random.default_rng(0)
    wanted, interrupts = alone(model, prompt(20), 100), []

    def interrupt(number, frame):
        if "models/_engine" in "".join(each.filename for each in traceback.extract_stack()):
            interrupts.append(number)
            raise KeyboardInterrupt

    usual = signal.signal(signal.SIGALRM, interrupt)
    try:
        engine, events = pk.models.Engine(model, **SMALL), []
        add(engine, prompt(20), 100)
        while len(events) < 100:
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 4e-4))
                events += engine.step()
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, usual)
    assert interrupts
    assert [(event.token, event.log_probability) for event in events] == wanted


def test_a_cache_past_the_limit_is_refused_before_anything_is_made():
    with pytest.raises(ValueError, match=r"cache_tokens must be below 2\*\*30"):
        pk.models.Engine(loaded("llama"), cache_tokens=2**40)


@pytest.mark.parametrize("family", by_default("llama", "mistral"))
def test_several_steps_in_a_call_give_the_same_tokens(family):
    model = loaded(family)
    settings = {"temperature": 1.0, "key": jax.random.key(1), "repetition_penalty": 1.3}
    first, second = ([token % 60 for token in prompt(n)] for n in (5, 9))
    wanted = [tokens_of(alone(model, x, 20, **settings)) for x in (first, second)]
    stop = wanted[1][13]
    wanted[1] = wanted[1][: wanted[1].index(stop) + 1]
    engine = pk.models.Engine(model, **SMALL)
    add(engine, first, 20, **settings), add(engine, second, 20, stop_tokens=[stop], **settings)
    calls = [engine.step(16) for _ in range(30) if engine.busy]
    assert [[e.token for x in calls for e in x if e.request == i] for i in (0, 1)] == wanted
    assert len(calls) < 14
    assert engine.free_tokens == 160


def test_on_the_portable_forms_each_kind_of_block_compiles_once():
    model, wanted = loaded("llama"), tokens_of(alone(loaded("llama"), [5], 6))
    with pk.use("xla"):
        engine = pk.models.Engine(model, **SMALL)
        add(engine, [5], 6)
        with compilations() as compiled:
            assert tokens_of(drained(engine)[0]) == wanted
    assert len(model.layers) > 1
    names = [each["fun_name"] for each in compiled]
    assert (names.count("jit(run)"), names.count("jit(engine_step)")) == (1, 0)


def test_a_request_whose_logits_are_nan_spoils_no_other():
    model = pk.models.load(FIXTURES / "qwen2", device="cpu")  # Its head is not the embedding.
    wanted = alone(model, prompt(3))
    assert 0 not in [*prompt(3), *tokens_of(wanted)]
    model.embed.embedding.set_value(model.embed.embedding[...].at[0].set(np.nan))
    engine = pk.models.Engine(model, **SMALL)
    bad, good = add(engine, [0]), add(engine, prompt(3))
    with pytest.raises(ValueError, match=f"request {bad} hold NaN.*embed.embedding"):
        engine.step()
    late = add(engine, prompt(3))
    assert drained(engine) == {good: wanted, late: wanted}


@pytest.mark.parametrize(
    ("tokens", "settings", "message"),
    [
        (prompt(150), {"count": 11}, "150 tokens and max_new_tokens=11 .* cache of 160 .* 161"),
        ([1], {"count": 10**30}, "the model's context"),
        ([1], {"count": 0}, "max_new_tokens must be an integer of at least 1"),
        ([], {}, "one row of at least one token"),
        ([[1]], {}, r"one row .* got \(1, 1\)"),
        ("hello", {}, "must hold integers"),
        ([2**32 + 1], {}, "vocabulary"),
        ([1], {"temperature": 1.0}, "needs key"),
        ([1], {"min_p": 1.5}, "min_p must be from 0 to 1"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(tokens, settings, message):
    engine = pk.models.Engine(loaded("llama"), **SMALL)
    with pytest.raises(ValueError, match=message):
        add(engine, tokens, **settings)
    assert not engine.busy


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh_the_pages_are_split_by_head(axis_type):
    mesh = jax.make_mesh((2,), ("model",), axis_types=(axis_type,))
    model, wanted = pk.models.load(FIXTURES / "llama", device=mesh), expected("llama")
    engine = pk.models.Engine(model, **SMALL | {"step_tokens": 4})
    request = add(engine, wanted["tokens"][0], wanted["greedy"].shape[1])
    assert tokens_of(drained(engine)[request]) == wanted["greedy"][0].tolist()
    keys = engine._runner.stores[0][0].keys
    assert keys.addressable_shards[0].data.shape[2] == keys.shape[2] // 2


@pytest.mark.parametrize("total", [300, pytest.param(10_000, marks=pytest.mark.thorough)])
@pytest.mark.usefixtures("optimised")
def test_a_soak_with_too_few_pages(total):
    model, rng = loaded("llama"), np.random.default_rng(0)
    engine = pk.models.Engine(model, **SMALL | {"cache_tokens": 64, "speculation": 2})
    kinds = [(prompt(int(rng.integers(1, 30)), i % 3), int(rng.integers(1, 9))) for i in range(40)]
    known, open_requests, added, answered, cancelled = {}, {}, 0, 0, 0
    while added < total or engine.busy:
        if added < total and len(open_requests) < 8:
            kind = int(rng.integers(len(kinds)))
            open_requests[add(engine, *kinds[kind])] = kind, []
            if (added := added + 1) == total - 200:
                gc.collect()
                tracemalloc.start()
                arrays = len(jax.live_arrays())
        if rng.random() < 0.03:
            victim = rng.choice(list(open_requests))
            assert engine.cancel(victim)
            del open_requests[victim]
            cancelled += 1
        for event in engine.step():
            kind, tokens = open_requests[event.request]
            tokens.append(event.token)
            if event.finished:
                assert len(tokens) == kinds[kind][1]
                assert known.setdefault(kind, tokens) == open_requests.pop(event.request)[1]
                answered += 1
    gc.collect()
    sys._clear_type_cache()  # Python keeps the last 4,096 attribute names that jaxlib looked up.
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (answered + cancelled, engine.free_tokens) == (total, 64)
    assert cancelled > total / 100
    assert grown < 40_000
    assert len(jax.live_arrays()) <= arrays
