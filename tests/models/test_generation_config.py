"""generation_config.json gives Transformers' greedy tokens, or is refused."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from models.checkpoints import copy_of, edit_json, loaded
from models.test_engine import drained, tokens_of
from models.test_families import each

import portakern as pk
from portakern.models._engine.request import Request

pytestmark = pytest.mark.usefixtures("unoptimised")
PROMPTS, COUNT, CASES = json.loads(
    (Path(__file__).parent / "generation_answers.json").read_text()
).values()
ENGINE = {"cache_tokens": 64, "max_requests": 2, "step_tokens": 4, "speculation": 3}


def model_with(settings, tmp_path, name="generation_config.json", device="cpu"):
    folder = copy_of("gpt2", tmp_path)
    (folder / "generation_config.json").write_text("{}")
    edit_json(folder / name, **settings)
    if name == "config.json":
        (folder / "generation_config.json").unlink()
    return pk.models.load(folder, device=device)


def generated(model, **options):
    lengths = [len(prompt) for prompt in PROMPTS]
    tokens = [prompt + [3] * (max(lengths) - len(prompt)) for prompt in PROMPTS]
    new = pk.models.generate(model, tokens, prompt_lengths=lengths, max_new_tokens=COUNT, **options)
    return [row[row >= 0].tolist() for row in np.asarray(new)]


def served(engine, **options):
    requests = [engine.add(prompt, max_new_tokens=COUNT, **options) for prompt in PROMPTS]
    answers = drained(engine)
    return [tokens_of(answers[request]) for request in requests]


@each(CASES, ["together"])
def test_generate_and_the_engine_give_transformers_tokens(name, tmp_path, monkeypatch):
    model, wanted = model_with(CASES[name]["settings"], tmp_path), CASES[name]["tokens"]
    assert generated(model) == wanted
    assert served(pk.models.Engine(model, **ENGINE)) == wanted

    # Draft tokens that are right, so that a step picks several, each with its own history.
    def draft(request, most):
        return wanted[request.id][request.new_tokens : -1][: max(most, 0)]

    monkeypatch.setattr(Request, "draft", draft)
    assert served(pk.models.Engine(model, **ENGINE)) == wanted


@pytest.mark.thorough
def test_config_json_stands_in_for_the_file_also_after_save_and_export(tmp_path):
    model = model_with(CASES["together"]["settings"], tmp_path, "config.json")
    pk.models.save(model, tmp_path / "saved")
    pk.models.export(pk.models.load(tmp_path / "saved", device="cpu"), tmp_path / "exported")
    model = pk.models.load(tmp_path / "exported", device="cpu")
    assert generated(model) == CASES["together"]["tokens"]


@pytest.mark.thorough
def test_a_mesh_gives_the_same(tmp_path):
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))
    model = model_with(CASES["together"]["settings"], tmp_path, device=mesh)
    assert generated(model) == CASES["together"]["tokens"]
    assert served(pk.models.Engine(model, **ENGINE)) == CASES["together"]["tokens"]


def test_the_call_overrides_the_file(tmp_path):
    model = model_with(CASES["repetition_penalty"]["settings"] | {"num_beams": 4}, tmp_path)
    greedy, wanted = {"generation_config": {"num_beams": 1}}, CASES["none"]["tokens"]
    engine = pk.models.Engine(model, **ENGINE, **greedy)
    assert served(engine) == CASES["repetition_penalty"]["tokens"]
    assert served(engine, repetition_penalty=1) == wanted
    assert generated(model, repetition_penalty=1, **greedy) == wanted


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"penalty_alpha": 0.6},
        {"guidance_scale": 0},
        {"stop_strings": ["\n"]},
        {"token_healing": True},
        {"force_words_ids": [[4]]},
        {"dola_layers": "high"},
        {"watermarking_config": {"bias": 2.0}},
        {"cache_implementation": "quantized"},
        {"repetition_penalty": 0},
        {"bad_words_ids": [[67]]},
        {"sequence_bias": {"4": 1.0}},
        {"forced_eos_token_id": -1},
        {"exponential_decay_length_penalty": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_cannot_be_done_is_refused_by_name_when_generating(settings, tmp_path):
    model, message = (
        model_with(settings, tmp_path),
        f"generation_config.json: {next(iter(settings))}",
    )
    with pytest.raises(ValueError, match=message):
        pk.models.stream(model, [[1]], max_new_tokens=1)
    with pytest.raises(ValueError, match=message):
        pk.models.Engine(model, **ENGINE)


def test_an_override_that_would_do_nothing_is_refused():
    with pytest.raises(ValueError, match=r"generation_config must be a mapping.*'temperature'"):
        generated(loaded("gpt2"), generation_config={"temperature": 0.5})
