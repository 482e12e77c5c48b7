"""The Linen layers, with the parameters of Linen's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from layers.support import TOKENS, assert_close, build, jit, kernels, normal, run, with_gradients

import portakern as pk

X = normal(2, 3, 32)
KEY = np.zeros(2, np.uint32)


class Transformer(linen.Module):
    library: object

    @linen.compact
    def __call__(self, tokens):
        embed = self.library.Embed(24, 16)
        x = embed(tokens)
        attention = self.library.MultiHeadDotProductAttention(4, normalize_qk=True)
        x += attention(self.library.LayerNorm()(x), mask=linen.make_causal_mask(tokens))
        x += self.library.Dense(16)(self.library.RMSNorm(epsilon=0.1)(x))
        return embed.attend(x)


def random_variables(model, *inputs):
    leaves, structure = jax.tree.flatten(jax.eval_shape(model.init, KEY, *inputs))
    return structure.unflatten(
        (0.3 * normal(*leaf.shape, seed=i)).astype(leaf.dtype) for i, leaf in enumerate(leaves)
    )


def test_a_linen_models_parameters_give_its_outputs_and_gradients():
    ours, theirs = Transformer(pk.linen), Transformer(linen)
    variables = random_variables(theirs, TOKENS)
    assert_close(random_variables(ours, TOKENS), variables, 0)
    assert_close(
        with_gradients(lambda variables: ours.apply(variables, TOKENS), variables),
        with_gradients(lambda variables: theirs.apply(variables, TOKENS), variables),
    )
    ops = [op for op, _ in kernels(ours.apply, variables, TOKENS)]
    assert [ops.count(op) for op in ("matmul", "layer_norm", "dot_product_attention")] == [6, 3, 1]


def test_narrow_and_partitioned_weights_reach_the_native_kernels():
    init = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
    layer = pk.linen.MultiHeadAttention(4, param_dtype=jnp.bfloat16, kernel_init=init)
    used = kernels(layer.apply, random_variables(layer, X), X)
    assert [kernel for _, kernel in used] == ["native"] * 5


def test_attention_takes_a_score_mod_and_a_mask_mod_and_decodes_with_them():
    variables, length = random_variables(pk.linen.MultiHeadAttention(4), X), X.shape[1]
    ahead = np.arange(length) - np.arange(length)[:, None]
    biased = functools.partial(linen.dot_product_attention, bias=0.5 * ahead)
    flax = linen.MultiHeadAttention(4, attention_fn=biased)
    expected = jit(flax.apply)(variables, X, mask=(ahead <= 0) & (ahead > -2))

    layer = pk.linen.MultiHeadAttention(4, score_mod=lambda score, b, h, t, s: score + (s - t) / 2)
    given = {"mask_mod": lambda b, h, t, s: (s <= t) & (s > t - 2)}
    assert_close(jit(functools.partial(layer.apply, **given))(variables, X), expected)

    decoder = layer.clone(decode=True)
    step = jit(functools.partial(decoder.apply, mutable="cache", **given))
    types = jax.eval_shape(decoder.init, jax.random.key(0), X)["cache"]
    state = {"cache": jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), types)}
    for place in range(3):
        out, state = step(variables | state, X[:, place : place + 1])
        assert_close(out, expected[:, place : place + 1])


def test_dropout_is_flaxs():
    layer = pk.linen.MultiHeadAttention(4, dropout_rate=0.5)
    variables = random_variables(pk.linen.MultiHeadAttention(4), X)
    kept, dropped = jit(
        lambda: [layer.apply(variables, X, deterministic=d, rngs=KEY) for d in (True, False)]
    )()
    assert np.abs(kept - dropped).max() > 0.1
    flax = linen.MultiHeadAttention(4, dropout_rate=0.5, deterministic=False)
    assert_close(dropped, jit(flax.apply)(variables, X, rngs=KEY))


@pytest.mark.parametrize(
    ("name", "sizes", "options", "quantized"),
    [
        ("Linear", (8,), {}, True),
        ("GatedMLP", (8,), {"activation": "relu"}, True),
        ("GatedMLP", (8,), {"use_bias": True}, False),
        ("MoE", (8, 5, 2), {"normalize_weights": False}, True),
    ],
)
def test_the_parameters_of_an_nnx_layer_give_its_output(name, sizes, options, quantized):
    stateful = build(lambda rngs: getattr(pk.nnx, name)(32, *sizes, rngs=rngs, **options))
    layer = getattr(pk.linen, name)(*sizes, **options)

    def variables():
        return {"params": nnx.to_pure_dict(nnx.state(stateful))}

    assert jax.tree.map(np.shape, random_variables(layer, X)) == jax.tree.map(np.shape, variables())
    if quantized:
        pk.nnx.quantize(stateful, "int8")
    assert_close(jit(layer.apply)(variables(), X), run(stateful, X))
    if name == "MoE":
        assert_close(layer.apply(variables(), X, method="balance_loss"), stateful.balance_loss(X))


def test_a_quantized_embedding_is_transposed():
    table = pk.quantize(normal(32, 8), "int8")
    variables = {"params": {"embedding": table}}
    assert_close(pk.linen.Embed(8, 32).apply(variables, np.arange(8)), table.dequantize().T, 0)
    with pytest.raises(ValueError, match=r"embedding must have shape \(8, 32\)"):
        pk.linen.Embed(32, 8).apply(variables, np.arange(8))
