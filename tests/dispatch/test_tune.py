"""`portakern tune`, at tiny shapes and with given times in place of the clock's."""

import json

import jax
import numpy as np
import pytest
from dispatch.commands import command, register, rms_norm
from dispatch.helpers import native_calls

import portakern as pk
from portakern._dispatch import registry
from portakern._dispatch.tuning import race, store
from portakern._trials.probe import MODELS, Model
from portakern._tune import measure

pytestmark = pytest.mark.usefixtures("restored_registry", "tuning_path")
X = np.ones((2, 64), np.float32)


@pytest.fixture(autouse=True)
def _tiny_model(monkeypatch):
    monkeypatch.setitem(MODELS, "small", Model(64, 128, 2, 1, 96, 160, (1, 9, 130)))


@pytest.fixture
def the_last_is_fastest(monkeypatch):
    monkeypatch.setattr(race, "seconds_in_turns", lambda runs, _: range(len(runs), 0, -1))


def few_rows(call):
    return None if call.arrays[0].shape[0] <= 8 else "too many rows"


@pytest.mark.usefixtures("the_last_is_fastest")
def test_the_fastest_right_candidate_is_stored_and_runs(tuning_path):
    def forward(x, *, block, **options):
        traced.append(block)
        return rms_norm(x, factor=2 if block == 4 else 1, **options)

    def blocks(call):
        return [{"block": block} for block in (1, 2, 4)]

    traced = []
    register("blocked", forward, configure=blocks, supports=few_rows, priority=-1)
    # Right on the probe, and wrong on a conformance case of an odd width.
    register("careless", lambda x, **o: rms_norm(x, factor=1 + x.shape[-1] % 2, **o), priority=1)
    jitted = jax.jit(pk.rms_norm)
    assert pk.explain(jitted, X)[0].kernel == "careless"
    jitted(X)

    status, text = command("tune", "--op=rms_norm", "--device=cpu:1")
    assert status == 0, text
    assert "FAILED  blocked block=4: its error is 1" in text
    assert f"Stored 3 kinds of call in {tuning_path}" in text

    (record,) = pk.explain(jitted, X)
    assert (record.kernel, record.settings) == ("blocked", {"block": 2})
    assert "failed in `portakern tune`: rms_norm_" in record.rejected["careless"]
    traced.clear()
    np.testing.assert_allclose(jitted(X), X, rtol=1e-5)
    assert traced == [2]
    assert native_calls(jitted.lower(np.ones((200, 64), np.float32)).as_text())
    assert json.loads(command("info", "--json")[1])["tuning"]["kinds"] == {"cpu": 3}


def test_an_op_with_no_choice_stores_nothing(tuning_path):
    status, text = command("tune", "--op=rope")
    assert (status, tuning_path.exists()) == (0, False)
    assert "Nothing to store" in text


def test_what_prevents_storing_is_said_before_measuring(tuning_path, monkeypatch):
    monkeypatch.delattr(measure.Tuner, "measure")
    newer = '{"format": "portakern-tuning", "version": 2}'
    tuning_path.write_text(newer)
    for location, message in [
        (tuning_path, "format version 2"),
        (tuning_path.parent, "not a plain file"),
        (tuning_path / "below", "File exists"),
        ("off", "no file to write to"),
    ]:
        monkeypatch.setenv(store.VARIABLE, str(location))
        status, text = command("tune")
        assert (status, text.count("\n")) == (1, 1)
        assert message in text
    assert tuning_path.read_text() == newer


def test_every_op_has_a_probe():
    probes = measure.probes(list(registry.ops()), MODELS["small"], "float32")
    assert {probe.op for probe in probes} == registry.ops().keys()


@pytest.mark.thorough
def test_each_op_is_measured_with_the_real_clock(tuning_path, monkeypatch):
    def last_of_each_op(*arguments, probes=measure.probes):
        return {probe.op: probe for probe in probes(*arguments)}.values()

    monkeypatch.setattr(measure, "probes", last_of_each_op)
    # The conformance cases, which take most of the time, have their own tests.
    monkeypatch.setattr(measure.Tuner, "_conformance_failure", lambda *_: None)
    status, text = command("tune")
    assert status == 0, text
    (measured,) = store.read(tuning_path).values()
    assert len(measured) >= 7
    for results in measured.values():
        assert {result.kernel for result in results} == {"xla", "native"}
        assert all(result.seconds for result in results), text
