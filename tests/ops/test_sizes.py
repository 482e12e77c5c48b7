"""Empty operands, huge ones, and the memory that a product takes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk
from portakern._trials.case import Draw
from portakern._trials.weights import Quantized

kernels = pytest.mark.parametrize("kernel", ["xla", "native"])


def assert_zeros_with_zero_gradients(function, shape, *arrays):
    @jax.jit
    def run(*arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, pullback(jnp.ones_like(out))

    out, gradients = run(*arrays)
    np.testing.assert_array_equal(out, np.zeros(shape, np.float32), strict=True)
    for gradient, array in zip(gradients, arrays, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(array), strict=True)


def ones(*shape):
    return np.ones(shape, np.float32)


@kernels
@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads", "value_size"])
def test_empty_attention(kernel, empty):
    sizes = {"batch": 2, "queries": 9, "keys": 5, "heads": 2, "value_size": 3} | {empty: 0}
    b, t, s, n, v = sizes.values()
    attend = functools.partial(pk.dot_product_attention, is_causal=True, implementation=kernel)
    arrays = ones(b, t, n, 4), ones(b, s, 1, 4), ones(b, s, 1, v), ones(b, n, t, s)
    assert_zeros_with_zero_gradients(attend, (b, t, n, v), *arrays)


@kernels
@pytest.mark.parametrize("queries", [1, 20])
def test_attention_with_no_features_takes_the_mean(kernel, queries):
    value = np.arange(5, dtype=np.float32).reshape(1, 5, 1, 1)
    out = pk.dot_product_attention(
        ones(1, queries, 1, 0), ones(1, 5, 1, 0), value, implementation=kernel
    )
    np.testing.assert_allclose(out, 2 * ones(1, queries, 1, 1), rtol=1e-6, strict=True)


def test_more_rows_than_a_batch_that_is_read_in_place():
    x, w = (np.random.default_rng(0).normal(size=shape) for shape in ((2200, 200), (200, 170)))
    y = pk.matmul(np.float32(x), np.float32(w), implementation="native")
    np.testing.assert_allclose(y, x @ w, atol=1e-4)


@kernels
@pytest.mark.parametrize(("m", "k", "n"), [(0, 40, 3), (7, 0, 3), (2, 40, 0)])
def test_empty_products(kernel, m, k, n):
    def products(x, w):
        packed = pk.quantize(ones(k, n), "int4")
        return (
            pk.matmul(x, w, implementation=kernel)
            + pk.matmul(x, packed, implementation=kernel)
            + pk.matmul(x, packed, input_format="int8", implementation=kernel)
            + pk.gated_mlp(x, ones(k, 5), ones(k, 5), ones(5, n), implementation=kernel)
            + pk.gated_mlp(x, ones(k, 0), ones(k, 0), ones(0, n), implementation=kernel)
        )

    assert_zeros_with_zero_gradients(products, (m, n), ones(m, k), ones(k, n))


@kernels
@pytest.mark.parametrize("shape", [(0, 3, 9), (2, 3, 0)])
def test_empty_scans_and_groups(kernel, shape):
    def chain(x, a, b):
        with pk.use(kernel):
            y, _ = pk.selective_scan(x, x, a, b, b)
            return pk.group_norm(pk.linear_scan(x, y)[0], 3)

    arrays = ones(*shape), ones(shape[2], 2), ones(*shape[:2], 2)
    assert_zeros_with_zero_gradients(chain, shape, *arrays)


@pytest.mark.parametrize("shape", [(0, 3, 2, 4), (2, 0, 2, 4), (2, 3, 2, 0)])
def test_empty_norms_and_rope(shape):
    def chain(x, scale):
        return pk.rope(pk.layer_norm(pk.rms_norm(x, scale), scale, scale), np.arange(shape[1]))

    assert_zeros_with_zero_gradients(chain, shape, ones(*shape), ones(shape[-1]))


@kernels
@pytest.mark.parametrize("weight", ["int4", "int8"])
def test_a_quantized_weight_is_never_expanded_whole(kernel, weight):
    size = 8192
    w = jax.eval_shape(
        lambda w: pk.quantize(w, weight), jax.ShapeDtypeStruct((size, size), jnp.float32)
    )

    def loss(x, w):
        return pk.matmul(x, w, implementation=kernel).sum()

    x = jax.ShapeDtypeStruct((8, size), jnp.float32)
    compiled = jax.jit(jax.value_and_grad(loss)).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < size * size // 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_native_kernels_read_16_bit_weights_in_place(dtype):
    def layer(x, w):
        return pk.matmul(pk.gated_mlp(x, w, w, w), w)

    x, w = jax.ShapeDtypeStruct((8, 4096), jnp.float32), jax.ShapeDtypeStruct((4096, 4096), dtype)
    compiled = jax.jit(layer).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 // 8


def untouched_zeros(shape, dtype):
    """Pages that take no memory until they are written, aligned so that JAX does not copy them."""
    size = np.prod(shape) * jnp.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@kernels
def test_a_mask_of_more_than_2_to_the_31_elements(kernel):
    queries, keys = 2**15 + 8, 2**16
    mask = untouched_zeros((1, 1, queries, keys), np.bool_)
    mask[0, 0, -1, -3] = True
    value = np.arange(keys, dtype=np.float32).reshape(1, keys, 1, 1)
    out = pk.dot_product_attention(
        ones(1, queries, 1, 1),
        ones(1, keys, 1, 1),
        value,
        mask=jax.device_put(mask),
        local_window_size=(8, 0),
        query_offset=keys - queries,
        implementation=kernel,
    )
    np.testing.assert_array_equal(np.ravel(out), np.r_[np.zeros(queries - 1), keys - 3])


def test_a_native_weight_of_more_than_2_to_the_31_elements():
    rows, tiles = 2**15, 513
    small = Quantized("int8").maker(32, 1024)(Draw(np.random.default_rng(0), None, {}))
    codes = untouched_zeros((tiles, rows // 4, 128), np.uint32)
    scales = untouched_zeros((tiles, 1, 128), jnp.bfloat16)
    codes[-1, -8:], scales[-1] = small.codes[-1], small.scales[-1]
    w = jax.device_put(pk.QuantizedArray(codes, scales, "int8", rows, (0, 0)))
    x = np.zeros((1, rows), np.float32)
    x[0, -1] = 1
    out = np.asarray(pk.matmul(x, w, input_format="int8", implementation="native"))[0]
    np.testing.assert_allclose(out[-128:], small.dequantize()[-1, -128:], rtol=1e-6)
    assert not out[:-128].any()
