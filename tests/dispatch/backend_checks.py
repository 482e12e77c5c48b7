"""Checks that test_backends.py runs in order in one process, with a real plugin installed."""

import sys
import warnings

import jax
import numpy as np
import pytest
from device.support import report_checks
from dispatch import decoding_table, paged_table
from dispatch.helpers import assert_close, compiled, native_calls
from dispatch.op_table import ROWS
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import portakern as pk

X = np.arange(16, dtype=np.float32).reshape(4, 4)


def check_backends_load_on_first_use_and_each_bad_one_warns_once():
    assert not {"dispatch.vendors", "portakern._backends.cpu"} & set(sys.modules)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(jax.jit(pk.matmul)(X, X), X @ X)
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == 5, messages
    for parts in [
        ("'missing' failed to load", "ModuleNotFoundError"),
        ("'nameless' failed to load", "platform must be a name"),
        ("'lone_kernel' failed to load", "kernels must be a tuple or a list"),
        ("'kernel_list' failed to load", "must give a portakern.Backend, not list"),
        ("careless", "Kernel records", "'convolution'", "options", "'native'", "named 'careless'"),
    ]:
        assert any(all(part in message for part in parts) for message in messages), parts


def check_the_sound_kernels_of_a_careless_backend_run():
    assert_close(pk.layer_norm(X), X * 2)


def check_an_entry_point_may_call_register():
    assert_close(pk.rope(X[None, None], np.zeros(1, np.int32)), -X[None, None])


def check_one_jitted_function_takes_each_platform_its_own_kernel():
    on_acme, f = jax.device_put(X, jax.devices("acme")[1]), jax.jit(pk.rms_norm)
    assert_close(f(on_acme), X * 2)
    assert f(on_acme).devices() == on_acme.devices()
    assert_close(f(X), pk.rms_norm(X, implementation="xla"))
    assert_close(jax.grad(lambda x: f(x).sum())(on_acme), np.full_like(X, 5))
    assert [pk.explain(f, x)[0].kernel for x in (on_acme, X)] == ["anvil", "native"]
    rejected = pk.explain(pk.matmul, on_acme, on_acme)[0].rejected
    assert rejected["native"] == "it runs on cpu, not acme"
    assert rejected["anvil"] == jax.devices("acme")[0].device_kind
    with pytest.raises(ValueError, match="it runs on cpu, not acme"):
        pk.matmul(on_acme, on_acme, implementation="native")


def check_a_platform_named_in_capitals_gets_its_kernels():
    chips = []
    pk.register("rms_norm", platform="METAL", name="m", forward=abs, supports=chips.append)
    assert_close(pk.rms_norm(jax.device_put(-X, jax.devices("METAL")[0])), X)
    assert {call.chip for call in chips} == {jax.devices("METAL")[0].device_kind}


def check_every_op_runs_on_the_plugin():
    for row in (*ROWS, *paged_table.ROWS, *decoding_table.ROWS):
        args = jax.device_put(row.arguments(), jax.devices("acme")[0])
        program = compiled(row.op, *args)
        assert not native_calls(program.as_text())
        assert_close(program(*args), compiled(row.plain, *row.arguments())(*row.arguments()))


def check_one_exported_module_serves_the_plugin_and_the_cpu():
    native = [jax.export.DisabledSafetyCheck.custom_call("portakern_norm")]
    export = jax.export.export(
        jax.jit(pk.rms_norm), platforms=("acme", "cpu"), disabled_checks=native
    )
    exported = export(X)
    assert_close(exported.call(jax.device_put(X, jax.devices("acme")[0])), X * 2)
    assert_close(exported.call(X), pk.rms_norm(X))


def check_automatic_sharding_on_the_plugin_keeps_the_kernel():
    x = jax.device_put(X, NamedSharding(Mesh(jax.devices("acme"), ("batch",)), P("batch")))
    assert pk.explain(pk.rms_norm, x)[0].kernel == "anvil"
    program = compiled(jax.value_and_grad(lambda x: pk.rms_norm(x).sum()), x)
    assert_close(program(x), (X.sum() * 2, np.full_like(X, 5)))
    assert "all-gather" not in program.as_text()


if __name__ == "__main__":
    report_checks(globals())
