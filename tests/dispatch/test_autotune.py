"""The race at a call's first use, with given times in place of the clock's."""

import functools
import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.commands import command, register, rms_norm
from dispatch.helpers import native_calls

import portakern as pk
from portakern._backends.cpu import library
from portakern._dispatch import registry
from portakern._dispatch.rules import stand_in
from portakern._dispatch.site import batch_invariant
from portakern._dispatch.tuning import autotune, findings, race, records, store
from portakern._trials import table
from portakern._trials.case import Draw
from portakern._trials.probe import MODELS, Model
from portakern._trials.weights import USUAL_KINDS, weight_of

pytestmark = pytest.mark.usefixtures("restored_registry", "unoptimised")
X = jax.ShapeDtypeStruct((1024, 512), "float32")


class Clock:
    """Gives each candidate the time that `seconds` has for its label, or else 1."""

    def __init__(self, monkeypatch):
        self.seconds, self.races = {}, []
        compiled = race.Race._compiled

        def labelled(own, candidate):
            run = compiled(own, candidate)
            run.label, run.race = candidate.label, own
            return run

        def in_turns(runs, deadline):
            self.races.append(runs[0].race)
            return [self.seconds.get(run.label, 1) for run in runs]

        monkeypatch.setattr(race.Race, "_compiled", labelled)
        monkeypatch.setattr(race, "seconds_in_turns", in_turns)


@pytest.fixture(autouse=True)
def clock(tuning_path, monkeypatch):
    monkeypatch.setenv(autotune.VARIABLE, "on")
    monkeypatch.setattr(autotune, "_SECONDS", 600)
    monkeypatch.setattr(findings, "_warned", set())
    return Clock(monkeypatch)


def chosen(x=X, function=pk.rms_norm):
    return pk.explain(function, x)[0]


def test_a_slow_kernel_of_high_priority_loses_and_a_second_process_races_nothing(clock):
    register("slow", priority=5)
    clock.seconds = {"slow": 3, "xla": 2}
    assert native_calls(jax.jit(pk.rms_norm).lower(X).as_text())
    records.reload()
    record = chosen()
    assert (record.kernel, record.times) == ("native", {"native": 1, "xla": 2, "slow": 3})
    assert record.rejected == {"slow": "native was fastest in its race"}
    assert "native 1e+03, xla 2e+03" in repr(pk.explain(pk.rms_norm, X))
    assert len(clock.races) == 1


@pytest.mark.parametrize(("seconds", "kernel"), [(0.95, "native"), (0.9, "xla")])
def test_only_a_clear_win_leaves_the_default(clock, seconds, kernel):
    clock.seconds = {"xla": seconds}
    assert chosen().kernel == kernel


@pytest.mark.parametrize(
    "forward",
    [
        functools.partial(rms_norm, factor=1.01),
        lambda x, **_: x * np.nan,
        lambda x, **_: jax.ffi.ffi_call("no_such_handler", X)(x),
    ],
)
def test_a_wrong_kernel_is_never_chosen(clock, forward):
    register("wrong", forward, priority=5)
    clock.seconds = {"wrong": 0.01}
    with pytest.warns(RuntimeWarning, match="'wrong' failed its race") as caught:
        np.testing.assert_allclose(pk.rms_norm(jnp.ones(X.shape)), 1, rtol=1e-5)
    assert len(caught) == 1
    assert chosen().rejected["wrong"].startswith("it failed in its race")


def test_a_call_with_a_gradient_is_raced_with_it(clock):
    register("mine", backward=lambda cotangent, saved, x, **_: cotangent, priority=5)
    assert chosen().kernel == "mine"
    with pytest.warns(RuntimeWarning, match="'mine' failed its race"):
        found = pk.explain(jax.grad(lambda x: jnp.sin(pk.rms_norm(x)).sum()), X)
    assert [(r.direction, r.kernel) for r in found] == [
        ("forward", "native"),
        ("backward", "native"),
    ]
    assert len(clock.races) == 2


