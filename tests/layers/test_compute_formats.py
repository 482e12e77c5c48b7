"""`compute_format` on the layers and on `models.load`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from models.checkpoints import FIXTURES, expected
from ops.test_compute_formats import error, normal
from rewrite.test_compute_formats import V100, on_an_h100  # noqa: F401

import portakern as pk
from portakern._ops import compute_formats

pytestmark = pytest.mark.usefixtures("unoptimised")
X = normal(2, 256, 128)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def of_nnx(make, call=lambda layer, x: layer(x)):
    def gradients(format):
        layer = make(compute_format=format, rngs=nnx.Rngs(0))
        return jax.jit(jax.grad(lambda layer: jnp.sin(call(layer, X)).sum()))(layer)

    return gradients


def of_linen(make, *sizes, method=None):
    def gradients(format):
        layer = make(*sizes, compute_format=format)
        variables = layer.init(jax.random.key(0), X, method=method)
        loss = jax.grad(lambda variables: jnp.sin(layer.apply(variables, X, method=method)).sum())
        return jax.jit(loss)(variables)

    return gradients


LAYERS = {
    "Linear": of_nnx(lambda **options: pk.nnx.Linear(128, 128, **options)),
    "Embed": of_nnx(lambda **options: pk.nnx.Embed(128, 128, **options), pk.nnx.Embed.attend),
    "GatedMLP": of_nnx(lambda **options: pk.nnx.GatedMLP(128, 128, **options)),
    "MoE": of_nnx(lambda **options: pk.nnx.MoE(128, 128, num_experts=2, top_k=1, **options)),
    "attention": of_nnx(lambda **o: pk.nnx.MultiHeadAttention(2, 128, decode=False, **o)),
    "linen Dense": of_linen(pk.linen.Dense, 128),
    "linen Embed": of_linen(pk.linen.Embed, 128, 128, method="attend"),
    "linen GatedMLP": of_linen(pk.linen.GatedMLP, 128),
    "linen attention": of_linen(pk.linen.MultiHeadDotProductAttention, 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_rounds_only_where_that_is_fast(name):
    plain = flat(LAYERS[name](None))
    assert 0.001 < error(flat(LAYERS[name]("int8")), plain) < 0.05
    with pk.assume_chips(cuda=V100):
        np.testing.assert_array_equal(flat(LAYERS[name]("bfloat16")), plain)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_refuses_an_unknown_format(name):
    with pytest.raises(ValueError, match="one of bfloat16, int8, fp8; got 'int4'"):
        LAYERS[name]("int4")


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(
        compute_formats, "_LEAST_SIZES", dict.fromkeys(compute_formats._LEAST_SIZES, 0)
    )
    yield
    jax.clear_caches()


def load(source, **options):
    return pk.models.load(source, device="cpu", dtype="float32", **options)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_loaded_model_trains_in_the_format_and_stores_none(family, at_any_size, tmp_path):
    tokens, model = expected(family)["tokens"], load(FIXTURES / family, compute_format="fp8")
    gradients = jax.jit(jax.grad(lambda model: model.loss(tokens)))
    plain = flat(gradients(load(FIXTURES / family)))
    assert 0.01 < error(flat(gradients(model)), plain) < 0.5
    for store in (pk.models.save, pk.models.export):
        store(model, folder := tmp_path / store.__name__)
        assert error(flat(gradients(load(folder))), plain) < 1e-5


def test_lora_trains_on_a_quantized_model_in_a_format(at_any_size):
    def gradients(format):
        model = load(FIXTURES / "llama", quantize="int8", compute_format=format)
        pk.nnx.add_lora(model, rank=4, rngs=nnx.Rngs(0))
        wanted = nnx.DiffState(0, nnx.LoRAParam)
        tokens = expected("llama")["tokens"]
        return flat(nnx.jit(nnx.grad(lambda model: model.loss(tokens), argnums=wanted))(model))

    assert 0.0005 < error(gradients("int8"), gradients(None)) < 0.1


def test_load_refuses_an_unknown_format_before_it_reads():
    with pytest.raises(ValueError, match="one of bfloat16, int8, fp8; got 'int4'"):
        load("no such folder", compute_format="int4")
