"""What a deep stack of layers keeps for its backward pass, beside the same stack in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import pytest
from dispatch.helpers import compiled
from dispatch.op_table import plain_gated_mlp, plain_layer_norm, plain_rms_norm

import portakern as pk

LAYERS, TOKENS, FEATURES = 16, 4096, 64
VECTOR, UP = (FEATURES,), (FEATURES, 4 * FEATURES)


def activations_a_layer(layer, shapes):
    """The gradient's temporary memory, in arrays of the input's size for each layer."""

    def loss(x, weights):
        return jax.lax.scan(lambda x, w: (x + layer(x, *w), None), x, weights)[0].sum()

    x = jax.ShapeDtypeStruct((TOKENS, FEATURES), jnp.float32)
    weights = [jax.ShapeDtypeStruct((LAYERS, *shape), x.dtype) for shape in shapes]
    memory = compiled(jax.grad(loss, (0, 1)), x, weights).memory_analysis()
    return memory.temp_size_in_bytes / (LAYERS * x.size * x.dtype.itemsize)


@pytest.mark.parametrize(
    ("op", "plain", "shapes", "most"),
    [
        (pk.rms_norm, plain_rms_norm, [VECTOR], 1.5),
        (pk.layer_norm, plain_layer_norm, [VECTOR] * 2, 1.5),
        (pk.gated_mlp, plain_gated_mlp, [UP, UP, UP[::-1]], 3),
    ],
    ids=["rms_norm", "layer_norm", "gated_mlp"],
)
def test_a_layer_keeps_only_its_input(op, plain, shapes, most):
    theirs = activations_a_layer(plain, shapes)
    for kernel in ("xla", "native"):
        ours = activations_a_layer(functools.partial(op, implementation=kernel), shapes)
        assert ours < most < theirs, kernel
