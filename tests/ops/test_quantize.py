"""`quantize` and `QuantizedArray`, read back by the oracle's own unpacking."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk
from portakern.testing._oracles.quantized import BITS, dense

formats = pytest.mark.parametrize("format", ["int4", "int8"])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def groups_of(array, size):
    return np.split(array, range(size, array.shape[-2], size), axis=-2)


@formats
@pytest.mark.parametrize(
    ("shape", "group_size", "dtype"),
    [
        ((64, 1030), None, "float32"),
        ((2, 100, 257), 24, "bfloat16"),
        ((77, 3), 1000, "float16"),
    ],
)
def test_each_weight_goes_to_its_nearest_level(format, shape, group_size, dtype):
    w = normal(*shape).astype(jnp.dtype(dtype))
    packed = pk.quantize(w, format, group_size=group_size)
    values, w = dense(packed), w.astype(np.float64)
    assert packed.shape == shape
    np.testing.assert_array_equal(packed.dequantize(), values.astype(np.float32), strict=True)

    scales = np.moveaxis(np.asarray(packed.scales).astype(np.float64), -3, -2)
    scales = scales.reshape(*scales.shape[:-2], -1)[..., : shape[-1]]
    scales = scales[..., np.arange(shape[-2]) // (group_size or 32), :]
    half = 2 ** (BITS[format] - 1)
    nearest = np.clip(np.rint(w / scales), -half, half - 1) * scales
    assert (abs(values - w) <= abs(nearest - w) + 1e-4 * abs(scales)).all()
    if format == "int8":
        # Half a step, of a scale that was rounded up to bfloat16.
        for group, errors in zip(
            *(groups_of(a, group_size or 32) for a in (w, values - w)), strict=True
        ):
            assert (abs(errors) <= abs(group).max(-2, keepdims=True) / 254 * (1 + 2**-7)).all()


def test_the_search_for_int4_scales_beats_scaling_by_the_extreme():
    w = normal(64, 1030)
    plain = []
    for group in groups_of(w, 32):
        scale = np.take_along_axis(group, abs(group).argmax(0)[None], 0) / -8
        plain.append(np.clip(np.rint(group / scale), -8, 7) * scale)
    errors = [np.linalg.norm(a - w) for a in (dense(pk.quantize(w, "int4")), np.vstack(plain))]
    assert errors[0] < 0.96 * errors[1]


@formats
def test_zeros_stay_zeros_and_any_magnitude_keeps_its_precision(format):
    w = normal(64, 1030)
    w[:32, 0] = 0
    values = dense(pk.quantize(w, format))
    assert not values[:32, 0].any()
    for factor in (2.0**-100, 2.0**120):
        np.testing.assert_array_equal(dense(pk.quantize(w * factor, format)), values * factor)


@formats
@pytest.mark.parametrize("shape", [(576, 1536), (960, 320), (4096, 14336), (576, 49153)])
def test_the_size_is_the_codes_and_two_bytes_a_group(format, shape):
    packed = jax.eval_shape(
        lambda w: pk.quantize(w, format), jax.ShapeDtypeStruct(shape, "float32")
    )
    least = shape[0] * shape[1] * (BITS[format] + 0.5) / 8
    assert least <= packed.nbytes <= least * (1 if shape[1] % 16 == 0 else 65 / 64)


def test_it_survives_pickle_and_stays_on_its_device():
    device = jax.devices()[1]
    packed = pk.quantize(jax.device_put(normal(77, 3), device), "int4")
    assert packed.codes.devices() == packed.scales.devices() == {device}
    copy = pickle.loads(pickle.dumps(packed))
    assert jax.tree.structure(copy) == jax.tree.structure(packed)
    np.testing.assert_array_equal(dense(copy), dense(packed))


def test_a_stack_of_weights_can_be_sliced():
    w = normal(2, 40, 5)
    second = jax.tree.map(lambda leaf: leaf[1], pk.quantize(w, "int8"))
    assert second.shape == (40, 5)
    np.testing.assert_array_equal(dense(second), dense(pk.quantize(w[1], "int8")))


@formats
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_raises_or_spoils_only_its_group(format, bad):
    w = normal(64, 1030)
    w[40, 7] = bad
    with pytest.raises(ValueError, match="w holds NaN or infinity"):
        pk.quantize(w, format)
    spoilt = np.zeros(w.shape, bool)
    spoilt[32:, 7] = True
    packed = jax.jit(pk.quantize, static_argnums=1)(w, format)
    np.testing.assert_array_equal(np.isnan(dense(packed)), spoilt)
