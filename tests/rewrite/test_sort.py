"""Sorts give XLA's very order, and only the CPU runs them another way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import native_calls
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from layers.support import jit, normal
from rewrite.support import changed, integers, with_gradients

import portakern as pk


def awkward(dtype, *shape):
    """Many ties, and each kind of extreme value."""
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        pool = np.array([limits.min, limits.max, 0, 1, limits.max // 2, limits.max // 2 + 1], dtype)
        return rng.choice([*pool, *rng.integers(limits.min, limits.max, 50, dtype)], shape)
    tiny = float(jnp.finfo(dtype).smallest_subnormal)
    pool = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, tiny, -tiny, *rng.normal(size=20)]
    return rng.choice(pool, shape).astype(jnp.dtype(dtype))


def assert_same(function, *args, ops):
    assert changed(function, *args) == ops
    program = jit(pk.accelerate(function)).lower(*args).compile()
    assert "portakern_argsort" in native_calls(program.as_text())
    assert " sort(" not in program.as_text()
    results = (jax.tree.leaves(each) for each in (program(*args), jit(function)(*args)))
    for got, wanted in zip(*results, strict=True):
        assert jax.typeof(got) == jax.typeof(wanted)
        if jnp.issubdtype(got.dtype, jnp.floating):
            got, wanted = np.float64(got), np.float64(wanted)
            np.testing.assert_array_equal(np.signbit(got), np.signbit(wanted))
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    "dtype",
    ["float32", "bfloat16", "float16", "float64", "bool", "int8", "int32", "uint32", "uint64"],
)
def test_every_dtype(dtype):
    def sorts(x):
        top = [] if dtype == "bool" else lax.top_k(x, 300)
        return jnp.sort(x), jnp.argsort(x, 0, descending=True), top

    with jax.enable_x64("64" in dtype):
        ops = {"sort": 2} | ({} if dtype == "bool" else {"top_k": 1})
        assert_same(sorts, awkward(dtype, 12, 700), ops=ops)


def test_several_keys():
    arrays = integers(3, 5000), awkward("float32", 5000), normal(5000)
    assert_same(lambda *arrays: lax.sort(arrays, num_keys=2), *arrays, ops={"sort": 1})


def test_a_permutation():
    def shuffled(key):
        return jax.random.permutation(key, 3000)

    assert_same(shuffled, jax.random.key(1), ops={"sort": 2})


def test_gradients_under_vmap():
    def sorts(x):
        return jnp.sort(x, 0), lax.top_k(x, 20)[0]

    x = np.round(normal(3, 200, 30))
    assert changed(sorts, x[0]) == {"sort": 1, "top_k": 1}
    both = [jit(with_gradients(jax.vmap(f)))(x) for f in (pk.accelerate(sorts), sorts)]
    jax.tree.map(np.testing.assert_array_equal, *both)


def test_each_device_sorts_its_own_rows():
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
    x = jax.device_put(normal(8, 1000), NamedSharding(mesh, P("rows")))
    assert_same(jnp.sort, x, ops={"sort": 1})
    assert "all-" not in jit(pk.accelerate(jnp.sort)).lower(x).compile().as_text()
    per_shard = jax.shard_map(mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    assert_same(per_shard(jnp.sort), x, ops={"sort": 1})
    np.testing.assert_array_equal(jit(pk.accelerate(per_shard(jnp.argsort)))(x), np.argsort(x))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_keep_the_code(platform):
    def sorts(x):
        return jnp.sort(x), lax.top_k(x, 50)

    x = jax.ShapeDtypeStruct((64, 100), "bfloat16")
    assert changed(sorts, x) == {"sort": 1, "top_k": 1}
    ours, theirs = (
        jax.jit(f).trace(x).lower(lowering_platforms=(platform,)).as_text()
        for f in (pk.accelerate(sorts), sorts)
    )
    for word in ("stablehlo.sort", "chlo.top_k", "gather", "bitcast", "custom_call"):
        assert ours.count(word) == theirs.count(word), word


def test_what_is_left():
    x = normal(8, 1000)
    assert not changed(lambda x: jnp.argsort(x, stable=False), x)
    assert not changed(lambda x: lax.top_k(x, 2), x)
    assert not changed(jnp.sort, x * 1j)
    assert not changed(jnp.sort, x[0, :10])
