"""Group, instance and batch norms, as the libraries write them."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layers.support import assert_close, jit, normal
from rewrite.support import arguments_of, changed, check, reasons, with_gradients

import portakern as pk

X = normal(3, 4, 5, 12) + 1


def like(types):
    return jax.tree.map(lambda x: normal(*x.shape, seed=1) + 2, types)


def linen(layer, x=X, then=lambda y: y):
    def function(variables, x):
        y, state = layer.apply(variables, x, mutable=["batch_stats"])
        return then(y), state

    return function, like(jax.eval_shape(layer.init, jax.random.key(0), x)), x


def haiku(make):
    layer = hk.without_apply_rng(hk.transform(lambda x: make()(x)))
    return layer.apply, like(jax.eval_shape(layer.init, jax.random.key(0), X)), X


def equinox(groups):
    layer = like(jax.eval_shape(lambda: eqx.nn.GroupNorm(groups, 4)))
    return lambda layer, x: jax.vmap(layer)(x), layer, X


def as_in_keras(weights, x):
    groups = x.reshape(*x.shape[:-1], 3, 4)
    gamma, beta = (w.reshape(1, 1, 1, 3, 4) for w in weights)
    inverse = jax.lax.rsqrt(groups.var((1, 2, 4), keepdims=True) + 1e-3) * gamma
    shift = -groups.mean((1, 2, 4), keepdims=True) * inverse + beta
    return (groups * inverse + shift).reshape(x.shape)


GROUP_NORMS = {
    "linen": lambda: linen(nn.GroupNorm(3)),
    "one_example": lambda: linen(nn.GroupNorm(3, use_fast_variance=False), X[:1]),
    "no_weights": lambda: linen(nn.GroupNorm(4, use_bias=False, use_scale=False)),
    "instance": lambda: linen(nn.InstanceNorm()),
    "haiku": lambda: haiku(lambda: hk.GroupNorm(3)),
    "keras": lambda: (as_in_keras, [normal(12, seed=1), normal(12, seed=2)], X),
}
BATCH_NORM = functools.partial(nn.BatchNorm, use_running_average=False, momentum=0.5)


@pytest.mark.parametrize("name", GROUP_NORMS)
def test_a_group_norm_is_found(name):
    check(*GROUP_NORMS[name](), ops={"group_norm": 1})


@pytest.mark.parametrize(
    ("options", "then", "activation"),
    [
        ({}, nn.relu6, "relu6"),
        ({"use_fast_variance": False}, nn.relu, "relu"),
        ({"use_bias": False, "use_scale": False}, lambda y: jnp.maximum(y, 0), None),
        ({}, lambda y: y + nn.relu(y), None),
    ],
)
def test_a_batch_norm_is_found_and_keeps_its_running_averages(options, then, activation):
    call = linen(BATCH_NORM(**options), then=then)
    check(*call, ops={"batch_norm": 1})
    assert arguments_of(*call)["activation"] == activation


def test_channels_that_come_first_are_not_moved():
    for groups in (2, 4):
        check(*equinox(groups), ops={"layer_norm": 1})
    assert not changed(*linen(BATCH_NORM(axis=1)))


def test_an_nnx_batch_norm_updates_its_averages():
    ours, theirs = (nnx.BatchNorm(12, rngs=nnx.Rngs(0)) for _ in range(2))
    fast = pk.accelerate(lambda layer, x: layer(x))
    assert [finding.op for finding in fast.report(ours, X).changed] == ["batch_norm"]
    assert_close((fast(ours, X), nnx.state(ours)), (theirs(X), nnx.state(theirs)), 2e-5)
    assert (ours.mean[...] > 0).all()


def test_a_scale_for_each_example_is_no_group():
    def modulated(x, scale, shift):
        return jax.nn.standardize(x) * scale[:, None] + shift[:, None]

    assert changed(modulated, X[:, 0], X[:, 1, 0], X[:, 2, 0]) == {"layer_norm": 1}


def test_statistics_that_are_printed_stay_in_their_place():
    def printing(x):
        mean = x.mean((0, 1, 2))
        jax.debug.print("{}", mean)
        return (x - mean) * jax.lax.rsqrt(jnp.square(x - mean).mean((0, 1, 2)) + 0.1)

    assert not changed(printing, X)
    assert "has an effect" in reasons(printing, X)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered(kind):
    function, variables, x = linen(BATCH_NORM(), X[:2], nn.relu)
    want = jit(with_gradients(function))(variables, x)
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(kind,))
    with jax.set_mesh(mesh):
        x = jax.device_put(x, jax.P("batch"))
        program = jax.jit(with_gradients(pk.accelerate(function))).lower(variables, x).compile()
        assert_close(jax.tree.map(np.asarray, program(variables, x)), want, 2e-5)
    assert "all-gather" not in program.as_text()