def test_settings_are_raced_while_there_is_time(clock, monkeypatch):
    def forward(x, *, block, **options):
        return rms_norm(x, factor=1 + (block == 1), **options)

    register("blocked", forward, configure=lambda call: [{"block": n} for n in (1, 2, 4, 8)])
    clock.seconds = {"blocked block=4": 0.5}
    assert (chosen().kernel, chosen().settings) == ("blocked", {"block": 4})
    monkeypatch.setattr(autotune, "_SECONDS", 0)
    assert chosen(X.update(shape=(8192, 512))).settings == {"block": 2}


def test_a_name_overrules_it_and_a_negative_priority_stays_out(clock):
    register("shy", priority=-1)
    clock.seconds = {"shy": 0.1, "xla": 0.5}
    with pk.use("native"):
        assert chosen().kernel == "native"
    assert not clock.races
    assert chosen().times.keys() == {"xla", "native"}
    assert chosen(function=functools.partial(pk.rms_norm, implementation="shy")).kernel == "shy"


def test_a_class_of_call_is_raced_once_and_a_small_one_never(clock):
    for rows in (1024, 1000, 1100, 64):
        chosen(X.update(shape=(rows, 512)))
    assert len(clock.races) == 1
    chosen(X.update(shape=(8192, 512)))
    chosen(X.update(dtype="bfloat16"))
    assert len(clock.races) == 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (autotune.VARIABLE, "off"),
        (store.VARIABLE, "off"),
        ("XLA_FLAGS", "--xla_gpu_deterministic_ops=true --xla_dump_hlo_as_text"),
        ("XLA_FLAGS", "--xla_gpu_exclude_nondeterministic_ops"),
        ("XLA_FLAGS", "--xla_gpu_autotune_level=0"),
    ],
)
def test_where_it_is_off_earlier_races_count_for_nothing(clock, monkeypatch, name, value):
    clock.seconds = {"xla": 0.5}
    assert chosen().kernel == "xla"
    monkeypatch.setenv(name, value)
    records.reload()
    assert (chosen().kernel, len(clock.races)) == ("native", 1)


def test_the_engine_and_an_absent_chip_get_no_race(clock):
    with batch_invariant(True):
        assert not chosen().times
    assert not pk.explain(pk.rms_norm, X, chip="another")[0].times


def test_by_default_it_is_on_where_the_kernels_were_not_measured(clock, monkeypatch):
    monkeypatch.delenv(autotune.VARIABLE)
    is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    is_measured = is_amd and library.load().instruction_set != "baseline"
    assert bool(chosen().times) != is_measured
    assert json.loads(command("info", "--json")[1])["tuning"]["autotuning"] == ["cpu"] * (
        not is_measured
    )
    monkeypatch.setenv(autotune.VARIABLE, "sometimes")
    with pytest.raises(ValueError, match="PORTAKERN_AUTOTUNE must be on or off, got 'sometimes'"):
        chosen()


def test_a_damaged_or_unwritable_store_costs_only_a_race(clock, tuning_path, monkeypatch):
    clock.seconds = {"xla": 0.5}
    tuning_path.write_text("{damaged")
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert chosen().kernel == "xla"
    records.reload()
    assert (chosen().kernel, len(clock.races)) == ("xla", 1)
    monkeypatch.setenv(store.VARIABLE, str(tuning_path / "below"))
    records.reload()
    assert (chosen().kernel, chosen().kernel, len(clock.races)) == ("xla", "xla", 2)


def test_stale_records_are_raced_again_in_silence(clock, tuning_path):
    key, sample = (
        store.key_for("cpu", "cpu"),
        Path(__file__).with_name("tuning_v1.json").read_text(),
    )
    tuning_path.write_text(sample.replace("Acme One", key.device_kind).replace("acme", "cpu"))
    before = store.read(tuning_path)
    with warnings.catch_warnings(action="error"):
        for factor in (1, 1.0, 1.0):
            registry._registered.clear()
            register("edited", functools.partial(rms_norm, factor=factor))
            assert chosen().times
    assert len(clock.races) == 2
    assert store.read(tuning_path).items() >= before.items()


