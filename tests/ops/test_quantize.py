"""`quantize` and `QuantizedArray`, read back by the oracle's own unpacking."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from dispatch.helpers import compiled

import portakern as pk
from portakern._quant.formats import FORMATS
from portakern._trials.case import Draw
from portakern._trials.quantized import BITS, LEVELS, dense, stored_codes
from portakern._trials.weights import Quantized

formats = pytest.mark.parametrize("format", LEVELS)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@functools.cache
def quantizer(shape, dtype, format, **options):
    function = functools.partial(pk.quantize, format=format, **options)
    return compiled(function, jax.ShapeDtypeStruct(shape, dtype))


def quantize(w, format, **options):
    return jax.device_get(quantizer(w.shape, w.dtype, format, **options)(w))


def error(packed, w):
    return np.linalg.norm(dense(packed) - w) / np.linalg.norm(w)


def assert_nearest(packed, w):
    """No other code would be closer, under the scales that were chosen."""
    levels = LEVELS[packed.format]
    low, high = (
        dense(dataclasses.replace(packed, codes=np.full_like(packed.codes, fill)))
        for fill in (0, _every_code_is_one(packed))
    )
    step = (high - low) / (levels[1] - levels[0])
    choices = low[..., None] + step[..., None] * (levels[np.isfinite(levels)] - levels[0])
    least = abs(choices - w[..., None]).min(-1)
    assert (abs(dense(packed) - w) <= least + 1e-5 * abs(w).max()).all()


def _every_code_is_one(packed):
    bits = BITS[packed.format]
    plane = 1 << bits.bit_length() - 1
    block = [(2**32 - 1) // (2**plane - 1)] * plane + [0] * (bits - plane)
    return np.resize(np.uint32(block), packed.codes.shape[-2])[:, None]


def plain_error(format, w):
    """That of the usual quantizer, which maps each group's largest magnitude to the top level."""
    levels = LEVELS[format][np.isfinite(LEVELS[format])]
    groups = w.astype(np.float64).reshape(-1, FORMATS[format].group_size, w.shape[-1])
    largest = abs(groups).max(1, keepdims=True)
    scales = largest / levels.max()
    if format.startswith("mx"):
        scales = 2.0 ** (np.floor(np.log2(largest)) - np.floor(np.log2(levels.max())))
    errors = abs(groups[..., None] - scales[..., None] * levels).min(-1)
    return np.linalg.norm(errors) / np.linalg.norm(w)


W = normal(256, 48)


def test_the_oracle_knows_every_format():
    assert list(LEVELS) == list(FORMATS)


@formats
def test_each_weight_goes_to_its_nearest_level_under_a_good_scale(format):
    packed = quantize(W, format)
    assert (packed.shape, packed.format) == (W.shape, format)
    assert np.isfinite(LEVELS[format][stored_codes(packed)]).all()
    assert_nearest(packed, W)
    # Up to six bits, integer scales are searched for. Elsewhere only their rounding differs.
    is_searched = format.startswith("int") and BITS[format] <= 6
    assert error(packed, W) < plain_error(format, W) * (0.96 if is_searched else 1.05)


@formats
def test_zeros_stay_zeros_and_any_magnitude_keeps_its_precision(format):
    w = W.copy()
    w[:128, 0] = 0
    values = dense(quantize(w, format))
    assert not values[:128, 0].any()
    assert not dense(quantize(0 * w, format)).any()
    for factor in (2.0**-80, 2.0**120):
        np.testing.assert_array_equal(dense(quantize(w * factor, format)), values * factor)


@formats
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_under_jit_a_weight_that_is_not_finite_spoils_only_what_shares_its_scale(format, bad):
    w = W.copy()
    w[130, 7] = bad
    spoilt = np.full(w.shape, format == "nvfp4")
    spoilt[128 : 128 + FORMATS[format].group_size, 7] = True
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(~np.isfinite(dense(quantize(w, format))), spoilt)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int8", {}),
        ("mxfp4", {}),
        ("nvfp4", {}),
        ("int8", {"zero_point": "float", "group_size": (8, 8), "rotation": 2}),
    ],
)
def test_otherwise_it_raises(format, options):
    for bad in (np.nan, np.inf, -np.inf):
        w = normal(34, 3)
        w[-1, -1] = bad
        with pytest.raises(ValueError, match="w holds NaN or infinity"):
            pk.quantize(w, format, **options)


@formats
def test_codes_are_stored_at_their_real_width(format):
    scale_bits = 8 if format in ("mxfp4", "mxfp8", "nvfp4") else 16
    bits = BITS[format] + scale_bits / FORMATS[format].group_size
    outer_bytes = 4 * W.shape[1] * (format == "nvfp4")
    assert quantize(W, format).nbytes == W.size * bits / 8 + outer_bytes


@pytest.mark.parametrize("shape", [(576, 1536), (960, 320), (4096, 14336), (576, 49153)])
def test_real_shapes_are_hardly_padded(shape):
    w = jax.ShapeDtypeStruct(shape, "float32")
    least = w.size * 8.5 / 8
    size = jax.eval_shape(lambda w: pk.quantize(w, "int8"), w).nbytes
    assert least <= size <= least * (1 if shape[1] % 16 == 0 else 65 / 64)


