import re

import jax
import numpy as np
import pytest
from device.support import compilations
from models import steps
from models.checkpoints import FAMILIES, expected, loaded

import portakern as pk
from portakern.models._engine import sampler
from portakern.models._engine.sampling_params import SamplingParams


def generate(family, tokens, count=8, **options):
    options = {"stop_tokens": (), **options}
    return np.asarray(pk.models.generate(loaded(family), tokens, max_new_tokens=count, **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_match_transformers(family):
    wanted = expected(family)
    np.testing.assert_array_equal(generate(family, wanted["tokens"]), wanted["greedy"])


def test_the_portable_forms_give_the_same_tokens():
    wanted = expected("qwen2")
    with pk.use("xla"):
        np.testing.assert_array_equal(generate("qwen2", wanted["tokens"]), wanted["greedy"])


def test_unequal_prompts_across_chunks_continue_as_each_would_alone():
    lengths = np.array([1, 128, 530, 675])
    tokens = np.random.default_rng(0).integers(0, 256, (4, 680))
    padded = np.where(np.arange(680) < lengths[:, None], tokens, -7)
    new = generate("llama", padded, 5, prompt_lengths=lengths)
    places = np.arange(4)[:, None], lengths[:, None] + np.arange(5)
    tokens[places] = new
    uncached = np.asarray(jax.jit(loaded("llama"))(tokens)).argmax(-1)
    np.testing.assert_array_equal(new, uncached[places[0], places[1] - 1])


def test_a_row_ends_at_its_stop_token():
    wanted = expected("qwen3")
    stops = [wanted["greedy"][0, 2], wanted["greedy"][1, 4]]
    hit = np.isin(wanted["greedy"], stops)
    ended = np.where(hit.cumsum(1) - hit > 0, -1, wanted["greedy"])
    np.testing.assert_array_equal(generate("qwen3", wanted["tokens"], stop_tokens=stops), ended)
    made = pk.models.stream(loaded("qwen3"), wanted["tokens"], max_new_tokens=8, stop_tokens=stops)
    np.testing.assert_array_equal(np.stack(list(made), 1), ended[:, : hit.argmax(1).max() + 1])


def test_the_models_own_stop_token_is_the_default():
    options = {"count": 600, "temperature": 100.0, "key": jax.random.key(0)}
    tokens = expected("llama")["tokens"]
    endless = generate("llama", tokens, **options)
    hit = endless == 257
    assert hit.any()
    ended = np.where(hit.cumsum(1) - hit > 0, -1, endless)
    np.testing.assert_array_equal(generate("llama", tokens, stop_tokens=None, **options), ended)


def test_sampling_follows_the_key():
    wanted = expected("llama")

    def sample(seed, **options):
        return generate(
            "llama", wanted["tokens"], temperature=1.0, key=jax.random.key(seed), **options
        )

    np.testing.assert_array_equal(sample(0), sample(0))
    assert (sample(0) != sample(1)).any()
    np.testing.assert_array_equal(sample(0, top_k=1), wanted["greedy"])
    np.testing.assert_array_equal(sample(0, top_p=1e-6), wanted["greedy"])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, None, [1, 4, 2, 3]),
        (0.5, None, None, [1, 16, 4, 9]),
        (1e-45, None, None, [0, 1, 0, 0]),
        (1, 2, None, [0, 4, 0, 3]),
        (1, 99, 1.0, [1, 4, 2, 3]),
        (1, None, 0.69, [0, 4, 0, 3]),
        (1, None, 0.71, [0, 4, 2, 3]),
        (1, 3, 0.75, [0, 4, 0, 3]),
    ],
)
def test_sampled_tokens_have_the_right_distribution(temperature, top_k, top_p, weights):
    logits = np.tile(np.log([0.1, 0.4, 0.2, 0.3], dtype=np.float32), (20_000, 1))
    given = SamplingParams.checked(temperature, top_k, top_p, None, 1, jax.random.PRNGKey(0))
    none = np.zeros(1, np.uint8)
    row = np.float32(given.numbers), np.uint32(given.key), 0, none, none, False, np.zeros(4, "f4")
    rows = sampler.Rows(*(np.stack([each] * 20_000) for each in row), None)
    found = jax.jit(sampler.sample)(logits, rows._replace(steps=np.arange(20_000)), 20_000)
    shares = np.bincount(found.token, minlength=4) / 20_000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.08)