def test_tune_does_it_ahead_of_time(clock, monkeypatch):
    monkeypatch.setitem(MODELS, "small", Model(64, 128, 2, 1, 96, 160, (1, 9, 130)))
    clock.seconds = {"xla": 0.5}
    assert command("tune", "--op=rms_norm")[0] == 0
    clock.races.clear()
    assert chosen().rejected == {"native": "xla was fastest in `portakern tune`"}
    assert not clock.races


def test_a_race_that_cannot_run_fails_nothing_and_stores_nothing(clock, tuning_path, monkeypatch):
    def greedy(x, **options):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    register("greedy", greedy)
    assert (chosen().kernel, chosen().times) == ("greedy", {})
    monkeypatch.setattr(stand_in, "get_memory_info", lambda device: (1000, 1000))
    assert not chosen(X.update(dtype="float16")).times
    assert not tuning_path.exists()


def test_a_huge_call_is_raced_on_a_part(clock):
    types = X.update(shape=(64, 4097, 1024)), X.update(shape=(1024, 50257))
    assert pk.explain(pk.matmul, *types)[0].times
    w, x = clock.races[0].arguments[0]
    assert 1 << 30 < x.size * w.shape[1] <= 1 << 31
    assert min(x.size // x.shape[-1], *w.shape) >= 256


def test_a_loss_is_cut_along_its_vocabulary_before_it_has_few_rows(clock):
    labels = X.update(shape=(2048,), dtype="int32")
    pk.explain(
        pk.linear_cross_entropy, X.update(shape=(2048, 576)), X.update(shape=(576, 49152)), labels
    )
    race = next(race for race in clock.races if race.op.name == "linear_cross_entropy")
    assert min(min(array.shape) for array in race.arguments[0]) >= 256


def test_an_op_of_your_own_is_raced_unless_it_has_integers(clock):
    op = pk.op(lambda x, y: x * y, name="scaled")
    pk.register(op, platform="cpu", name="mine", forward=jnp.multiply)
    assert pk.explain(op, X, X)[0].times
    assert not pk.explain(op, X, X.update(dtype="int32"))[0].times


def test_under_automatic_sharding_the_shards_follow_the_whole_calls_race(clock):
    register("slow", lambda x, **options: rms_norm(jnp.cos(jnp.arccos(x)), **options), priority=5)
    clock.seconds = {"slow": 3}
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    x = X.update(shape=(8192, 512), sharding=jax.NamedSharding(mesh, jax.P("rows")))
    assert native_calls(jax.jit(pk.rms_norm).lower(x).compile().as_text())
    assert len(clock.races) == 1


def racing_every_size(monkeypatch):
    monkeypatch.setattr(autotune, "_LEAST_WORK", 1)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", sorted(set(registry.ops()) - {"write_cache", "rope_write"}))
def test_every_native_kernel_passes_its_race(name, dtype, monkeypatch):
    """So the values that a race makes up are ones that the op takes."""
    racing_every_size(monkeypatch)
    probe = table.probes(registry.ops()[name], Model(64, 128, 2, 1, 96, 160, (1, 9, 130)), dtype)[
        -1
    ]
    types = [jax.eval_shape(maker, jax.random.key(0)) for maker in probe.makers]
    cotangent = jax.eval_shape(probe.function, *types)
    with warnings.catch_warnings(action="error"):
        record = pk.explain(probe.program, cotangent, *types)[0]
    assert record.times.keys() == ({"xla", "native"} if record.kernel == "native" else set())


@pytest.mark.parametrize("kind", [*USUAL_KINDS, "nvfp4", "mxfp8", "fp8_e5m2"], ids=str)
def test_a_quantized_weight_is_made_up_with_finite_products(kind, clock, monkeypatch):
    racing_every_size(monkeypatch)
    w = weight_of(kind, 256, 64)(Draw(np.random.default_rng(0), np.dtype("float16"), {}))
    assert pk.explain(pk.matmul, jax.ShapeDtypeStruct((3, 256), "float16"), w)[0].times
    (found,), _ = jax.jit(clock.races[0].program)(*clock.races[0].arguments)
    assert np.isfinite(found).all()
    assert np.abs(found).max() > 1e-3
