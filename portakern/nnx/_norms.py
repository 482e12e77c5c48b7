"""Normalisation layers."""

from typing import Any

import jax
from flax import nnx

from portakern.device._placement import Placement
from portakern.nnx import _arguments
from portakern.nnx._functional import Numerics, normalise, value_of
from portakern.nnx._placement import initialising


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on `pk.rms_norm`.

    >>> pk.nnx.RMSNorm(2, rngs=nnx.Rngs(0))(jnp.full(2, 8000.0)).round(3).tolist()
    [1.0, 1.0]

    Args:
      num_features: the size of the input's last axis.
      rngs: as in Flax.
      device: where the scale is made; None is JAX's default.
      **options: Flax's other arguments. The axes, `axis_name`, `axis_index_groups` and
        `promote_dtype` must keep their defaults, and `use_fast_variance` has no effect.
    """

    def __init__(
        self, num_features: int, *, rngs: nnx.Rngs, device: Placement | None = None, **options: Any
    ) -> None:
        _arguments.check(options)
        with initialising(self, device, rngs) as keys:
            super().__init__(num_features, rngs=keys, **options)

    def __call__(self, x: Any, mask: Any = None) -> jax.Array:
        operands = map(value_of, (x, self._gain(), None, mask))
        return normalise(Numerics.of(self), float(self.epsilon), False, *operands)

    def _gain(self) -> jax.Array | None:
        return value_of(self.scale)  # type: ignore[no-any-return]


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on `pk.layer_norm`, with the arguments and limits of `RMSNorm`.

    >>> pk.nnx.LayerNorm(2, rngs=nnx.Rngs(0))(jnp.array([100.0, 104.0])).round(3).tolist()
    [-1.0, 1.0]
    """

    def __init__(
        self, num_features: int, *, rngs: nnx.Rngs, device: Placement | None = None, **options: Any
    ) -> None:
        _arguments.check(options)
        with initialising(self, device, rngs) as keys:
            super().__init__(num_features, rngs=keys, **options)

    def __call__(self, x: Any, *, mask: Any = None) -> jax.Array:
        if self.dtype is not None:  # Flax rounds first, and taking off the mean magnifies that.
            x = value_of(x).astype(self.dtype)
        operands = map(value_of, (x, self.scale, self.bias, mask))
        return normalise(Numerics.of(self), float(self.epsilon), True, *operands)
