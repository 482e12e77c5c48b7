"""Kernels with `verify=True`, which prove themselves before their first use on a device."""

import functools
import json
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from device import support
from dispatch.commands import register, rms_norm

import portakern as pk
from portakern import _plugins
from portakern._dispatch.tuning import findings, records, sources, store, verification

pytestmark = pytest.mark.usefixtures("restored_registry")
X = np.full((3, 5), 2, np.float32)


@pytest.fixture(autouse=True)
def verdicts(tuning_path, monkeypatch):
    """The store, which starts empty."""
    monkeypatch.delenv(verification.VARIABLE, raising=False)
    new_process(monkeypatch)
    return tuning_path


def new_process(monkeypatch):
    records.reload()
    monkeypatch.setattr(findings, "_warned", set())


def stored_in(path):
    """Each result, with the key of its record."""
    return [
        (key, r) for key, kinds in store.read(path).items() for each in kinds.values() for r in each
    ]


def doubled(x, *, gain=2.0):
    return x * gain


def add_doubled(forward, **fields):
    op = pk.op(doubled, cases=[(jax.ShapeDtypeStruct((2, 4), jnp.float32),)])
    pk.register(op, platform="cpu", name="mine", forward=forward, verify=True, **fields)
    return op


def explained(function, *args):
    """The record of the one call, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (record,) = pk.explain(function, *args)
    return record, [str(warning.message) for warning in caught]


def test_a_right_kernel_is_tried_once_and_the_verdict_is_stored(verdicts, monkeypatch):
    def forward(x):
        shapes.append(x.shape)
        return x + x

    shapes = []
    op = add_doubled(forward)
    np.testing.assert_array_equal(op(X), 2 * X)
    assert shapes == [(2, 4), X.shape]
    assert "mine (verified)" in repr(pk.explain(op, X))
    ((key, result),) = stored_in(verdicts)
    assert (result.kernel, result.problem) == ("mine", None)
    assert jax.devices()[0].device_kind == "cpu" != key.device_kind

    new_process(monkeypatch)
    assert explained(op, X)[0].verification == "verified"
    assert len(shapes) == 2
    monkeypatch.setattr(jax, "__version__", "99")
    monkeypatch.setattr(sources, "_digests", {})
    new_process(monkeypatch)
    assert explained(op, X)[0].verification == "verified"
    assert len(shapes) == 3


def uncompilable(x):
    return jax.ffi.ffi_call("no_such_handler", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"forward": lambda x: x * 2.01}, "in result 0"),
        ({"forward": doubled, "backward": lambda cotangent, saved, x: cotangent}, "x's gradient"),
        ({"forward": uncompilable}, "no_such_handler"),
        ({"forward": lambda x: x[0]}, "but the op needs"),
    ],
)
def test_a_faulty_kernel_warns_once_and_the_next_takes_over(fields, cause):
    op = add_doubled(**fields, priority=1)
    pk.register(op, platform="cpu", name="next", forward=lambda x: -x)
    with pytest.warns(RuntimeWarning, match=f"'mine' failed verification.*{cause}") as caught:
        results = op(X), op(X[:1]), op(X.astype(np.float16))
    np.testing.assert_array_equal(results[0], -X)
    (warning,) = caught
    assert "report this" in str(warning.message)
    assert "portakern check --device cpu --op doubled --kernel mine" in str(warning.message)
    assert "failed verification" in explained(op, X)[0].rejected["mine"]
    with pytest.raises(ValueError, match="failed verification"):
        op(X, implementation="mine")


def test_an_option_is_tried_when_a_call_first_sets_it():
    op = add_doubled(lambda x, gain: x * 2, options=("gain",))
    assert explained(op, X)[0].kernel == "mine"
    record, caught = explained(functools.partial(op, gain=3.0), X)
    assert (record.kernel, len(caught)) == ("xla", 1)


def test_each_dtype_and_format_has_its_own_verdict():
    def forward(x, w):
        is_wrong = w.format == "int8" or x.dtype == jnp.float16
        return (x.astype(np.float32) @ w.dequantize() * (1 + is_wrong)).astype(x.dtype)

    def supports(call):
        return None if call.arrays[0].shape[0] <= 3 else "too many rows"

    pk.register(
        "matmul", platform="cpu", name="mine", forward=forward, supports=supports, verify=True
    )
    for dtype, format, kernel in [
        (np.float32, "int4", "mine"),
        (np.float32, "int8", "native"),
        (np.float16, "int4", "native"),
    ]:
        w = jax.eval_shape(functools.partial(pk.quantize, format=format), jnp.ones((64, 16)))
        assert explained(pk.matmul, jax.ShapeDtypeStruct((3, 64), dtype), w)[0].kernel == kernel


def test_a_kernel_that_takes_no_case_is_tried_on_the_call_itself():
    def supports(call):
        return None if call.arrays[0].shape[-1] == 5 else "only 5 features"

    register("mine", functools.partial(rms_norm, factor=2), supports=supports, verify=True)
    record, (warning,) = explained(pk.rms_norm, X)
    assert record.kernel == "native"
    assert "rms_norm_call_float32" in warning


def test_it_is_tried_in_the_middle_of_any_trace():
    op = add_doubled(lambda x: x * 3)
    mesh = jax.make_mesh((3,), ("rows",), devices=jax.devices()[:3])
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    with jax.set_mesh(mesh), jax.debug_nans(True), pytest.warns(RuntimeWarning, match="result 0"):
        found = jax.jit(jax.vmap(jax.value_and_grad(lambda row: op(row).sum())))(x)
    np.testing.assert_array_equal(found[0], 2 * X.sum(1))


def test_it_can_be_switched_off_and_needs_the_chip(verdicts, monkeypatch):
    op = add_doubled(jnp.negative)
    (record,) = pk.explain(op, X, chip="another chip")
    assert (record.kernel, record.verification) == ("mine", "not verified: the chip is not here")
    monkeypatch.setenv("PORTAKERN_VERIFY", "off")
    assert explained(op, X)[0].verification == "not verified: PORTAKERN_VERIFY is off"
    np.testing.assert_array_equal(op(X), -X)
    assert not verdicts.exists()


def test_an_edited_kernel_is_tried_again():
    for factor, kernel in ((3, "xla"), (2, "mine")):
        op = add_doubled(lambda x, factor=factor: x * factor)
        assert explained(op, X)[0].kernel == kernel


def test_a_store_that_is_damaged_or_cannot_be_written_costs_only_another_try(verdicts, monkeypatch):
    op = add_doubled(jnp.negative)
    explained(op, X)
    for text in ("", "[]", '{"problem": null}'):
        verdicts.write_text(text)
        new_process(monkeypatch)
        assert explained(op, X)[0].kernel == "xla"
        assert len(stored_in(verdicts)) == 1
    monkeypatch.setenv(store.VARIABLE, str(verdicts / "below"))
    new_process(monkeypatch)
    assert explained(op, X)[0].kernel == "xla"


def test_every_built_in_kernel_that_has_not_run_on_hardware_verifies():
    backends = _plugins.backends().values()
    pairs = {(backend.platform, k.verify) for backend in backends for k in backend.kernels}
    assert pairs == {("cpu", False), ("cuda", True), ("tpu", True)}


@pytest.mark.thorough
def test_on_a_plugin_and_in_a_job_all_processes_reach_one_choice(tmp_path):
    support.install_plugin(tmp_path, "acme")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(index):
        settings = {store.VARIABLE: str(tmp_path / f"{index}.json"), "JAX_PLATFORMS": "cpu,acme"}
        settings["PORTAKERN_AUTOTUNE"] = ""
        arguments = "-m", "dispatch.verifying_process", address, str(index)
        output = support.run_python(*arguments, path=tmp_path, timeout=600, **settings)
        return json.loads(output.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, range(2)))
    for result in results:
        assert result["race"]["rejected"]["wrong"].startswith("it failed in its race: its error")
        assert result["float32"] == {"kernel": "anvil", "values": [1.0], "warnings": []}
        assert (result["float16"]["kernel"], result["float16"]["values"]) == ("xla", [1.0])
        (warning,) = result["float16"]["warnings"]
        assert "--device acme --op rms_norm --kernel anvil" in warning
    assert "(process 1)" in results[0]["float16"]["warnings"][0]
    # Each process finds another kernel slow, and the first one's clock decides for both.
    assert results[0]["race"] == results[1]["race"]
    assert results[0]["race"]["kernel"] != "slow on 0"
    assert results[0]["race"]["times"].keys() == {"slow on 0", "slow on 1", "xla"}
    # A machine keeps only what it found itself.
    for index, failures in enumerate((0, 1)):
        stored = stored_in(tmp_path / f"{index}.json")
        assert [key.platform for key, result in stored if result.kernel == "anvil"] == ["acme"] * 2
        assert sum(bool(result.problem) for _, result in stored) == failures + 1
