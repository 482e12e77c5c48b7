"""Norms that are spelt in unusual ways, and what only looks like one."""

import jax
import jax.numpy as jnp
import pytest
from layers.support import normal
from rewrite.support import arguments_of, changed, check

import portakern as pk

ARGUMENTS = normal(3, 6, 6) + 1, normal(6, seed=1), normal(6, seed=2)


def norm(finish, gain=lambda scale: scale):
    def function(x, scale, bias):
        inverse = gain(scale) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 0.1)
        return finish(x, x.mean(-1, keepdims=True), inverse, bias)

    return function


@pytest.mark.parametrize("gain", [lambda scale: scale, lambda scale: 1])
@pytest.mark.parametrize(
    "finish",
    [
        lambda x, mean, inverse, bias: x * inverse + (-mean * inverse + bias),
        lambda x, mean, inverse, bias: bias - inverse * mean + inverse * x,
        lambda x, mean, inverse, bias: x * inverse - mean * inverse,
        lambda x, mean, inverse, bias: x + (x * inverse - mean * inverse + bias),
    ],
)
def test_it_is_found(finish, gain):
    check(norm(finish, gain), *ARGUMENTS, ops={"layer_norm": 1})


@pytest.mark.parametrize(
    "finish",
    [
        lambda x, mean, inverse, bias: x * inverse + mean * inverse,
        lambda x, mean, inverse, bias: mean * inverse - x * inverse,
        lambda x, mean, inverse, bias: x * inverse - 2 * mean * inverse,
        lambda x, mean, inverse, bias: x * inverse - bias * inverse,
        lambda x, mean, inverse, bias: x * inverse - x.mean(1, keepdims=True) * inverse,
        lambda x, mean, inverse, bias: x * inverse - (mean * inverse).mT,
        lambda x, mean, inverse, bias: jnp.tanh(x) * inverse - mean * inverse,
        lambda x, mean, inverse, bias: x * inverse - jax.lax.stop_gradient(mean) * inverse,
    ],
)
def test_a_near_miss_is_left(finish):
    assert not changed(norm(finish), *ARGUMENTS)


def test_a_layer_norm_that_is_left_is_reported_as_one():
    def unbiased(x):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True, ddof=1))

    (finding,) = pk.accelerate(unbiased).report(ARGUMENTS[0]).left
    assert finding.op == "layer_norm"


@pytest.mark.parametrize(("rows", "is_in_the_op"), [(2, False), (2048, True)])
def test_a_computed_scale_of_few_rows_is_left_for_xla_to_fuse(rows, is_in_the_op):
    def gemma_norm(x, weight):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 0.1) * (1 + weight)

    arguments = normal(rows, 6), ARGUMENTS[1]
    check(gemma_norm, *arguments, ops={"rms_norm": 1})
    assert (arguments_of(gemma_norm, *arguments)["scale"] is not None) == is_in_the_op


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 1), ("float16", 300)])
def test_two_narrow_scales_are_multiplied_in_the_codes_dtype(dtype, size):
    def function(x, first, second):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 0.1) * first * second

    scales = ((size * scale).astype(dtype) for scale in ARGUMENTS[1:])
    check(function, ARGUMENTS[0], *scales, ops={"rms_norm": 1}, gradients=False)


@pytest.mark.parametrize(("op", "centre"), [("rms_norm", 0), ("layer_norm", 1)])
def test_epsilon_may_be_an_array(op, centre):
    def function(x, scale, epsilon):
        x = x - x.mean(-1, keepdims=True) if centre else x
        return x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale

    arguments = *ARGUMENTS[:2], jnp.float32(0.3)
    check(function, *arguments, ops={op: 1})
    assert pk.explain(pk.accelerate(function), *arguments)[0].kernel == "native"
