"""Adapters on any NNX model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import portakern as pk

pytestmark = pytest.mark.usefixtures("unoptimised")

X = np.random.default_rng(0).normal(size=(2, 5, 32)).astype(np.float32)


class Wide(nnx.Linear):
    def __init__(self, rngs):
        super().__init__(32, 64, rngs=rngs)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.mlp = pk.nnx.GatedMLP(32, 64, rngs=rngs)
        self.last = Wide(rngs)

    def __call__(self, x):
        return self.last(self.mlp(self.attention(x)))


run = nnx.jit(lambda model: model(X))


def trained(model):
    """One step, which leaves the weights alone."""
    only_adapters = nnx.DiffState(0, nnx.LoRAParam)
    slope = nnx.jit(nnx.grad(lambda m: jnp.sin(m(X)).sum(), argnums=only_adapters))(model)
    factors = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x, dx: x - 0.01 * dx, factors, slope))
    return model


def test_a_layer_gains_the_scaled_product_of_its_factors():
    layer = nnx.Linear(32, 7, rngs=nnx.Rngs(0))
    before = np.asarray(layer(X))
    pk.nnx.add_lora(layer, 4, alpha=10, rngs=nnx.Rngs(1))
    np.testing.assert_allclose(layer(X), before, atol=1e-5)
    a, b = np.asarray(trained(layer).lora_a), np.asarray(layer.lora_b)
    assert b.any()
    np.testing.assert_allclose(layer(X), before + 2.5 * X @ a @ b, atol=1e-5)


@pytest.mark.parametrize("format", [None, "int4"])
def test_every_dense_layer_trains_and_merges(format):
    model = Model()
    if format:
        pk.nnx.quantize(model, format)
    before = run(model)
    assert len(pk.nnx.add_lora(model, 3, rngs=nnx.Rngs(1)).changed) == 8
    assert isinstance(model.last, Wide)
    after = run(trained(model))
    assert all(leaf.any() for leaf in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
    assert np.abs(after - before).max() > 0.01
    assert len(pk.nnx.merge_lora(model).changed) == 8
    assert type(model.mlp.up) is pk.nnx.Linear
    assert not jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    np.testing.assert_allclose(run(model), after, atol=1e-5)


def test_a_model_can_be_quantized_under_its_adapters():
    pk.nnx.add_lora(model := Model(), 3, rngs=nnx.Rngs(1))
    before = run(trained(model))
    assert len(pk.nnx.quantize(model, "int8").changed) == 8
    assert np.linalg.norm(run(model) - before) < 0.02 * np.linalg.norm(before)


def test_stacked_layers_get_stacked_factors():
    layers = nnx.vmap(lambda key: nnx.Linear(32, 7, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    pk.nnx.add_lora(layers, 2, rngs=nnx.Rngs(1))
    layers.lora_b[...] += 1
    each = nnx.vmap(lambda layer: layer(X))
    adapted = each(layers)
    pk.nnx.merge_lora(layers)
    np.testing.assert_allclose(each(layers), adapted, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 0}, "rank must be a positive integer"),
        ({"alpha": -1}, "alpha"),
        ({"rngs": 0}, "rngs must be an nnx.Rngs"),
        ({"include": "q_proj"}, "matches no dense layer.*'attention.key'"),
        ({"exclude": "*"}, "no layer to adapt"),
    ],
)
def test_bad_arguments_leave_the_model_unchanged(changes, message):
    with pytest.raises(ValueError, match=message):
        pk.nnx.add_lora(model := Model(), **{"rank": 2, "rngs": nnx.Rngs(0)} | changes)
    with pytest.raises(ValueError, match="has no adapter"):
        pk.nnx.merge_lora(model)
