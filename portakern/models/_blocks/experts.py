"""Experts whose routing and gating a family passes in."""

from collections.abc import Callable
from typing import Any

import jax

from portakern.models._model import Parts
from portakern.nnx import MoE, _experts, _qwix
from portakern.nnx._functional import Numerics, value_of


class RoutedExperts(MoE):
    """A `pk.nnx.MoE`, whose sizes and `activation` it takes.

    Args:
      route: from logits [tokens, experts] and the arrays given to `mix`, each token's weights and
        experts, both [tokens, top_k]. None takes the largest softmaxes, rescaled to sum to 1.
      gating: `gating(gate, up)` takes the place of `activation(gate) * up`.
      use_bias: whether the router and each expert's three products have biases.

    The functions must be hashable, and equal if they compute the same.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        count: int,
        top_k: int,
        make: Parts,
        *,
        activation: str = "silu",
        route: Callable[..., tuple[jax.Array, jax.Array]] | None = None,
        gating: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
        use_bias: bool = False,
    ) -> None:
        sizes = features, hidden_features, count, top_k
        super().__init__(*sizes, activation=activation, **make.expert_options)
        self.route, self.gating = route, gating
        self.gate_bias, self.up_bias, self.down_bias = (
            make.parameter(count, size) if use_bias else None
            for size in (hidden_features, hidden_features, features)
        )
        if use_bias:
            self.router = make.linear(features, count, use_bias=True)
            self.router.input_format = self.router.compute_format = None

    def __call__(self, x: Any) -> jax.Array:
        return self.mix(x)

    def mix(self, x: Any, *for_routing: jax.Array) -> jax.Array:
        settings = Numerics.of(self), self.activation, self.top_k, self.normalize_weights
        experts = value_of(self.gate), value_of(self.up), value_of(self.down)
        biases = tuple(map(value_of, (self.gate_bias, self.up_bias, self.down_bias)))
        return _qwix.unseen(_experts.mix)(
            *settings,
            x,
            self.router(x),
            experts,
            biases=None if self.gate_bias is None else biases,
            route=self.route,
            for_routing=for_routing,
            gating=self.gating,
        )