def test_an_accelerators_sampler_picks_as_the_cpus_does(monkeypatch):
    rng, settings = (
        np.random.default_rng(0),
        [(0, None, None), (1, 3, None), (2, 70, 0.8), (1, None, 0.5)],
    )
    given = [
        SamplingParams.checked(*x, None, 1 + i % 2, np.uint32([0, i]))
        for i, x in enumerate(settings * 4)
    ]
    bits, offsets = (
        rng.integers(0, 256, (16, 25), np.uint8),
        rng.normal(size=(16, 200)).astype("f4"),
    )
    numbers, keys = np.float32([x.numbers for x in given]), np.uint32([x.key for x in given])
    rows = sampler.Rows(numbers, keys, np.arange(16), bits, bits, np.ones(16, bool), offsets, None)
    logits = rng.normal(size=(16, 200)).astype("f4")
    in_turn = jax.jit(sampler.sample)(logits, rows, 16)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    together = jax.jit(lambda *given: sampler.sample(*given, 16))(logits, rows)
    np.testing.assert_array_equal(together.token, in_turn.token)
    np.testing.assert_allclose(together.log_probability, in_turn.log_probability, atol=1e-5)


def test_new_prompt_lengths_and_limits_compile_nothing_more():
    tokens = np.ones((1, 420), np.int32)
    for length in (160, 400):
        generate("mistral", tokens[:, :length], 2)
    with compilations() as compiled:
        for length in (1, 7, 33, 97, 129, 300, 420):
            generate("mistral", tokens[:, :length], 1 + length % 9)
    assert not compiled


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "input_format": "int8"}])
def test_a_step_copies_neither_the_cache_nor_a_weight(options, batch):
    engine = steps.engine_of(loaded("llama", **options), batch, 4096)
    step = engine._runner.programs.whole.lower(*steps.decoding(engine)).compile()
    cache_bytes = engine._runner.stores[0][0].keys.nbytes
    assert step.memory_analysis().alias_size_in_bytes == 4 * cache_bytes
    assert step.memory_analysis().temp_size_in_bytes < cache_bytes / 8
    text, stored = step.as_text(), "u32" if options else "bf16"
    matrices = re.findall(rf"%weights\S+ = ({stored}\[\d+,[\d,]+\])\S* parameter\(", text)
    assert len(matrices) == 2 * 7 + 1
    for shape in set(matrices):
        makers = re.findall(rf"= {re.escape(shape)}\S* ([\w-]+)\(", text)
        assert set(makers) <= {"parameter", "get-tuple-element"}


def test_nothing_to_generate():
    assert generate("llama", [[1]], 0).shape == (1, 0)
    assert generate("llama", np.zeros((0, 3), int), 2).shape == (0, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": [1, 2]}, r"\[batch, length\]"),
        ({"tokens": [[]]}, "at least one token"),
        ({"tokens": [[1], [1, 2]]}, "prompt_lengths"),
        ({"tokens": [[1.0]]}, "integers"),
        ({"tokens": [[2**32]]}, "0 to 259"),
        ({"tokens": [[1] * 1024]}, "context of 1024"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"prompt_lengths": [3]}, "from 1 to 2"),
        ({"prompt_lengths": [0]}, "from 1 to 2"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1}, "needs key"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"stop_tokens": "stop"}, "stop_tokens"),
    ],
)
def test_bad_arguments_raise_before_the_stream_is_read(options, message):
    with pytest.raises(ValueError, match=message):
        pk.models.stream(loaded("llama"), **{"tokens": [[1, 2]], "max_new_tokens": 1, **options})
