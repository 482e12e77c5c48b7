"""Random bits are the same bits, and only the CPU draws them another way."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from layers.support import assert_close, normal
from rewrite.support import changed, with_gradients

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")
KEY, SHAPE = random.key(7), (8, 24, 40)


def assert_same(function, *args, draws=1):
    assert changed(function, *args) == {"random_bits": draws}
    got, wanted = jax.jit(pk.accelerate(function))(*args), jax.jit(function)(*args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


def lowered(function, platform, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def mask(key):
    return random.bernoulli(key, 0.7, SHAPE)


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_every_width(dtype, partitionable):
    with jax.threefry_partitionable(partitionable), jax.enable_x64(dtype == "uint64"):
        assert_same(lambda key: random.bits(key, (41, 35, 3), dtype), KEY)


def test_the_setting_inside_the_function_counts():
    def draw(key):
        with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
            return random.bits(key, SHAPE)

    assert_same(draw, KEY)


def test_samplers_with_a_raw_key():
    def draw(key, chances):
        return (
            random.bernoulli(key, chances, SHAPE),
            random.uniform(key, SHAPE, "bfloat16", -2, 3),
            random.normal(key, SHAPE),
            random.categorical(key, jnp.zeros(SHAPE)),
            random.randint(key, SHAPE, 0, 1000),
        )

    assert_same(draw, random.PRNGKey(3), np.linspace(0, 1, 40, dtype="float32"), draws=6)


def test_under_vmap_and_scan():
    keys = random.split(KEY, (2, 3))
    assert_same(jax.vmap(jax.vmap(mask), 1, 2), keys)
    assert_same(lambda keys: jax.lax.map(mask, keys), keys[0])
    outside = jax.vmap(pk.accelerate(mask))(keys[0])
    np.testing.assert_array_equal(outside, jax.vmap(mask)(keys[0]))


def test_gradients_under_checkpoint():
    @jax.checkpoint
    def noisy(x, spread, key):
        x = nn.Dropout(0.25, deterministic=False).apply({}, x, rngs={"dropout": key})
        return jnp.sin(x + spread * random.normal(key, SHAPE))

    args = normal(*SHAPE), np.float32(0.5), KEY
    assert changed(noisy, *args) == {"random_bits": 2}
    assert_close(*(jax.jit(with_gradients(f))(*args) for f in (pk.accelerate(noisy), noisy)))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_each_device_draws_its_own_part(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    spec = P("a", None, "b")
    placed = {"out_sharding": spec} if kind == AxisType.Explicit else {}

    def drop(x, key):
        return jnp.where(random.bernoulli(key, 0.7, SHAPE, **placed), x, 0)

    with jax.set_mesh(mesh):
        args = jax.device_put(normal(*SHAPE), NamedSharding(mesh, spec)), random.key(7)
        assert_same(drop, *args)
        text = jax.jit(pk.accelerate(drop)).lower(*args).compile().as_text()
    assert "all-" not in text
    assert "[8,24,40]" not in text.partition("\n")[2]


def test_under_shard_map():
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (AxisType.Explicit,))):
        keys = jax.reshard(random.split(random.key(7), 4), P("a"))
        assert_same(jax.shard_map(lambda keys: mask(keys[0]), out_specs=P("a")), keys)
        assert_same(jax.vmap(mask), keys)


def test_a_mask_is_drawn_once_and_in_no_loop(optimised):
    def loss(w, x, key):
        y = jnp.where(mask(key), x @ w, 0)
        return ((y / y.std(-1, keepdims=True)) ** 3).sum()

    step = jax.jit(jax.value_and_grad(pk.accelerate(loss)))
    text = step.lower(normal(40, 40), normal(*SHAPE), KEY).compile().as_text()
    assert " while(" not in text
    assert 20 <= text.count(" xor(") < 40  # A hash has 20 rounds.


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_keep_the_code(platform):
    ours, theirs = (lowered(f, platform, KEY) for f in (pk.accelerate(mask), mask))
    for word in ("threefry2x32", "stablehlo.xor", "stablehlo.iota", "custom_call", "barrier"):
        assert ours.count(word) == theirs.count(word), word


def test_what_is_left():
    assert not changed(mask, random.key(7, impl="rbg"))
    assert not changed(lambda key: random.normal(key, (16,)), KEY)
