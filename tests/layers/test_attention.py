"""MultiHeadAttention and the two attention_fns against Flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from layers.support import (
    assert_close,
    build,
    jit,
    kernels,
    layer_with_gradients,
    normal,
    run,
    with_gradients,
)

import portakern as pk

X = normal(2, 5, 16)


def pair(**options):
    return [
        build(lambda rngs, lib=lib: lib.MultiHeadAttention(4, 16, rngs=rngs, **options))
        for lib in (pk.nnx, nnx)
    ]


def float_mask(*shape):
    mask = np.where(normal(*shape) > 0, -2.5, 0).astype(np.float32)
    mask[..., 0] = 1
    return mask


def test_grouped_cross_attention_and_its_gradients_are_flaxs():
    def call(layer, x, memory):
        return layer(x, memory, mask=float_mask(2, 1, 5, 7), decode=False)

    ours, theirs = pair(num_kv_heads=2, in_kv_features=6, out_features=3, normalize_qk=True)
    inputs = X, normal(2, 7, 6)
    assert_close(
        layer_with_gradients(ours, call, *inputs), layer_with_gradients(theirs, call, *inputs)
    )


def test_projections_and_attention_are_native():
    layer, _ = pair(param_dtype=jnp.bfloat16, decode=False)
    expected = [("matmul", "native")] * 3 + [("dot_product_attention", "native")]
    assert kernels(lambda layer, x: layer(x), layer, X) == [*expected, ("matmul", "native")]


@pytest.mark.parametrize("only_the_function", [False, True])
def test_decoding_gives_the_causal_result(only_the_function):
    ours, theirs = pair(num_kv_heads=2)
    if only_the_function:
        ours = nnx.clone(theirs)
        ours.attention_fn = pk.nnx.attention_fn
    ours.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, decode=True, is_causal=not only_the_function))
    steps = np.concatenate([step(ours, X[:, i : i + 1]) for i in range(5)], 1)
    assert_close(steps, run(theirs, X, decode=False, is_causal=True))
    assert ours.cache_index[...] == 5


def test_linen_decoding_gives_the_causal_result():
    theirs = linen.MultiHeadDotProductAttention(4)
    ours = pk.linen.MultiHeadDotProductAttention(4, decode=True)
    variables = jit(ours.init)(jax.random.key(0), X)
    step = jit(functools.partial(ours.apply, mutable="cache"))
    expected = jit(theirs.apply)(variables, X, mask=np.tri(5))
    for i in range(5):
        out, cache = step(variables, X[:, i : i + 1])
        variables |= cache
        assert_close(out, expected[:, i : i + 1])


@pytest.mark.parametrize(
    ("function", "batch", "mask_batch"),
    [(pk.nnx.attention_fn, (), ()), (pk.linen.attention_fn, (2, 3), (3,))],
)
def test_any_batch_dimensions_with_a_bias_and_a_float_mask(function, batch, mask_batch):
    inputs = normal(*batch, 5, 2, 8), normal(*batch, 7, 2, 8), normal(*batch, 7, 2, 4), normal(5, 7)
    mask = float_mask(*mask_batch, 1, 5, 7)
    assert_close(
        with_gradients(functools.partial(function, mask=mask, is_causal=True), *inputs),
        with_gradients(
            functools.partial(linen.dot_product_attention, mask=mask * np.tri(5, 7)), *inputs
        ),
    )


def test_dtype_and_precision():
    x = normal(5, 2, 8)
    assert jax.eval_shape(pk.nnx.attention_fn, x.astype(jnp.bfloat16), x, x).dtype == jnp.float32
    narrow = functools.partial(pk.nnx.attention_fn, dtype=jnp.bfloat16, precision="BF16_BF16_F32")
    assert jax.eval_shape(narrow, x, x, x).dtype == jnp.bfloat16
    assert "BF16_BF16_F32" in pk.explain(narrow, x, x, x)[0].rejected["native"]


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"bias": normal(4, 5, 5)}], ids=["plain", "causal", "bias"]
)
def test_a_query_that_sees_nothing_averages_the_values_as_in_flax(options):
    real = np.array([[0, 0, 1, 1, 1], [0, 0, 0, 0, 0]])
    inputs = normal(2, 5, 4, 8), normal(2, 5, 2, 8), normal(2, 5, 2, 8, seed=1)
    ours, theirs = (
        functools.partial(function, mask=real[:, None, None], **options)
        for function in (pk.nnx.attention_fn, nnx.dot_product_attention)
    )
    assert_close(with_gradients(ours, *inputs), with_gradients(theirs, *inputs))
    assert kernels(ours, *inputs) == [("dot_product_attention", "native")]


def test_dropout_reaches_a_query_that_sees_nothing():
    x, value = normal(32, 1, 32), np.eye(32, dtype=np.float32)[:, None]
    options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.25, "is_causal": True}
    weights = np.asarray(pk.nnx.attention_fn(x, x, value, x[:, 0], np.zeros((1, 32)), **options))
    np.testing.assert_allclose(weights, (weights > 0) / 32 / 0.75, rtol=1e-5)
    assert (weights > 0).mean() == pytest.approx(0.75, abs=0.05)


def test_a_lone_causal_query_with_a_mask_sees_the_first_key():
    ours, theirs = (
        run(layer, X[:, :1], X, mask=np.ones((2, 1, 1, 5)), is_causal=True)
        for layer in pair(decode=False)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("broadcast", "batch", "key"),
    [
        (False, (2, 2), jax.random.key(0)),
        (True, (1,), jax.random.PRNGKey(0)),
        (True, (2,), jax.random.key(0)),
        (False, (2,), jax.random.key(0, impl="rbg")),
    ],
)
def test_dropout_drops_the_weights_that_flax_does(broadcast, batch, key):
    arrays = [normal(*batch, 5, heads, 8, seed=i) for i, heads in enumerate((4, 2, 2))]
    options = {"dropout_rng": key, "dropout_rate": 0.3, "broadcast_dropout": broadcast}
    ours, theirs = (
        functools.partial(function, mask=np.tri(5, k=-1, dtype=bool), **options)
        for function in (pk.nnx.attention_fn, nnx.dot_product_attention)
    )
    assert_close(with_gradients(ours, *arrays), with_gradients(theirs, *arrays))


def alibi(slopes):
    return lambda score, batch, head, query, key: score + slopes[head] * (key - query)


def recent(batch, head, query, key):
    return (key <= query) & (query - key < 3)


def test_a_layer_takes_a_score_mod_and_a_mask_mod():
    layer, plain = pair(decode=False)
    ahead = np.arange(5) - np.arange(5)[:, None]

    def ours(x, slopes):
        return layer(x, score_mod=alibi(slopes), mask_mod=recent)

    def theirs(x, slopes):
        twin = nnx.clone(plain)
        bias = (slopes[:, None, None] * ahead)[None]
        twin.attention_fn = functools.partial(nnx.dot_product_attention, bias=bias)
        return twin(x, mask=((ahead <= 0) & (ahead > -3))[None, None])

    slopes = normal(layer.num_heads)
    assert_close(with_gradients(ours, X, slopes), with_gradients(theirs, X, slopes))


def test_a_layers_own_functions_get_the_place_in_the_cache():
    functions = {"score_mod": alibi(jnp.float32([1, 2])), "mask_mod": recent}
    layer = build(lambda rngs: pk.nnx.MultiHeadAttention(2, X.shape[-1], rngs=rngs, **functions))
    whole = run(layer, X, decode=False)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, decode=True))
    assert_close(jnp.concatenate([step(layer, X[:, i : i + 1]) for i in range(5)], 1), whole)


def test_a_layer_applies_dropout_unless_deterministic():
    layer, plain = pair(dropout_rate=0.5, keep_rngs=False, decode=False)
    expected = run(plain, X, deterministic=True)
    assert_close(run(layer, X, deterministic=True), expected)
    dropped = jit(lambda layer: layer(X, deterministic=False, rngs=nnx.Rngs(1)))(layer)
    assert np.abs(dropped - expected).max() > 0.1
