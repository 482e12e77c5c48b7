"""The mixture-of-experts layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer

from portakern._ops.arguments import as_optional_array
from portakern.device._placement import Placement
from portakern.nnx import _arguments, _experts, _qwix
from portakern.nnx._functional import Numerics, value_of
from portakern.nnx._linear import Linear
from portakern.nnx._placement import initialising

_default_router_init = jax.nn.initializers.lecun_normal()


class MoE(nnx.Module):
    """Gated MLPs of which each token runs `top_k`, on `pk.ragged_dot`. No token is dropped.

    `router` is a `Linear` without bias. `gate` and `up` are [num_experts, features,
    hidden_features] and `down` is [num_experts, hidden_features, features]; the value of each may
    be a `QuantizedArray`.

    >>> layer = pk.nnx.MoE(8, 16, num_experts=4, top_k=2, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((2, 5, 8))
    >>> layer(x).shape, layer.balance_loss(x).shape
    ((2, 5, 8), ())

    Args:
      features: the size of the last axis of the input and of the result.
      hidden_features: the size inside each expert.
      num_experts: how many experts there are.
      top_k: how many each token runs: those with the highest softmax of the router's logits.
      rngs: as in Flax.
      activation: as in `pk.gated_mlp`.
      normalize_weights: whether a token's `top_k` probabilities are rescaled to sum to 1.
      dtype: as in Flax.
      param_dtype: as in Flax.
      precision: as in Flax.
      router_init: initialises the router's kernel.
      expert_init: initialises `gate`, `up` and `down`, each with its whole shape.
      input_format: as in `pk.matmul`, for the experts. It is an attribute, and can be set later.
      compute_format: as in `pk.accelerate`, for the experts. It is an attribute too.
      device: where the parameters are made; None is JAX's default.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        rngs: nnx.Rngs,
        activation: str = "silu",
        normalize_weights: bool = True,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        router_init: Initializer = _default_router_init,
        expert_init: Initializer = _experts.default_expert_init,
        input_format: str | None = None,
        compute_format: str | None = None,
        device: Placement | None = None,
    ) -> None:
        _arguments.check_sizes(features=features, hidden_features=hidden_features)
        _experts.check_routing(num_experts, top_k, activation)
        self.features = features
        self.hidden_features = hidden_features
        self.num_experts = num_experts
        self.top_k = top_k
        self.activation = activation
        self.normalize_weights = normalize_weights
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision
        self.input_format, self.compute_format = input_format, compute_format
        _arguments.check(vars(self))

        with initialising(self, device, rngs) as keys:

            def experts(rows: int, columns: int) -> nnx.Param:
                shape = (num_experts, rows, columns)
                return nnx.Param(expert_init(keys.params(), shape, param_dtype))

            self.router = Linear(
                features,
                num_experts,
                use_bias=False,
                dtype=dtype,
                param_dtype=param_dtype,
                precision=precision,
                kernel_init=router_init,
                rngs=keys,
            )
            self.gate = experts(features, hidden_features)
            self.up = experts(features, hidden_features)
            self.down = experts(hidden_features, features)

    def __call__(self, x: Any) -> jax.Array:
        settings = Numerics.of(self), self.activation, self.top_k, self.normalize_weights
        experts = value_of(self.gate), value_of(self.up), value_of(self.down)
        return _qwix.unseen(_experts.mix)(*settings, value_of(x), self.router(x), experts)

    def balance_loss(self, x: Any, mask: Any = None) -> jax.Array:
        """The auxiliary loss of Switch and Mixtral for the input `x`. Only the router runs.

        It is `num_experts` times the sum, over the experts, of the share of the tokens sent to
        each times its mean probability. An even load gives `top_k`.

        Args:
          x: the layer's input.
          mask: `x.shape[:-1]`; a token counts where it is nonzero.
        """
        return _experts.balance_loss(self.top_k, self.router(x), as_optional_array("mask", mask))
