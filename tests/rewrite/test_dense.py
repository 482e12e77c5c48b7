"""MLPs that are not gated, and dense convolutions."""

import functools

import jax
import jax.numpy as jnp
import pytest
from layers.support import normal
from rewrite.support import changed, check

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")
X, UP, BIAS, DOWN = normal(2, 64, 8), normal(8, 24) / 3, normal(24), normal(24, 6) / 5
EXACT_GELU = functools.partial(jax.nn.gelu, approximate=False)


@pytest.mark.parametrize("activation", [jax.nn.gelu, EXACT_GELU, jax.nn.relu, jax.nn.silu])
def test_an_mlp(activation):
    def mlp(x, up, bias, down):
        return activation(x @ up + bias[None, None]) @ down + x[..., :6]

    check(mlp, X, UP, BIAS, DOWN, ops={"mlp": 1})


def test_an_mlp_with_no_bias_and_transposed_weights():
    def mlp(x, up, down):
        hidden = jnp.einsum("btd,fd->tfb", x, up)
        return jnp.einsum("tfb,nf->bnt", hidden / (1 + jnp.exp(-hidden)), down)

    check(mlp, X, UP.T, DOWN.T, ops={"mlp": 1})


OTHERS = {
    "hidden values returned": lambda h, bias, down: (jax.nn.gelu(h) @ down, h),
    "another activation": lambda h, bias, down: (h * jnp.tanh(h)) @ down,
    "a bias for each row": lambda h, bias, down: jax.nn.gelu(h + X[..., :1]) @ down,
    "a bias in one factor": lambda h, bias, down: (h * jax.nn.sigmoid(h + bias[None, None])) @ down,
    "a bare maximum": lambda h, bias, down: jnp.maximum(h, 0) @ down,
    "a stopped gradient": lambda h, bias, down: (
        jax.nn.gelu(jax.lax.stop_gradient(h)) @ down + h.sum()
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_such_mlp_keeps_its_values(name):
    def function(x, up, bias, down):
        return OTHERS[name](x @ up, bias, down)

    check(function, X, UP, BIAS, DOWN, ops={"matmul": 2})


def test_few_rows_and_quantized_weights_stay_matmuls():
    def mlp(x, up, down):
        return jax.nn.gelu(x @ up) @ down

    assert changed(mlp, X[:, :4], UP, DOWN) == {"matmul": 2}
    assert changed(mlp, X, pk.quantize(UP, "int8"), DOWN) == {"matmul": 2}


def convolution(layouts, **options):
    return functools.partial(jax.lax.conv_general_dilated, dimension_numbers=layouts, **options)


@pytest.mark.parametrize(
    ("layouts", "x", "w", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), (2, 7, 6, 3), (3, 3, 3, 5), {"window_strides": (2, 1)}),
        (("NCHW", "OIHW", "CNWH"), (2, 3, 7, 6), (5, 3, 3, 2), {"window_strides": (1, 2)}),
        (
            ("NCH", "IOH", "NHC"),
            (2, 3, 9),
            (3, 4, 2),
            {"window_strides": (1,), "rhs_dilation": (3,)},
        ),
    ],
)
def test_a_convolution(layouts, x, w, options):
    check(convolution(layouts, padding="SAME", **options), normal(*x), normal(*w), ops={"conv": 1})


@pytest.mark.parametrize(
    ("inputs", "options"), [(4, {"lhs_dilation": (2,)}), (2, {"feature_group_count": 2})]
)
def test_transposed_and_grouped_convolutions_are_left(inputs, options):
    function = convolution(("NHC", "HIO", "NHC"), window_strides=(1,), padding=[(1, 1)], **options)
    assert changed(function, normal(2, 9, 4), normal(3, inputs, 6)) == {}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_keep_their_own_convolutions_and_products(platform):
    def loss(w, up, down, x):
        y = convolution(("NHC", "HIO", "NHC"), window_strides=(1,), padding="SAME")(x, w)
        return (jax.nn.gelu(y @ up) @ down).sum()

    arguments = normal(3, 8, 8), UP, DOWN, X
    assert changed(loss, *arguments) == {"conv": 1, "mlp": 1}
    step = jax.jit(jax.grad(pk.accelerate(loss), (0, 1, 2)))
    text = step.trace(*arguments).lower(lowering_platforms=[platform]).as_text()
    assert "stablehlo.convolution" in text
    assert "custom_call" not in text
