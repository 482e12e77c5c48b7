"""On x86, bfloat16 queries meet an int8 cache in 16-bit integers, which must hardly show."""

import platform

import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk

KEYS = 256


def check(query, keys, values, key_scales=1.0, value_scales=1.0):
    """One head's queries over [KEYS, size] codes, beside NumPy. The result is bfloat16's."""
    query = jnp.asarray(query, jnp.bfloat16)
    scales = [np.broadcast_to(np.float32(s), KEYS)[:, None] for s in (key_scales, value_scales)]
    cache = pk.PagedCache(*(a[None, :, None] for a in (np.int8(keys), np.int8(values), *scales)))
    got = pk.paged_attention(query[None], cache, [[0]], [KEYS], implementation="native")[0]
    with np.errstate(invalid="ignore"):
        logits = np.float64(query) @ (np.float64(keys) * scales[0]).T / keys.shape[1] ** 0.5
        weights = np.exp(logits - logits.max(1, keepdims=True))
        want = weights / weights.sum(1, keepdims=True) @ (np.float64(values) * scales[1])
    np.testing.assert_allclose(np.float64(got), want, 0, 2**-7 * np.nanmax(np.abs(want)))


def codes(seed, size=64):
    return np.random.default_rng(seed).integers(-128, 128, (KEYS, size))


@pytest.mark.parametrize("size", [512, 1024])
def test_the_largest_sums_do_not_overflow(size):
    keys, values = np.full((KEYS, size), -128), np.full((KEYS, 64), -128)
    keys[0], values[0] = 0, 127
    check(np.full((2, size), 255) * [[1], [-1]], keys, values, key_scales=1e-4)


@pytest.mark.parametrize("magnitude", [1e-28, 1e28])
def test_the_magnitudes_do_not_matter(magnitude):
    query = np.random.default_rng(0).normal(size=(2, 64)) * magnitude
    check(query, codes(1), codes(2), 0.02 / magnitude, magnitude)


def test_a_querys_small_features_count_beside_a_large_one():
    query, keys = np.random.default_rng(0).normal(size=(2, 64)), codes(1)
    query[:, 0], keys[:, 0] = 100, 0
    check(query, keys, codes(2), key_scales=0.02)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_only_the_integer_route_loses_a_feature_16_bits_below_the_largest(dtype):
    query, keys = np.zeros((1, 1, 64)), np.zeros((1, KEYS, 1, 64), np.int8)
    query[..., 0], query[..., 1], keys[0, 0, 0, 1] = 2**17, 1, 127
    scales = np.full((1, KEYS, 1, 1), 2, np.float32)
    cache = pk.PagedCache(keys, keys, scales, scales)
    query = jnp.asarray(query, dtype)
    got = pk.paged_attention(query, cache, [[0]], [KEYS], implementation="native")
    is_lost = dtype == "bfloat16" and platform.machine() == "x86_64"
    assert float(got[0, 0, 1]) == pytest.approx(254 / KEYS if is_lost else 254, rel=2**-7)


@pytest.mark.parametrize("gap", [5, 8, 11])
def test_many_small_weights_count_beside_a_large_one(gap):
    query, keys, values = np.zeros((2, 64)), np.zeros((KEYS, 64)), np.full((KEYS, 64), 127)
    query[:, 0], keys[0, 0] = 8, gap
    check(query, keys, values)


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_query_of_zeros_or_of_no_number_spoils_no_other(value):
    query = np.random.default_rng(0).normal(size=(2, 64))
    query[0] = value
    check(query, codes(1), codes(2), key_scales=0.02)
