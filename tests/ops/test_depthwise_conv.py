"""`depthwise_conv` at the edges of its geometry."""

import jax
import numpy as np
import pytest
from dispatch.helpers import QUICK

import portakern as pk
from portakern._ops.depthwise_conv.cases import case
from portakern._trials.run import run_case


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(i, marks=pytest.mark.thorough) for i in range(2, 40))]
)
def test_random_windows(seed):
    rng = np.random.default_rng(seed)
    count = seed % 3 + 1

    def each(low, high):
        return tuple(rng.integers(low, high, count).tolist())

    x = (2, *each(4, (200, 80, 12)[count - 1]), int(rng.integers(1, 40)))
    padding = tuple(zip(each(-1, 9), each(-1, 9), strict=True))
    drawn = case("random", x, each(1, 6), strides=each(1, 5), dilation=each(1, 4), padding=padding)
    outcome = run_case(drawn, "native", "cpu", QUICK)
    assert outcome.passed, outcome


@pytest.mark.parametrize("kernel", ["native", "xla"])
@pytest.mark.parametrize(
    ("shape", "result"), [((0, 5, 4), (0, 3, 4)), ((2, 1, 4), (2, 0, 4)), ((2, 5, 0), (2, 3, 0))]
)
def test_an_empty_result_has_zero_gradients(kernel, shape, result):
    def total(x, w):
        y = pk.depthwise_conv(x, w, padding="VALID", implementation=kernel)
        assert y.shape == result
        return y.sum()

    arrays = np.ones(shape, np.float32), np.ones((3, shape[-1]), np.float32)
    for gradient, array in zip(jax.jit(jax.grad(total, (0, 1)))(*arrays), arrays, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(array), strict=True)
