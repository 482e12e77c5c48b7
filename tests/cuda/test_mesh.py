"""XLA's GPU compiler calls back for each shard's kernel under automatic sharding."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from cuda import compiler
from cuda.worker import Worker

import portakern as pk

pytestmark = pytest.mark.compiles


def compiled_on_four_chips(name, sm):
    mesh = jax.sharding.Mesh(compiler.topology(sm, 4).devices, ("x",))

    def placed(array, sharding):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    def floats(shape, *spec):
        return placed(
            jax.ShapeDtypeStruct(shape, "bfloat16"), jax.NamedSharding(mesh, jax.P(*spec))
        )

    if name == "columns":
        w = jax.eval_shape(lambda: pk.quantize(jnp.ones((512, 1024)), "int4"))
        w = jax.tree.map(placed, w, w.leaf_shardings(jax.NamedSharding(mesh, jax.P(None, "x"))))
        function, args = pk.matmul, (floats((16, 512)), w)
    else:
        function, args = pk.dot_product_attention, [floats((1, 1024, 4, 128), None, "x")] * 3
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_device(mesh.devices[0]):
        lowered = jax.jit(function).lower(*args)
    return lowered.as_text(), lowered.compile().as_text()


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker(compiler.prepare)) as worker:
        yield worker


@pytest.mark.parametrize(("name", "sm"), [("columns", 90), ("columns", 80), ("sequence", 90)])
def test_a_kernel_runs_on_each_shard(worker, name, sm):
    lowered, compiled = worker.on(sm)(compiled_on_four_chips, name, sm)
    assert "PortakernPartitioned" in lowered
    assert "PortakernPartitioned" not in compiled
    assert "custom_call_target" in compiled
    assert "all-gather" not in compiled
    assert ("collective-permute" in compiled) == (name == "sequence")
