"""Comparisons and a small model that the layers' tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import portakern as pk

# These programs are tiny and run once, so optimising their machine code would be most of the time.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def build(make):
    """`make(rngs)` with random parameters, biases and scales too, and no initialiser compiled."""
    model = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    variables = [v for _, v in nnx.iter_graph(model) if isinstance(v, nnx.Variable)]
    for seed, variable in enumerate(variables):
        values = 0.3 * normal(*variable.shape, seed=seed)
        variable.set_value(jnp.asarray(np.asarray(values, variable.dtype)))
    return model


def assert_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        scale = np.nanmax(np.abs(wanted), initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def with_gradients(function, *args):
    """The result, and its gradient in every argument under an uneven cotangent."""

    def both(*args):
        out, pull = jax.vjp(function, *args)
        return out, pull(normal(*out.shape, seed=9).astype(out.dtype))

    return jit(both)(*args)


def layer_with_gradients(layer, call, *inputs):
    graph, state = nnx.split(layer)
    return with_gradients(lambda state, *x: call(nnx.merge(graph, state), *x), state, *inputs)


def run(model, *inputs, **options):
    return jit(lambda model, *inputs: model(*inputs, **options))(model, *inputs)


def kernels(function, *args):
    return [(record.op, record.kernel) for record in pk.explain(function, *args)]


class Transformer(nnx.Module):
    """One block and a tied head, from the layers of `library`: Flax's or ours."""

    def __init__(self, rngs, library=nnx):
        self.embed = library.Embed(24, 16, rngs=rngs)
        self.norm = library.LayerNorm(16, rngs=rngs)
        self.attention = library.MultiHeadAttention(4, 16, num_kv_heads=2, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            library.RMSNorm(16, rngs=rngs),
            library.Linear(16, 32, rngs=rngs),
            jax.nn.gelu,
            library.Linear(32, 16, rngs=rngs),
        )

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens))
        return self.embed.attend(x + self.mlp(x))


TOKENS = np.random.default_rng(0).integers(24, size=(2, 7), dtype=np.int32)
