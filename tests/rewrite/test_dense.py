"""Dense layers, MLPs that are not gated, and dense convolutions."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from dispatch.helpers import native_calls
from layers.support import normal
from rewrite.support import changed, check

import portakern as pk
from portakern._backends.cpu import dense

pytestmark = pytest.mark.usefixtures("unoptimised")
X, UP, BIAS, DOWN = normal(2, 64, 8), normal(8, 24) / 3, normal(24), normal(24, 6) / 5
EXACT_GELU = functools.partial(jax.nn.gelu, approximate=False)


@pytest.mark.parametrize("activation", [jax.nn.gelu, EXACT_GELU, jax.nn.relu, jax.nn.silu])
def test_an_mlp(activation):
    def mlp(x, up, bias, down):
        return activation(x @ up + bias[None, None]) @ down + x[..., :6]

    check(mlp, X, UP, BIAS, DOWN, ops={"ungated_mlp": 1})


def test_an_mlp_with_no_bias_and_transposed_weights():
    def mlp(x, up, down):
        hidden = jnp.einsum("btd,fd->tfb", x, up)
        return jnp.einsum("tfb,nf->bnt", hidden / (1 + jnp.exp(-hidden)), down)

    check(mlp, X, UP.T, DOWN.T, ops={"ungated_mlp": 1})


def layer(x, w, bias):
    return x @ w + bias[None, None]


def test_a_product_takes_its_bias_and_its_activation():
    def layers(x, w, bias):
        rows = x.reshape(-1, 8)
        as_in_equinox = jax.vmap(lambda row: jax.nn.relu(w.T @ row + bias))(rows)
        return layer(x, w, bias), jax.nn.silu(x @ w), jnp.tanh(layer(x, w, bias)), as_in_equinox

    check(layers, X, UP, BIAS, ops={"dense_layer": 4})
    details = [finding.reason for finding in pk.accelerate(layers).report(X, UP, BIAS).changed]
    assert [text.split(", by")[0] for text in details] == ["bias, relu", "bias", "silu", "bias"]


# Each is a function of the first product, with how many of the two products take more than that.
OTHERS = {
    "the product returned": (lambda h, bias, down: (jax.nn.gelu(h) @ down, h), 0),
    "hidden values returned": (lambda h, bias, down: ((y := jax.nn.gelu(h)) @ down, y), 1),
    "another activation": (lambda h, bias, down: (h * jnp.tanh(h)) @ down, 0),
    "a bias for each row": (lambda h, bias, down: jax.nn.gelu(h + X[..., :1]) @ down, 0),
    "a bias in one factor": (
        lambda h, bias, down: (h * jax.nn.sigmoid(h + bias[None, None])) @ down,
        0,
    ),
    "a bare maximum": (lambda h, bias, down: jnp.maximum(h, 0) @ down, 0),
    "a stopped gradient": (
        lambda h, bias, down: jax.nn.gelu(jax.lax.stop_gradient(h)) @ down + h.sum(),
        0,
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_such_mlp_keeps_its_values(name):
    rest, layers = OTHERS[name]
    ops = {"matmul": 1, "dense_layer": 1} if layers else {"matmul": 2}
    check(lambda x, up, *others: rest(x @ up, *others), X, UP, BIAS, DOWN, ops=ops)


def plain_mlp(x, up, down):
    return jax.nn.gelu(layer(x, up, BIAS)) @ down


def test_few_rows_narrow_floats_and_quantized_weights_stay_matmuls():
    assert changed(plain_mlp, X[:, :4], UP, DOWN) == {"matmul": 2}
    assert changed(plain_mlp, X, UP.astype("bfloat16"), DOWN.astype("float16")) == {"matmul": 2}
    quantized = pk.quantize(UP, "int8")
    assert changed(plain_mlp, X, quantized, DOWN) == {"matmul": 2}
    assert changed(lambda x: plain_mlp(x, quantized, DOWN), X) == {"matmul": 2}


def test_a_policy_on_either_side_has_no_product_computed_again():
    def loss(x, up, down):
        return jnp.sin(layer(plain_mlp(x, up, down), down.T, BIAS)).sum()

    def forward_calls(function):
        step = jax.jit(jax.value_and_grad(function, (0, 1, 2)))
        calls = native_calls(step.lower(X, UP, DOWN).compile().as_text())
        return calls.count("portakern_mlp"), calls.count("portakern_matmul")

    saving = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    fast = pk.accelerate(loss)
    assert forward_calls(saving(fast)) == forward_calls(fast) == (2, 2)
    assert forward_calls(jax.checkpoint(fast)) == (4, 2)
    assert forward_calls(pk.accelerate(saving(loss))) == (0, 6)


def test_a_matmul_kernel_still_runs_where_the_layers_have_none():
    fast = pk.accelerate(plain_mlp)
    with mock.patch.object(dense.weights, "objection", side_effect=only_matmul):
        step = jax.jit(jax.value_and_grad(lambda *args: fast(*args).sum(), (0, 1, 2)))
        calls = native_calls(step.lower(X, UP, DOWN).compile().as_text())
    assert sorted(calls) == ["portakern_matmul"] * 4 + ["portakern_weight_gradient"] * 2


def only_matmul(call, *_):
    return None if call.op == "matmul" else "declined"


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
            (3, 6, 2),
            {"window_strides": (1,), "rhs_dilation": (3,)},
        ),
    ],
)
def test_a_convolution(layouts, x, w, options):
    check(
        convolution(layouts, padding="SAME", **options),
        normal(*x),
        normal(*w),
        ops={"dense_conv": 1},
    )


def test_many_patches_are_not_copied_for_a_product():
    function = convolution(("NHC", "HIO", "NHC"), window_strides=(4,), padding="VALID")
    check(function, normal(2, 257, 3), normal(4, 3, 8), ops={"dense_conv": 1})
    assert changed(function, normal(2, 9, 3), normal(4, 3, 8)) == {"matmul": 1}


def test_a_transposed_convolution():
    function = functools.partial(jax.lax.conv_transpose, strides=(2, 3), padding="SAME")
    check(function, normal(2, 5, 4, 6), normal(4, 3, 6, 3), ops={"dense_conv": 1})


def test_a_grouped_convolution_is_left():
    function = convolution(
        ("NHC", "HIO", "NHC"), window_strides=(1,), padding="SAME", feature_group_count=2
    )
    assert changed(function, normal(2, 9, 4), normal(3, 2, 6)) == {}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_keep_their_own_convolutions_and_products(platform):
    def loss(w, up, down, x):
        y = convolution(("NHC", "HIO", "NHC"), window_strides=(1,), padding="SAME")(x, w)
        return (jax.nn.gelu(y @ up) @ down).sum()

    arguments = normal(3, 8, 8), UP, DOWN, X
    assert changed(loss, *arguments) == {"dense_conv": 1, "ungated_mlp": 1}
    step = jax.jit(jax.grad(pk.accelerate(loss), (0, 1, 2)))
    text = step.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.convolution" in text
    assert "custom_call" not in text
