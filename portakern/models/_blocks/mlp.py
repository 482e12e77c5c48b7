"""The feed-forward layer with no gate."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from portakern._ops.gated_mlp import ACTIVATIONS
from portakern.models._model import Parts


def _gelu_by_erf(x: jax.Array) -> jax.Array:
    """As PyTorch spells it. XLA takes over twice as long for the `erfc` in `jax.nn.gelu`."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (0.5 * wide * (1 + jax.lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


_ACTIVATIONS = ACTIVATIONS | {"gelu_exact": _gelu_by_erf}


class MLP(nnx.Module):
    """`down(activation(up(x)))`, with biases."""

    def __init__(self, features: int, hidden_features: int, activation: str, make: Parts) -> None:
        self.activation = activation
        self.up = make.linear(features, hidden_features, use_bias=True)
        self.down = make.linear(hidden_features, features, use_bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.jit(_ACTIVATIONS[self.activation])(self.up(x)))
