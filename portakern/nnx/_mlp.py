"""The gated feed-forward layer."""

from typing import Any

import jax
from flax import nnx

from portakern._ops.gated_mlp import ACTIVATIONS, check_activation
from portakern._ops.matmul.rounding import check_compute_format
from portakern._quant.inputs import check_input_format
from portakern.device._placement import Placement
from portakern.nnx import _arguments, _qwix
from portakern.nnx._functional import Numerics, gated, value_of
from portakern.nnx._linear import Linear, shared_by_linears


class GatedMLP(nnx.Module):
    """`down(activation(gate(x)) * up(x))`, as one call of `pk.gated_mlp`.

    If one of the three has a bias or settings of its own, or has been replaced by another module
    such as `nnx.LoRA`, they are called one by one.

    >>> pk.nnx.GatedMLP(8, 32, rngs=nnx.Rngs(0))(jnp.ones((2, 8))).shape
    (2, 8)

    Args:
      features: the size of the last axis of the input and of the result.
      hidden_features: the size between the products.
      rngs: as in Flax.
      activation: as in `pk.gated_mlp`.
      use_bias: whether each of the three has a bias.
      input_format: as in `pk.matmul`. Setting the attribute sets it on the three.
      compute_format: as in `pk.accelerate`, and likewise.
      device: where the parameters are made; None is JAX's default.
      **options: other arguments of `Linear`, such as `dtype`, for all three.
    """

    input_format = shared_by_linears("input_format", check_input_format)
    compute_format = shared_by_linears("compute_format", check_compute_format)

    def __init__(
        self,
        features: int,
        hidden_features: int,
        *,
        rngs: nnx.Rngs,
        activation: str = "silu",
        use_bias: bool = False,
        input_format: str | None = None,
        compute_format: str | None = None,
        device: Placement | None = None,
        **options: Any,
    ) -> None:
        _arguments.check_sizes(features=features, hidden_features=hidden_features)
        check_activation(activation)
        self.features = features
        self.hidden_features = hidden_features
        self.activation = activation
        options.update(rngs=rngs, use_bias=use_bias, device=device)
        options.update(input_format=input_format, compute_format=compute_format)
        self.gate = Linear(features, hidden_features, **options)
        self.up = Linear(features, hidden_features, **options)
        self.down = Linear(hidden_features, features, **options)

    def __call__(self, x: Any) -> jax.Array:
        layers = (self.gate, self.up, self.down)
        plain = all(type(layer) is Linear and layer.bias is None for layer in layers)
        if plain and not any(map(_qwix.covers, layers)):
            numerics, *others = {Numerics.of(layer) for layer in layers}
            if not others and numerics.preferred_element_type is None:
                kernels = (value_of(layer.kernel) for layer in layers)
                return _qwix.unseen(gated)(numerics, self.activation, value_of(x), *kernels)
        check_activation(self.activation)
        return self.down(jax.jit(ACTIVATIONS[self.activation])(self.gate(x)) * self.up(x))
