"""Dropout on attention's weights is rewritten, and drops the very values that the code does."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from layers.support import assert_close, jit, normal
from rewrite.support import arguments_of, changed, check, reasons, with_gradients

import portakern as pk

ONE = {"dot_product_attention": 1}
Q, K, V = (normal(4, 5, 3, 8, seed=seed) for seed in range(3))
X, KEY = normal(4, 5, 8), jax.random.key(1)
SEEN = np.arange(5) >= np.array([0, 2, 5, 1])[:, None]


def attend(q, k, v, key, rate=0.3, order="bnts"):
    logits = jnp.einsum(f"btnh,bsnh->{order}", q, k)
    causal = jnp.tri(q.shape[1], 5, dtype=bool)
    logits = jnp.where(causal, logits, -1e9) if order.endswith("ts") else logits
    weights = jax.nn.softmax(logits, order.index("s"))
    kept = jax.random.bernoulli(key, 1 - rate, weights.shape)
    return jnp.einsum(f"{order},bsnh->btnh", jnp.where(kept, weights / (1 - rate), 0), v)


def holds_a_mask(function, *args):
    return "random_bits" in str(jax.make_jaxpr(pk.accelerate(function))(*args))


@pytest.mark.parametrize("order", ["bnts", "sbtn"])
@pytest.mark.parametrize("is_partitionable", [True, False])
def test_threefry_is_drawn_in_the_op(is_partitionable, order):
    def function(q, k, v, key):  # An odd number of weights, which the old layout pads.
        return attend(q[:1], k[:1], v[:1], key, order=order)

    with jax.threefry_partitionable(is_partitionable):
        assert not holds_a_mask(function, Q, K, V, KEY)
        check(function, Q, K, V, KEY, ops=ONE)


@pytest.mark.parametrize(
    ("key", "rate", "is_held"),
    [
        (jax.random.PRNGKey(1), jnp.float32(0.3), False),
        (KEY, jnp.float16(0.25), False),
        (jax.random.key(1, impl="rbg"), 0.3, True),
    ],
)
def test_any_key_and_a_rate_that_is_an_array(key, rate, is_held):
    assert holds_a_mask(attend, Q, K, V, key, rate) == is_held
    check(attend, Q, K, V, key, rate, ops=ONE, tolerance=2e-5 if rate != 0.25 else 2e-3)


def test_dropout_keeps_the_ops_own_options():
    given = arguments_of(attend, Q, K, V, KEY)
    assert (given["is_causal"], given["score_mod"]) == (True, None)
    assert given["dropout_mod"] is not None


def scanned(q, k, v, keys):
    return jax.lax.scan(jax.checkpoint(lambda q, key: (attend(q, k, v, key), None)), q, keys)[0]


@pytest.mark.parametrize("function", [jax.vmap(attend, (None, None, None, 0)), scanned])
def test_under_vmap_scan_and_checkpoint(function):
    check(function, Q, K, V, jax.random.split(KEY), ops=ONE)


@pytest.mark.thorough
def test_with_vmap_outside():
    forms = (jax.vmap(f, (None, None, None, 0)) for f in (pk.accelerate(attend), attend))
    assert_close(*(jit(with_gradients(f))(Q, K, V, jax.random.split(KEY)) for f in forms))


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_on_a_mesh(kind):
    axis_type = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Explicit)
    specs, function = (*[jax.P("data")] * 3, jax.P()), attend
    if kind == "shard_map":
        function = jax.shard_map(attend, in_specs=specs, out_specs=specs[0])
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        # One shard's logits are all far below the fill.
        query, key = Q.copy(), K.copy()
        query[2, ..., 0], key[2, ..., 0] = 2**16, -(2**15)
        args = jax.device_put((query[:, :4], key, V, KEY), specs)
        assert changed(function, *args) == ONE, reasons(function, *args)
        forms = (pk.accelerate(function), function)
        assert_close(*(jit(with_gradients(form))(*args) for form in forms))


def filled(types):
    return jax.tree.map(lambda leaf: 0.4 * normal(*leaf.shape), types)


LAYER = ONE | {"matmul": 4}


@pytest.mark.parametrize("broadcast", [True, False])
def test_linen(broadcast):
    layer = linen.MultiHeadDotProductAttention(
        2, dropout_rate=0.3, broadcast_dropout=broadcast, deterministic=False
    )

    def apply(weights, x, seen, key):
        mask = linen.make_attention_mask(seen, seen), linen.make_causal_mask(seen)
        return layer.apply(weights, x, mask=linen.combine_masks(*mask), rngs={"dropout": key})

    check(apply, filled(jax.eval_shape(layer.init, KEY, X)), X, SEEN, KEY, ops=LAYER)


@pytest.mark.parametrize("broadcast", [True, False])
def test_nnx_and_its_stream_moves_on(broadcast):
    options = {"broadcast_dropout": broadcast, "deterministic": False, "decode": False}
    model = nnx.MultiHeadAttention(2, 8, dropout_rate=0.5, rngs=nnx.Rngs(0), **options)
    twin, mask = nnx.clone(model), SEEN[:, None, None]
    assert changed(lambda model: model(X, mask=mask), model) == LAYER
    call = nnx.jit(lambda model, twin: (pk.accelerate(model)(X, mask=mask), twin(X, mask=mask)))
    results = [call(model, twin) for _ in range(2)]
    assert_close(*zip(*results, strict=True))
    assert not np.allclose(results[0][0], results[1][0])


def test_equinox():
    layer = eqx.filter_eval_shape(eqx.nn.MultiheadAttention, 2, 8, dropout_p=0.3, key=KEY)
    types, rest = eqx.partition(layer, lambda leaf: hasattr(leaf, "shape"))

    def apply(weights, x, key):
        return eqx.combine(weights, rest)(x, x, x, mask=jnp.tri(5, dtype=bool), key=key)

    check(jax.vmap(apply, (None, 0, 0)), filled(types), X, jax.random.split(KEY, 4), ops=LAYER)


def test_as_in_transformers_flax_models():
    def block(q, k, v, seen, key):
        bias = jnp.where(seen[:, None, None], 0.0, jnp.finfo(q.dtype).min)
        weights = linen.dot_product_attention_weights(q, k, bias, dropout_rng=key, dropout_rate=0.3)
        return jnp.einsum("...hqk,...khd->...qhd", weights, v)

    check(block, Q, K, V, SEEN, KEY, ops=ONE)


def test_haiku():
    @hk.transform
    def block(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k))
        return jnp.einsum("bnts,bsnh->btnh", hk.dropout(hk.next_rng_key(), 0.3, weights), v)

    check(block.apply, {}, KEY, Q, K, V, ops=ONE)