@pytest.mark.parametrize(
    ("format", "shape", "dtype", "options"),
    [
        ("int8", (64, 1030), "float32", {}),
        ("int3", (2, 100, 37), "bfloat16", {"group_size": 24}),
        ("int5", (77, 3), "float16", {"group_size": 1000}),
        ("int4", (77, 19), "float32", {"zero_point": "integer", "second_level": True}),
        ("int2", (77, 19), "float32", {"zero_point": "float"}),
        ("nvfp4", (2, 77, 19), "bfloat16", {}),
    ],
)
def test_uneven_shapes_and_stacks(format, shape, dtype, options):
    w = normal(*shape).astype(jnp.dtype(dtype))
    packed = quantize(w, format, **options)
    assert packed.shape == shape
    assert_nearest(packed, w.astype(np.float64))
    assert error(packed, w.astype(np.float64)) < 1.8 * 2.0 ** -BITS[format]
    values = compiled(lambda packed: packed.dequantize(), packed)(packed)
    np.testing.assert_allclose(values, dense(packed), rtol=0, atol=1e-6)


def test_int8_clips_nothing():
    errors = abs(dense(quantize(W, "int8")) - W).reshape(-1, 32, 48)
    # Half a step, of a scale that was rounded up to bfloat16.
    assert (errors.max(1) <= abs(W).reshape(errors.shape).max(1) / 254 * (1 + 2**-7)).all()


def test_zero_points_suit_lopsided_weights():
    w = abs(W) + 4
    w[0] = 0
    plain, integer, offset = (quantize(w, "int4", zero_point=z) for z in (None, "integer", "float"))
    assert error(integer, w) < 0.7 * error(plain, w)
    assert error(offset, w) < 0.7 * error(integer, w)
    assert not dense(integer)[0].any()


@pytest.mark.parametrize(
    ("group_size", "block"), [("channel", (100, 1)), ("tensor", (100, 37)), ((32, 24), (32, 24))]
)
def test_a_block_shares_the_scale_of_its_largest_weight(group_size, block):
    w = normal(100, 37)
    packed = quantize(w, "fp8", group_size=group_size)
    scales = np.hstack(packed.scales.astype(np.float64))[:, :37]
    for row in range(0, 100, block[0]):
        for column in range(0, 37, block[1]):
            columns = np.s_[column : column + block[1]]
            (scale,) = np.unique(scales[row // block[0], columns])
            assert 1 <= scale * 448 / abs(w[row : row + block[0], columns]).max() <= 1 + 2**-7


def test_rotation_spreads_outliers_and_the_ops_undo_it():
    w = W.copy()
    w[::32] *= 8
    rotated = quantize(w, "int4", rotation=32)
    assert error(rotated, w) < 0.7 * error(quantize(w, "int4"), w)
    np.testing.assert_allclose(rotated.dequantize(), dense(rotated), atol=1e-5)
    x = normal(3, 256)
    np.testing.assert_allclose(pk.matmul(x, rotated), x @ dense(rotated), atol=1e-4)


def test_it_stays_on_its_device_and_a_stack_can_be_sliced():
    device, w = jax.devices()[1], normal(2, 40, 5)
    packed = pk.quantize(jax.device_put(w, device), "int8")
    assert packed.codes.devices() == packed.scales.devices() == {device}
    second = jax.tree.map(lambda leaf: leaf[1], jax.device_get(packed))
    assert second.shape == (40, 5)
    np.testing.assert_array_equal(dense(second), dense(quantize(w[1], "int8")))


def test_every_format_and_every_leaf_survive_pickle_and_orbax(tmp_path):
    kinds = [
        *map(Quantized, LEVELS),
        Quantized("int4", 16, "float16", "zero_points", outer=True, reordered=True),
        Quantized("int3", 64, "float32", "offsets", rotation=16),
    ]
    draw = Draw(np.random.default_rng(0), None, {})
    weights = jax.device_put({str(kind): kind.maker(80, 19)(draw) for kind in kinds})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", weights)
        checkpointer.wait_until_finished()
        types = jax.tree.map(ocp.utils.to_shape_dtype_struct, weights)
        restored = checkpointer.restore(tmp_path / "weights", types)
    for copy in (restored, pickle.loads(pickle.dumps(weights))):
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), copy, weights)


USES = {
    "dequantize": lambda x, w: x @ w.dequantize(),
    "matmul": pk.matmul,
    "gated_mlp": lambda x, w: pk.gated_mlp(x, w, w, w),
    "ragged_dot": lambda x, w: pk.ragged_dot(x, jax.tree.map(lambda a: a[None], w), [2]),
    "linear_cross_entropy": lambda x, w: pk.linear_cross_entropy(x, w, [0, 1]),
}


@pytest.mark.parametrize(
    ("use", "format"),
    [*((use, "int8") for use in USES), *(("matmul", f) for f in ("mxfp4", "nvfp4", "fp8"))],
)
def test_a_gradient_through_it_is_refused(use, format):
    def loss(w):
        return USES[use](normal(2, 32), pk.quantize(w, format)).sum()

    for gradient in (jax.grad(loss), jax.grad(jax.jit(loss))):
        with pytest.raises(TypeError, match=r"quantize has no gradient in w.*stop_gradient"):
            jax.eval_shape(gradient, normal(32, 32))


def test_a_tangent_through_it_is_refused():
    w = normal(32, 16)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda w: pk.quantize(w, "int8").dequantize(), (w,), (w,))


@pytest.mark.parametrize("jit", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_gradient_that_stops_short_of_it_is_allowed(jit):
    def loss(x, w):
        rounded = w + jax.lax.stop_gradient(pk.quantize(w, "int8").dequantize() - w)
        return (x @ rounded).sum() + pk.matmul(x, pk.quantize(jax.lax.stop_gradient(w), "mxfp8"))[
            0, 0
        ]

    x = normal(2, 32)
    d_w = jax.grad(jit(loss), 1)(x, normal(32, 16))
    np.testing.assert_allclose(d_w, np.tile(x.sum(0)[:, None], 16), rtol=1e-6)
