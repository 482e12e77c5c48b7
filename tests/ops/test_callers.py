"""Calls with host data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@pytest.mark.parametrize(
    ("op", "arrays"),
    [
        (pk.dot_product_attention, [normal(1, 5, 2, 4)] * 3),
        (pk.rms_norm, [normal(3, 4), normal(4)]),
        (pk.layer_norm, [normal(3, 4), normal(4), normal(4)]),
        (pk.rope, [normal(1, 5, 2, 4), np.arange(5)]),
        (pk.matmul, [normal(3, 4), normal(4, 5)]),
        (pk.gated_mlp, [normal(3, 4), normal(4, 5), normal(4, 5), normal(5, 2)]),
        (pk.ragged_dot, [normal(3, 4), normal(2, 4, 5), np.arange(2)]),
        (pk.linear_cross_entropy, [normal(3, 4), normal(4, 5), np.arange(3)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_numpy_operands_follow_the_jax_one_to_its_device(op, arrays):
    expected = op(*map(jnp.asarray, arrays))
    strided = [np.repeat(np.asfortranarray(array), 2, -1)[..., ::2] for array in arrays]
    np.testing.assert_array_equal(op(*strided), expected, strict=True)
    device = jax.devices()[3]
    out = op(jax.device_put(arrays[0], device), *strided[1:])
    assert out.devices() == {device}
    np.testing.assert_array_equal(out, expected, strict=True)


def test_layer_norm_keeps_a_small_spread_about_a_large_mean():
    out = pk.layer_norm(np.float32(100 + np.arange(16) / 1000), epsilon=1e-5)
    assert out[0] == pytest.approx(-1.3415, abs=1e-3)  # float32 holds each input to 4e-6
