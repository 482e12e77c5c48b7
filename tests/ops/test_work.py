"""The memory and the products that the loss and `ragged_dot` take, read from their programs."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from dispatch.helpers import compiled

import portakern as pk


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def loss_and_gradients(**options):
    return jax.value_and_grad(functools.partial(pk.linear_cross_entropy, **options), (0, 1))


@pytest.mark.parametrize("kernel", ["xla", "native"])
def test_the_loss_never_holds_all_the_logits(kernel):
    args = floats(2048, 576), floats(576, 49152), integers(2048)
    program = compiled(loss_and_gradients(implementation=kernel), *args)
    assert program.memory_analysis().temp_size_in_bytes <= 128 << 20


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_scalar_loss_and_its_gradients_cost_three_products(reduction):
    function = jax.jit(loss_and_gradients(reduction=reduction, implementation="xla"))
    text = function.lower(floats(64, 8), floats(8, 48), integers(64)).as_text()
    assert text.count("stablehlo.dot_general") == 3


def test_the_portable_ragged_dot_multiplies_a_tile_of_rows_by_one_weight():
    function = jax.jit(functools.partial(pk.ragged_dot, implementation="xla"))
    text = function.lower(floats(2048, 24), floats(32, 24, 40), integers(32)).as_text()
    (rows,) = re.findall(r"dot_general.*\(tensor<(\d+)x24xf32>, tensor<24x40xf32>\)", text)
    assert text.count("stablehlo.dot_general") == 1
    assert int(rows) <= 2048 / 32
