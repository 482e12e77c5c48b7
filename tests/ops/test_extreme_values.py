"""The native kernels on sums of millions of terms, and on numbers near the ends of float32.

Equal terms are the worst for a running sum, since every addition rounds the same way.
"""

import functools

import jax
import numpy as np
import pytest
from dispatch.helpers import compiled, native_calls

import portakern as pk
from portakern._ops.matmul import matmul_transposed

MANY = 1 << 22
TERM = float(np.float32(0.1))
assert_close = functools.partial(np.testing.assert_allclose, rtol=3e-5)


def full(*shape, value=1.0):
    return np.full(shape, value, np.float32)


def native(function, *args):
    program = compiled(function, *args)
    assert native_calls(program.as_text())
    return program(*args)


def gradient(function, cotangent, *args):
    """In the first argument."""

    def pull_back(cotangent, first, *rest):
        return jax.vjp(lambda first: function(first, *rest), first)[1](cotangent)[0]

    return native(pull_back, cotangent, *args)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_deep_product(rows):
    x = full(rows, MANY, value=TERM)
    assert_close(native(pk.matmul, x, full(MANY, 1)), MANY * TERM)
    assert_close(native(matmul_transposed, x, full(1, MANY)), MANY * TERM)


@pytest.mark.parametrize(("rows", "input_format"), [(1, None), (1, "int8"), (2, "int8")])
def test_a_deep_product_by_a_quantized_weight(rows, input_format):
    block = jax.device_get(pk.quantize(full(32, 1), "int4"))
    w = jax.tree.map(lambda leaf: np.tile(leaf, (1, MANY // 32, 1)), block)
    multiply = functools.partial(pk.matmul, input_format=input_format)
    assert_close(native(multiply, full(rows, MANY, value=TERM), w), MANY * TERM)


def test_an_experts_gradient_over_many_rows():
    def multiply(rhs, lhs):
        return pk.ragged_dot(lhs, rhs, [MANY])

    d_rhs = gradient(multiply, full(MANY, 1, value=TERM), full(1, 1, 1), full(MANY, 1))
    assert_close(d_rhs, MANY * TERM)


def test_a_norms_gradients_over_many_rows():
    x, cotangent = full(MANY, 2), full(MANY, 2, value=TERM)
    d_scale = gradient(lambda s, x: pk.rms_norm(x, s), cotangent, full(2), x)
    d_bias = gradient(lambda b, x: pk.layer_norm(x, None, b), cotangent, full(2), x)
    assert_close([d_scale, d_bias], MANY * TERM)


def test_a_loss_over_a_large_vocabulary():
    loss = functools.partial(pk.linear_cross_entropy, labels=[0], label_smoothing=1.0)
    assert_close(native(loss, full(1, 1), full(1, MANY, value=100 * TERM)), np.log(MANY))


def test_a_losss_gradient_over_many_tokens():
    def loss(w, x, labels):
        return pk.linear_cross_entropy(x, w, labels, reduction="sum")

    d_w = gradient(loss, full(), full(1, 2), full(MANY, 1, value=TERM), np.zeros(MANY, np.int32))
    assert_close(d_w, np.array([[-0.5, 0.5]]) * MANY * TERM)


@pytest.mark.parametrize("queries", [1, 9])
def test_attention_over_many_keys(queries):
    """The second half of the keys has the larger logit, so earlier sums must be scaled down."""
    key = np.repeat(np.float32([0, 1]), MANY // 2).reshape(1, MANY, 1, 1)
    query, value, share = full(1, queries, 1, 1), (1 + key) * np.float32(TERM), np.e / (1 + np.e)
    assert_close(native(pk.dot_product_attention, query, key, value), (1 + share) * TERM)
    for bias in (None, full())[: 1 + (queries > 1)]:
        d_query = gradient(pk.dot_product_attention, query, query, key, value, bias)
        assert_close(d_query, share * (1 - share) * TERM, rtol=1e-4)


def test_attentions_gradients_over_many_queries():
    query, cotangent = full(1, MANY, 1, 1), full(1, MANY, 1, 1, value=TERM)
    key, value = full(1, 2, 1, 1), np.float32([0, 4]).reshape(1, 2, 1, 1)
    attend = functools.partial(pk.dot_product_attention, key=key)
    d_value = gradient(lambda v, q: attend(q, value=v), cotangent, value, query)
    d_bias = gradient(lambda b, q: attend(q, value=value, bias=b), cotangent, full(2), query)
    assert_close(d_value, MANY * TERM / 2)
    assert_close(d_bias, np.array([-1, 1]) * MANY * TERM)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("zero_point", [None, "integer"])
def test_int8_inputs_of_any_size(rows, zero_point):
    rng = np.random.default_rng(0)
    x, w = (rng.uniform(1, 2, shape).astype(np.float32) for shape in ((rows, 64), (64, 3)))
    multiply = functools.partial(pk.matmul, input_format="int8")
    for x_size, w_size in ((1e-36, 1), (1e36, 1e-3), (1, 1e-35), (1e-18, 1e-18)):
        inputs = x * np.float32(x_size)
        packed = pk.quantize(w * np.float32(w_size), "int8", zero_point=zero_point)
        got = multiply(inputs, packed, implementation="native")
        assert_close(got, multiply(inputs, packed, implementation="xla"))
        assert_close(got, x @ w.astype(np.float64) * x_size * w_size, rtol=1e-2)
