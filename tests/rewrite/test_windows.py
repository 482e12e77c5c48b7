"""Depthwise convolutions and pooling, as the libraries write them."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dispatch.helpers import native_calls
from layers.support import jit, normal
from rewrite.support import arguments_of, changed, check, reasons, with_gradients

import portakern as pk

IMAGES, TOKENS = normal(2, 7, 6, 8), normal(2, 9, 8)


def like(types):
    return jax.tree.map(lambda x: normal(*x.shape, seed=1), types)


def linen(x, window=(3, 3), features=8, **options):
    layer = nn.Conv(features, window, feature_group_count=8, **options)
    return layer.apply, like(jax.eval_shape(layer.init, jax.random.key(0), x)), x


def haiku(x, **options):
    layer = hk.without_apply_rng(hk.transform(lambda x: hk.DepthwiseConv2D(1, 3, **options)(x)))
    return layer.apply, like(jax.eval_shape(layer.init, jax.random.key(0), x)), x


def equinox(x):
    make = functools.partial(eqx.nn.Conv2d, 7, 7, 3, stride=2, padding=1, groups=7)
    layer = like(jax.eval_shape(make, key=jax.random.key(0)))
    return lambda layer, x: jax.vmap(layer)(x), layer, x


def shuffled(x):
    layout = ("HCNW", "OWIH", "WNHC")
    convolve = functools.partial(jax.lax.conv_general_dilated, feature_group_count=7)
    return lambda w, x: convolve(x, w, (1, 2), "SAME", None, None, layout), normal(7, 3, 1, 2), x


CONVOLUTIONS = {
    "linen": lambda: linen(IMAGES, strides=2),
    "linen_causal": lambda: linen(TOKENS, (4,), padding="CAUSAL", kernel_dilation=2),
    "linen_circular": lambda: linen(IMAGES, padding="CIRCULAR"),
    "linen_multiplier": lambda: linen(IMAGES, features=24, strides=2),
    "haiku_channels_first": lambda: haiku(IMAGES, data_format="NCHW"),
    "equinox": lambda: equinox(IMAGES),
    "any_layout": lambda: shuffled(IMAGES),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_depthwise_convolution_is_found(name):
    check(*CONVOLUTIONS[name](), ops={"depthwise_conv": 1})


def test_the_op_takes_in_the_padding_before_it():
    arguments = arguments_of(*linen(TOKENS, (4,), padding="CAUSAL"))
    assert (arguments["x"].shape, arguments["padding"]) == (TOKENS.shape, ((3, 0),))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"features": 16, "strides": 3}, "its strides are too long"),
        ({"input_dilation": 2, "padding": 1}, "transposed convolution"),
    ],
)
def test_what_the_op_cannot_do_is_left(options, reason):
    assert not changed(*linen(IMAGES, **options))
    assert reason in reasons(*linen(IMAGES, **options))


POOLS = {
    "max": lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"),
    "average": lambda x: nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False),
    "channels_first": jax.vmap(eqx.nn.MaxPool2d(3, 2, 1)),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_is_found(name):
    check(POOLS[name], IMAGES, ops={"pool": 1})


@pytest.mark.parametrize("padding", ["SAME", "VALID", ((2, 2), (1, 0))])
def test_ties_and_nans_go_where_xlas_go(padding):
    values = np.float32([0, -0.0, 1, 1, np.nan, -np.inf, -np.inf, -np.inf, np.inf])
    x = np.random.default_rng(0).choice(values, (2, 9, 8, 35))
    x[0, :4] = -np.inf

    def largest(x):
        return nn.max_pool(x, (3, 2), (2, 1), padding)

    def with_gradient(function, x):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape))[0]

    ours = jax.jit(functools.partial(with_gradient, pk.accelerate(largest)))
    assert "portakern_max_pool_backward" in native_calls(ours.lower(x).as_text())
    for got, want in zip(ours(x), jit(functools.partial(with_gradient, largest))(x), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("features", [8, 16])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_keep_xlas_own_convolutions_and_pooling(platform, features):
    convolve, weights, _ = linen(IMAGES, features=features, strides=2)

    def model(weights, x):
        return convolve(weights, POOLS["max"](nn.avg_pool(x, (3, 3)))) ** 2

    def windowed(function):
        traced = jax.jit(with_gradients(function)).trace(weights, IMAGES)
        lowered = traced.lower(lowering_platforms=(platform,))
        assert "custom_call" not in lowered.as_text()
        # Each one's type, kind and attributes, less the names of its operands and functions.
        kinds = "convolution|reduce-window|select-and-scatter"
        found = rf"(\S+) ({kinds})\(.*?\)(.*?)(?:, \w+=%?region.*)?$"
        return set(re.findall(found, lowered.as_text("hlo"), re.M))

    theirs = windowed(model)
    assert [kind for _, kind, _ in theirs].count("convolution") == 3
    assert "select-and-scatter" in {kind for _, kind, _ in theirs}
    assert windowed(pk.accelerate(model)) == theirs
