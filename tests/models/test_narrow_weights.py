"""Weights that are in 16 bits only because their file was cannot be trained unawares."""

import jax
import numpy as np
import pytest
from flax import nnx
from models.checkpoints import FIXTURES, expected, loaded
from models.test_families import arguments_in, loss_of

import portakern as pk

TOKENS = np.arange(6)[None]


def loss(model):
    return model.loss(TOKENS)


@pytest.mark.parametrize(
    "gradient",
    [
        jax.grad(loss),
        nnx.grad(loss),
        jax.grad(jax.jit(loss)),
        jax.grad(jax.checkpoint(loss)),
        jax.grad(pk.accelerate(loss)),
        nnx.grad(loss, argnums=nnx.DiffState(0, nnx.PathContains("scale"))),
        nnx.grad(pk.accelerate(loss), argnums=nnx.DiffState(0, nnx.PathContains("kernel"))),
    ],
)
@pytest.mark.filterwarnings("ignore:.*accelerate")
def test_a_gradient_is_refused_however_it_is_taken(gradient):
    with pytest.raises(ValueError, match='dtype="float32"'):
        jax.eval_shape(gradient, loaded("llama"))


@pytest.mark.parametrize("name", ["qwen2", "bert-classes", "vit", "whisper"])
def test_every_kind_of_model_refuses(name):
    arguments = arguments_in(expected(name))
    with pytest.raises(ValueError, match="dtype="):
        jax.eval_shape(jax.grad(lambda model: loss_of(model, arguments)), loaded(name))


def test_a_dtype_that_was_chosen_is_obeyed():
    widened = jax.tree.map(lambda x: np.asarray(x, np.float32), loaded("llama"))
    for model, dtype in (loaded("llama", dtype="bfloat16"), "bfloat16"), (widened, "float32"):
        assert jax.eval_shape(jax.grad(loss), model).embed.embedding.dtype == dtype


def test_adapters_train_over_them():
    model = pk.models.load(FIXTURES / "llama", device="cpu")
    pk.nnx.add_lora(model, 2, rngs=nnx.Rngs(0), include="*.0.mlp.up")
    gradient = nnx.grad(nnx.jit(loss), argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert len(jax.tree.leaves(jax.eval_shape(gradient, model))) == 2
    with pytest.raises(ValueError, match="LoRAParam"):
        jax.eval_shape(nnx.grad(loss), model)


def test_they_can_be_mapped_over_and_quantized():
    model = loaded("llama")
    pair = jax.tree.map(lambda x: np.stack([x, x]), model)
    assert jax.eval_shape(jax.vmap(loss), pair).shape == (2,)
    counts = []
    for each in (model, loaded("llama", dtype="bfloat16")):
        tree = pk.quantize_weights(lambda model, x: model(x), each, TOKENS, format="int8")
        counts.append(len(jax.tree.leaves(tree)))
    assert counts[0] == counts[1] > len(jax.tree.leaves(model))
