"""Compiles the kernels with the real TPU compiler."""

import itertools

import jax
import pytest
from tpu import calls
from tpu.calls import AWKWARD, EXTREME, MODELS, WITH_MODS, kernels_in
from tpu.compiler import compile_for, devices_of

import portakern as pk
from portakern._backends.tpu.chips import CHIPS
from portakern._dispatch import choice

pytestmark = pytest.mark.compiles


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", MODELS | AWKWARD | WITH_MODS)
def test_a_call_compiles_for_every_chip(name, chip):
    compile_for(chip, (MODELS | AWKWARD | WITH_MODS)[name])


# The two with the least VMEM, which have one size of matrix unit each.
@pytest.mark.parametrize(("name", "chip"), list(zip(EXTREME, itertools.cycle(("v5p", "7x")))))
def test_a_call_at_the_edge_of_what_is_accepted_compiles(name, chip):
    compile_for(chip, EXTREME[name])


@pytest.mark.parametrize("index", [1, 2])
@pytest.mark.parametrize("name", ["attention_decoding", "int4_decoding", "int8_training"])
def test_the_settings_that_tuning_tries_compile(name, index, monkeypatch):
    offered = choice.offered
    monkeypatch.setattr(choice, "offered", lambda *call: [offered(*call)[index]])
    jax.clear_caches()
    compile_for("7x", MODELS[name])


def test_64_bit_mode_reaches_no_kernel():
    with jax.enable_x64():
        for name in ("attention_odd", "decoding_odd", "experts_odd", "loss_int4", "paged_odd"):
            compile_for("v6e", AWKWARD[name])


def test_each_shard_of_a_mesh_gets_the_kernels():
    mesh = jax.sharding.Mesh(devices_of("v6e"), ("x",), axis_types=jax.sharding.AxisType.Explicit)
    x = jax.ShapeDtypeStruct((64, 256), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P("x")))
    w = jax.tree.map(
        lambda leaf: leaf.update(sharding=jax.NamedSharding(mesh, jax.P())),
        calls.weight("int4", 256, 128),
    )
    by_hand = jax.shard_map(
        pk.matmul, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
    )
    for function in (pk.matmul, by_hand):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            step = jax.jit(jax.value_and_grad(lambda x, w, f=function: f(x, w).sum()))
            lowered = step.lower(x, w)
        assert kernels_in(lowered.as_text()) == {"matmul", "matmul_transposed"}
        assert "all-gather" not in lowered.compile().as_text()
