"""Dispatch follows the tuning file. Every later version must still read tuning_v1.json as it is."""

import concurrent.futures
import dataclasses
import json
import os
from pathlib import Path

import jax
import pytest

import portakern as pk
from portakern._dispatch import choice
from portakern._dispatch.tuning import records, store
from portakern._dispatch.tuning.store import Key, Result

SAMPLE = Path(__file__).with_name("tuning_v1.json").read_text()
KEY = Key("acme", "Acme One", "0.1.0", "0.10.2")
MEASURED = {'{"op": "rope"}': [Result("xla", {}, 0.5)]}


@pytest.fixture(autouse=True)
def _acme(tuning_path, restored_registry, monkeypatch):
    """A platform with the sample's kernels and versions."""
    monkeypatch.setattr(store, "key_for", lambda p, chip: Key(p, chip, "0.1.0", "0.10.2"))

    def blocks(call):
        return [{"block": 32}, {"block": 64}] if call.arrays[0].shape[1] == 8 else [{"block": 64}]

    pk.register("rms_norm", platform="acme", name="anvil", forward=abs, configure=blocks)
    pk.register("rms_norm", platform="acme", name="rocket", forward=abs, priority=1)
    pk.register("matmul", platform="acme", name="anvil", forward=abs, options=["input_format"])


def record(rows=1, width=8, dtype="float32", chip="Acme One", function=pk.rms_norm):
    x = jax.ShapeDtypeStruct((rows, width), dtype)
    return pk.explain(function, x, platform="acme", chip=chip)[0]


def test_version_1_is_followed(tuning_path):
    tuning_path.write_text(SAMPLE)
    assert (record().kernel, record().settings) == ("anvil", {"block": 64})
    assert "failed in `portakern tune`: its error is 0.5" in record(8).rejected["rocket"]
    assert record(129).kernel == "xla"
    assert record(129).rejected["anvil"] == "xla was fastest in `portakern tune`"
    w = jax.eval_shape(lambda w: pk.quantize(w, "int4"), jax.ShapeDtypeStruct((32, 16), "float32"))
    x = jax.ShapeDtypeStruct((9, 32), "float32")
    with pk.assume_chips(acme="Acme One"):
        records = pk.explain(
            lambda x, w: [pk.matmul(x, w, input_format="int8"), pk.matmul(x, w)],
            x,
            w,
            platform="acme",
        )
    assert [each.kernel for each in records] == ["xla", "anvil"]


def test_what_was_not_measured_goes_by_priority(tuning_path):
    tuning_path.write_text(SAMPLE)
    others = record(9), record(dtype="bfloat16"), record(chip="Acme Two")
    assert {each.kernel for each in others} == {"rocket"}
    pk.register("rms_norm", platform="acme", name="newer", forward=abs, priority=2)
    assert record().kernel == "newer"


def test_a_named_kernel_wins_over_the_file_and_takes_its_settings(tuning_path):
    tuning_path.write_text(SAMPLE)
    with pk.use("anvil"):
        assert (record(129).kernel, record().settings) == ("anvil", {"block": 64})
    assert record(function=lambda x: pk.rms_norm(x, implementation="rocket")).kernel == "rocket"


def test_a_kernel_that_offers_only_failed_settings_is_passed_over(tuning_path):
    tuning_path.write_text(SAMPLE.replace("0.002", "0.0001"))
    assert record(129).kernel == "anvil"
    assert "RESOURCE_EXHAUSTED" in record(129, width=16).rejected["anvil"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(tuning_path, encoding):
    tuning_path.write_text(SAMPLE, encoding, newline="\r\n")
    assert record().kernel == "anvil"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "damaged.*not valid JSON"),
        (SAMPLE[:500], "damaged.*not valid JSON"),
        ("[]", 'damaged.*lacks "format"'),
        (SAMPLE.replace("1.5e-05", '"fast"'), "damaged.*must be a number, got 'fast'"),
        (SAMPLE.replace("1.5e-05", "NaN"), "damaged.*must be a time"),
        (SAMPLE.replace('"calls"', '"cals"'), 'damaged.*"calls" is missing'),
        (SAMPLE.replace('"version": 1', '"version": 2'), "format version 2.*Upgrade"),
        (SAMPLE.replace("0.1.0", "0.0.9"), "stale.*portakern 0.0.9"),
        (SAMPLE.replace("0.10.2", "0.9.0"), "stale.*jaxlib 0.9.0"),
    ],
    ids=range(9),
)
def test_a_damaged_or_stale_file_is_ignored_with_one_warning(tuning_path, text, message):
    tuning_path.write_text(text)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert record().kernel == record(129).kernel == "rocket"
    assert len(caught) == 1
    assert str(tuning_path) in str(caught[0].message)


def test_a_kernel_that_is_gone_gets_one_warning(tuning_path):
    tuning_path.write_text(SAMPLE.replace("rocket", "gone"))
    with pytest.warns(RuntimeWarning, match="stale.*'gone'") as caught:
        assert record().kernel == record(129).kernel == "rocket"
    assert len(caught) == 1


def test_off_turns_it_off_and_the_default_is_in_the_cache(tuning_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tuning_path.parent))
    (tuning_path.parent / "portakern").mkdir()
    (tuning_path.parent / "portakern" / "tuning.json").write_text(SAMPLE)
    monkeypatch.setenv(store.VARIABLE, "off")
    assert record().kernel == "rocket"
    monkeypatch.delenv(store.VARIABLE)
    before = choice.fingerprint()
    records.reload()
    assert record().kernel == "anvil"
    assert choice.fingerprint() != before


def test_an_update_keeps_everything_else(tuning_path):
    tuning_path.write_text(json.dumps(json.loads(SAMPLE) | {"note": "mine"}))
    before = store.read(tuning_path)[KEY]
    keys = [KEY, *(dataclasses.replace(KEY, device_kind=str(i)) for i in range(7))]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: store.update(tuning_path, key, MEASURED), keys))
    assert store.read(tuning_path) == dict.fromkeys(keys, MEASURED) | {KEY: before | MEASURED}
    assert json.loads(tuning_path.read_text())["note"] == "mine"


def test_a_write_that_is_cut_short_leaves_the_old_file(tuning_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    tuning_path.write_text(SAMPLE)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.update(tuning_path, KEY, MEASURED)
    assert [path.read_text() for path in tuning_path.parent.iterdir()] == [SAMPLE]


def test_each_damaged_file_is_kept_beside_the_new_one(tuning_path):
    backups = []
    for text in ("{first", "{second"):
        tuning_path.write_text(text)
        backups.append(store.update(tuning_path, KEY, MEASURED))
    assert [backup.read_text() for backup in backups] == ["{first", "{second"]
    assert store.read(tuning_path) == {KEY: MEASURED}
