"""MoE against a dense loop in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from layers.support import assert_close, build, jit, layer_with_gradients, normal, run

import portakern as pk

X = normal(4, 3, 32)


def experts(top_k=2, **options):
    return build(lambda rngs: pk.nnx.MoE(32, 8, 5, top_k, rngs=rngs, **options))


def floats(variable):
    value = variable.get_value()
    value = value.dequantize() if isinstance(value, pk.QuantizedArray) else value
    return np.asarray(value, np.float64)


def routes(layer, tokens):
    scores = np.exp(tokens @ floats(layer.router.kernel))
    scores /= scores.sum(-1, keepdims=True)
    return scores, np.argsort(-scores, -1, kind="stable")[:, : layer.top_k]


def looped(layer, x):
    gate, up, down = map(floats, (layer.gate, layer.up, layer.down))
    tokens = x.reshape(-1, 32).astype(np.float64)
    out = np.zeros_like(tokens)
    for row, token, scores, chosen in zip(out, tokens, *routes(layer, tokens), strict=True):
        total = scores[chosen].sum() if layer.normalize_weights else 1
        for e in chosen:
            hidden = token @ gate[e] / (1 + np.exp(-token @ gate[e])) * (token @ up[e])
            row += scores[e] / total * hidden @ down[e]
    return out.reshape(x.shape).astype(x.dtype)


def every_expert(layer, x):
    scores = jax.nn.softmax(x @ layer.router.kernel[...])
    scores = jnp.where(scores >= jax.lax.top_k(scores, layer.top_k)[0][..., -1:], scores, 0)
    gate, up = (jnp.einsum("btk,ekn->bten", x, w[...]) for w in (layer.gate, layer.up))
    weights = scores / scores.sum(-1, keepdims=True)
    return jnp.einsum("bte,bten,enk->btk", weights, jax.nn.silu(gate) * up, layer.down[...])


def call(layer, x):
    return layer(x)


@pytest.mark.parametrize(("top_k", "normalize"), [(2, True), (1, False)])
def test_the_output_is_the_loops(top_k, normalize):
    layer = experts(top_k, normalize_weights=normalize)
    assert_close(run(layer, X), looped(layer, X))
    assert [record.op for record in pk.explain(call, layer, X)].count("ragged_dot") == 3


def test_no_token_is_dropped_when_all_pick_the_same_experts():
    layer = experts()
    layer.router.kernel.set_value(np.zeros((32, 5), np.float32))
    assert_close(layer(X), looped(layer, X))


@pytest.fixture(scope="module")
def dense_gradients():
    return layer_with_gradients(experts(), every_expert, X)


def test_gradients_under_vmap(dense_gradients):
    mapped = layer_with_gradients(experts(), lambda layer, x: jax.vmap(layer)(x), X)
    assert_close(mapped, dense_gradients)


@pytest.mark.parametrize("kind", ["explicit", "automatic", "shard_map"])
def test_a_sharded_batch(kind, dense_gradients):
    mesh = jax.make_mesh(
        (4,), ("b",), (AxisType.Auto if kind == "automatic" else AxisType.Explicit,)
    )
    graph, state = nnx.split(experts())

    def forward(state, x):
        return nnx.merge(graph, state)(x)

    if kind == "shard_map":
        forward = jax.shard_map(forward, mesh=mesh, in_specs=(P(), P("b")), out_specs=P("b"))

    def both(state, x, cotangent):
        out, pull = jax.vjp(forward, state, x)
        return out, pull(cotangent)

    batch = jax.device_put((X, normal(*X.shape, seed=9)), NamedSharding(mesh, P("b")))
    arguments = jax.device_put(state, NamedSharding(mesh, P())), *batch
    compiled = jit(both).lower(*arguments).compile()
    assert_close(compiled(*arguments), dense_gradients)
    assert kind == "automatic" or "all-gather" not in compiled.as_text()


def test_quantized_experts_keep_a_float_router():
    layer = experts()
    report = pk.nnx.quantize(layer, "int8")
    assert (list(report.changed), list(report.left)) == ([""], ["router"])
    assert layer.down.shape == (5, 8, 32)
    exact = run(layer, X)
    assert_close(exact, looped(layer, X))
    layer.input_format = "int8"
    assert 1e-5 < np.abs(run(layer, X) - exact).max() / np.abs(exact).max() < 0.05


def test_shapes_and_dtypes():
    layer = experts(dtype=jnp.bfloat16)
    for shape in [(32,), (0, 32)]:
        out = jax.eval_shape(layer, np.zeros(shape, np.float32))
        assert (out.shape, out.dtype) == (shape, jnp.bfloat16)
    assert jax.eval_shape(layer.balance_loss, X).dtype == jnp.float32


def test_each_expert_is_initialised_for_its_own_fan_in():
    layer = pk.nnx.MoE(32, 32, 8, 2, router_init=jax.nn.initializers.zeros, rngs=nnx.Rngs(0))
    assert floats(layer.gate).std() == pytest.approx(32**-0.5, rel=0.05)
    assert layer.balance_loss(X) == pytest.approx(2)


def test_the_balance_loss_counts_unmasked_tokens():
    layer, mask = experts(), np.arange(12).reshape(4, 3) % 3 > 0
    scores, chosen = routes(layer, X[mask])
    expected = 5 * np.bincount(chosen.ravel(), minlength=5) / len(chosen) @ scores.mean(0)
    loss_and_gradient = jit(jax.value_and_grad(pk.nnx.MoE.balance_loss))
    loss, gradient = loss_and_gradient(layer, X, mask)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert floats(gradient.router.kernel).any()
    assert loss_and_gradient(layer, X, np.zeros_like(mask))[0] == 0
