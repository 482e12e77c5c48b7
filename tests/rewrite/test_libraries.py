"""The layers of JAX, Flax, Equinox and Haiku, and one model under each transformation."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from layers.support import TOKENS, Transformer, assert_close, build, jit, normal
from rewrite.support import calls, changed, check, integers, reasons, with_gradients

import portakern as pk

X = normal(2, 5, 8)
SEEN = np.arange(5) >= np.array([0, 2])[:, None]
BLOCK = {"layer_norm": 1, "rms_norm": 1, "dot_product_attention": 1, "matmul": 4}


def filled(types):
    return jax.tree.map(lambda leaf: 0.4 * normal(*leaf.shape), types)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": (2, 0)},
        {"query_seq_lengths": np.int32([5, 3]), "key_value_seq_lengths": np.int32([0, 4])},
        {"bias": normal(1, 4, 5, 5), "mask": SEEN[:, None, None]},
    ],
)
def test_jax_attention(options):
    function = functools.partial(jax.nn.dot_product_attention, **options)
    arrays = normal(2, 5, 4, 8), normal(2, 5, 2, 8), normal(2, 5, 2, 8, seed=1)
    check(function, *arrays, ops={"dot_product_attention": 1})


def test_linen():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, seen):
            mask = linen.make_attention_mask(seen, seen), linen.make_causal_mask(seen)
            attention = linen.MultiHeadDotProductAttention(2)
            return linen.RMSNorm()(attention(linen.LayerNorm()(x), mask=linen.combine_masks(*mask)))

    weights = filled(jax.eval_shape(Block().init, jax.random.key(0), X, SEEN))
    check(Block().apply, weights, X, SEEN, ops=BLOCK)


def test_equinox():
    def make(key):
        attention = eqx.nn.MultiheadAttention(2, 8, key=key)
        return eqx.nn.LayerNorm(8), attention, eqx.nn.RMSNorm(8)

    types, rest = eqx.partition(
        eqx.filter_eval_shape(make, jax.random.key(0)), lambda leaf: hasattr(leaf, "shape")
    )

    def block(weights, x):
        first, attention, last = eqx.combine(weights, rest)
        x = jax.vmap(first)(x)
        return jax.vmap(last)(attention(x, x, x, mask=jnp.tri(5, dtype=bool)))

    check(jax.vmap(block, (None, 0)), filled(types), X, ops=BLOCK)


def test_haiku():
    @hk.without_apply_rng
    @hk.transform
    def block(x, seen):
        x = hk.LayerNorm(-1, True, True)(x)
        attention = hk.MultiHeadAttention(2, 4, w_init=jnp.zeros)
        return hk.RMSNorm(-1)(attention(x, x, x, seen[:, None, None]))

    weights = filled(jax.eval_shape(block.init, jax.random.key(0), X, SEEN))
    check(block.apply, weights, X, SEEN, ops=BLOCK)


def test_nnx():
    ops = BLOCK | {"matmul": 7}
    check(lambda model, tokens: model(tokens), build(Transformer), TOKENS, ops=ops)


def test_nnx_state_is_updated():
    def decoder():
        attention = build(lambda rngs: nnx.MultiHeadAttention(2, 8, decode=True, rngs=rngs))
        attention.init_cache(X.shape)
        return attention

    def two_steps(call):
        return nnx.jit(lambda model: [call(model, X[:, i : i + 1]) for i in range(2)])

    def call(model, x):
        return model(x)

    ours, theirs = decoder(), decoder()
    assert changed(call, ours, X[:, :1]) == {"dot_product_attention": 1, "matmul": 4}
    assert_close(two_steps(pk.accelerate(call))(ours), two_steps(call)(theirs))
    assert_close(nnx.state(ours), nnx.state(theirs))
    assert ours.cache_index[...] == 2


SHAPES = {"qkv": (8, 3, 2, 4), "gate": (8, 6), "up": (8, 6), "down": (6, 8), "scale": (8,)}
LAYERS = {name: normal(2, *shape, seed=i) / 3 for i, (name, shape) in enumerate(SHAPES.items())}
ARGUMENTS = (LAYERS, normal(8, 6), normal(4, 5, 8), integers(6, 4, 5))
MODEL = {
    "rms_norm": 1,
    "matmul": 1,
    "dot_product_attention": 1,
    "gated_mlp": 1,
    "linear_cross_entropy": 1,
}


def model(layers, head, x, labels):
    @jax.checkpoint
    def layer(x, w):
        y = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w["scale"]
        q, k, v = jnp.einsum("btd,dcnh->cbtnh", y, w["qkv"])
        logits = jnp.einsum("btnh,bsnh->bnts", q, k)
        seen = jnp.tri(5, dtype=bool) & (labels > 0)[:, None, None]
        weights = jax.nn.softmax(jnp.where(seen, logits, -1e9))
        x += jnp.einsum("bnts,bsnh->btnh", weights, v).reshape(x.shape)
        return x + (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"], None

    logits = jax.lax.scan(layer, x, layers)[0] @ head
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@functools.cache
def expected():
    return jit(with_gradients(model))(*ARGUMENTS)


def test_a_model_in_a_scan():
    assert changed(model, *ARGUMENTS) == calls(pk.accelerate(model), *ARGUMENTS) == MODEL
    assert_close(jit(with_gradients(pk.accelerate(model)))(*ARGUMENTS), expected())


@pytest.mark.thorough
def test_a_model_under_vmap_and_jvp():
    def transformed(function):
        each = jax.vmap(lambda x, y: function(*ARGUMENTS[:2], x[None], y[None]))
        return jax.jvp(lambda x: each(x, ARGUMENTS[3]), ARGUMENTS[2:3], (normal(4, 5, 8, seed=1),))

    assert_close(*jit(lambda: (transformed(pk.accelerate(model)), transformed(model)))())


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_a_model_on_a_mesh(kind):
    axis_type = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Explicit)
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    specs = (jax.P(), jax.P(), jax.P("data"), jax.P("data"))
    function = model
    if kind == "shard_map":
        function = jax.shard_map(
            lambda *args: jax.lax.pmean(model(*args), "data"), in_specs=specs, out_specs=jax.P()
        )
    with jax.set_mesh(mesh):
        arguments = jax.device_put(ARGUMENTS, specs)
        assert changed(function, *arguments) == MODEL, reasons(function, *arguments)
        result = jit(with_gradients(pk.accelerate(function)))(*arguments)
    assert_close(result, expected())


@pytest.mark.thorough
def test_a_model_is_exported_with_a_symbolic_batch():
    types = jax.export.symbolic_args_specs(ARGUMENTS, (None, None, "b, _, _", "b, _"))
    assert changed(model, *types) == MODEL, reasons(model, *types)
    with pk.use("xla"):
        exported = jax.export.export(jax.jit(pk.accelerate(model)))(*types)
    assert_close(exported.call(*ARGUMENTS), expected()[0])


def test_quantized_weights_reach_every_op():
    def function(weights, *inputs):
        return model(*weights, *inputs)

    packed = pk.quantize_weights(function, ARGUMENTS[:2], *ARGUMENTS[2:], format="int8")
    assert calls(pk.accelerate(function), packed, *ARGUMENTS[2:]) == MODEL
    assert not reasons(function, packed, *ARGUMENTS[2:])
    assert_close(jit(pk.accelerate(function))(packed, *ARGUMENTS[2:]), expected()[0], 1e-2)
