"""The feed-forward layer with no gate."""

import jax
from flax import nnx

from portakern._ops.gated_mlp import ACTIVATIONS
from portakern.models._model import Parts


class MLP(nnx.Module):
    """`down(activation(up(x)))`, with biases."""

    def __init__(self, features: int, hidden_features: int, activation: str, make: Parts) -> None:
        self.activation = activation
        self.up = make.linear(features, hidden_features, use_bias=True)
        self.down = make.linear(hidden_features, features, use_bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(jax.jit(ACTIVATIONS[self.activation])(self.up(x)))
