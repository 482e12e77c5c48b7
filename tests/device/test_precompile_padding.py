"""`pad=True` gives the unpadded function's results, or refuses the function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")
X = np.random.default_rng(0).standard_normal((3, 4), np.float32)
W = np.random.default_rng(1).standard_normal((4, 4), np.float32)


def attend(x):
    return pk.dot_product_attention(x, x, x)


def own_columns(x):
    return x.at[jnp.arange(len(x)), x.argmin(1)].set(x[np.arange(len(x)), x.argmax(1)])


def flattened(x):
    tokens = jnp.tanh(x.reshape(-1, 2) @ W[:2, :2]).reshape(x.shape)
    return tokens + x.T.reshape(-1).reshape(4, -1).T


APART = {
    "dense": lambda x: jax.nn.softmax(jax.nn.gelu(x @ W)) + jnp.tile(W[:1], (len(x), 1)),
    "along a row": lambda x: jnp.sort(x.cumsum(1)[:, ::-1]) + lax.top_k(x, 1)[0],
    "reshaped": flattened,
    "indexed": lambda x: own_columns(x) + jnp.take_along_axis(x, x.argsort(1), 1),
    "looked up": lambda x: jnp.asarray(W)[x.argmax(1)] + jnp.stack([x, x]).sum(0),
    "ops": lambda x: attend(pk.rms_norm(pk.matmul(x, W)).reshape(-1, 2, 1, 2)),
    "convolved": lambda x: lax.conv(x[:, None], W[:1, None, :3], (1,), "SAME"),
    "scan": lambda x: lax.scan(lambda h, c: (h + c, h), jnp.zeros(len(x)), x.T)[1].T,
    "map": lambda x: lax.map(jax.checkpoint(jnp.flip), x),
    "while": jax.vmap(lambda row: lax.while_loop(lambda r: r.sum() < 9, lambda r: r + 1, row)),
    "cond": lambda x: lax.cond(W[0, 0] > 0, jnp.sin, jnp.cos, x),
    "gradient": jax.grad(lambda x: jnp.square(pk.rms_norm(x) @ W).sum()),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
}
TOGETHER = {
    "mean": lambda x: x.mean(0),
    "centred": lambda x: x - x.mean(0),
    "softmax": lambda x: jax.nn.softmax(x, 0),
    "size": lambda x: x / len(x),
    "only the size": lambda x: jnp.ones(len(x)).sum(),
    "power": lambda x: x ** len(x),
    "constant": lambda x: x * np.linspace(0, 1, len(x))[:, None],
    "branch": lambda x: jnp.sin(x) if len(x) > 3 else x,
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "sorted": lambda x: jnp.sort(x, 0),
    "last": lambda x: x - x[-1],
    "gram": lambda x: x @ x.T @ x,
    "reshaped": lambda x: x.reshape(4, -1).T,
    "gathered": lambda x: x[x.argmax(1)],
    "scattered": lambda x: x.at[x.argmax(1)].add(1.0),
    "attended": lambda x: attend(x[None, :, None])[0, :, 0],
    "convolved": lambda x: lax.conv(x.T[:, None], W[:1, None, :3], (1,), "SAME")[:, 0].T,
    "scan": lambda x: lax.scan(lambda h, row: (h + row, h), W[0], x, reverse=True)[1],
    "late in a loop": lambda x: lax.fori_loop(0, 2, lambda _, c: (c[1], c[1][::-1]), (x, x))[0],
    "while": lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x),
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.T.shape).T,
    "callback": lambda x: jax.pure_callback(np.flipud, jax.typeof(x), x),
}


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_are_padded(name):
    ready = pk.precompile(APART[name], X, batch_sizes=[4], pad=True)
    np.testing.assert_allclose(ready(X), jax.jit(APART[name])(X), rtol=1e-5, atol=1e-6)
    assert ready.compiled_sizes == (4,)


@pytest.mark.parametrize("name", TOGETHER)
def test_what_the_padding_could_change_is_refused(name):
    with pytest.raises(ValueError, match=r"pad=True could change result of .*pad=False"):
        pk.precompile(TOGETHER[name], X, batch_sizes=[4], pad=True)


def test_an_op_on_a_sharded_batch_is_padded():
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    example = jax.ShapeDtypeStruct((4, 4), X.dtype, sharding=jax.NamedSharding(mesh, jax.P("rows")))
    ready = pk.precompile(pk.rms_norm, example, batch_sizes=[4], pad=True)
    np.testing.assert_allclose(ready(X), X / np.sqrt(np.mean(X * X, 1, keepdims=True)), rtol=1e-4)


def test_experts_are_padded_though_they_sort_the_tokens():
    moe = pk.nnx.MoE(4, 8, num_experts=3, top_k=2, rngs=nnx.Rngs(0))
    ready = pk.precompile(lambda x, m: m(x), X, moe, batch_sizes=[4], pad=True)
    np.testing.assert_allclose(ready(X, moe), nnx.jit(lambda m: m(X))(moe), rtol=1e-5, atol=1e-7)
    for function in (
        lambda x, m: m(x / len(x)),
        lambda x, m: jax.grad(lambda m: m(x).sum())(m).down,
    ):
        with pytest.raises(ValueError, match="could change"):
            pk.precompile(function, X, moe, batch_sizes=[4], pad=True)


def test_batch_statistics_are_refused_only_while_they_are_taken():
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"could change args\[1\].mean"):
        pk.precompile(lambda x, m: (m(x), x)[1], X, norm, batch_sizes=[4], pad=True)
    norm.eval()
    ready = pk.precompile(lambda x, m: m(x), X, norm, batch_sizes=[4], pad=True)
    np.testing.assert_allclose(ready(X, norm), X, rtol=1e-4)
