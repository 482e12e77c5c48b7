"""Chooses each group's scale, and its zero point or offset."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from portakern._quant import formats
from portakern._quant.formats import Format

# It has float32's range in half the bytes. Its coarse steps cost nothing, because the codes are
# chosen after the scale is rounded.
_STORED_DTYPE = jnp.bfloat16
_LEAST_E4M3 = 2.0**-9


@dataclasses.dataclass(frozen=True)
class Groups:
    """Weights [..., groups, group size, columns]. The other arrays have 1 for the group size.

    Attributes:
      real: False in the rows that only fill the last group, where the values are 0.
      lowest, highest: of all the weights that must share a scale.
      is_shared: whether other columns must get the same scale, which rules out a search.
      outer: the second-level scale, or None.
      importance: what a squared error costs in each row, or None if they all cost the same.
    """

    row: Format
    values: jax.Array
    real: Any
    lowest: jax.Array
    highest: jax.Array
    is_shared: bool
    outer: jax.Array | None
    importance: jax.Array | None = None

    def codes(self, scales: Any, zero_points: Any = None, offsets: Any = None) -> jax.Array:
        values = self.values if offsets is None else self.values - offsets.astype(jnp.float32)
        levels = values / nonzero(self._decoded(scales))
        return self.row.numbers.encode(levels if zero_points is None else levels + zero_points)

    def symmetric(self) -> dict[str, jax.Array]:
        extreme = jnp.where(self.highest >= -self.lowest, self.highest, self.lowest)
        if self.row.power_scales:
            return {"scales": self._power_of_two(jnp.abs(extreme))}
        if self.is_shared or not self.row.extreme_levels:
            return {"scales": self._covering(jnp.abs(extreme) / self.row.numbers.highest)}
        # For levels q, the best scale is sum(q w) / sum(q q), and it removes sum(q w)^2 / sum(q q)
        # from the squared error.
        unit = self.values / nonzero(extreme)
        best_gain = best_scale = jnp.zeros_like(extreme)
        for level in self.row.extreme_levels:
            levels = self.row.numbers.nearest(unit * level)
            overlap = self._sum(levels * unit)
            scale = overlap / nonzero(self._sum(levels * levels))
            best_scale = jnp.where(scale * overlap > best_gain, scale, best_scale)
            best_gain = jnp.maximum(scale * overlap, best_gain)
        return {"scales": self._stored(best_scale * extreme)}

    def with_zero_points(self) -> dict[str, jax.Array]:
        """Zero stays exact, so the range must hold it."""
        numbers = self.row.numbers
        lowest, span = jnp.minimum(self.lowest, 0), numbers.highest - numbers.lowest
        scales = self._covering(jnp.maximum(self.highest, 0) / span - lowest / span)
        zero_points = numbers.nearest(numbers.lowest - lowest / nonzero(self._decoded(scales)))
        return {"scales": scales, "zero_points": zero_points.astype(jnp.int8)}

    def with_offsets(self) -> dict[str, jax.Array]:
        numbers = self.row.numbers
        span = numbers.highest - numbers.lowest
        step = self.highest / span - self.lowest / span
        offsets = self.lowest - numbers.lowest * step
        if self.is_shared or not self.row.extreme_levels:
            offsets = offsets.astype(_STORED_DTYPE)
            # Rounding has moved the middle, so one side needs a longer step.
            middle = offsets.astype(jnp.float32)
            sides = (
                (self.lowest - middle) / numbers.lowest,
                (self.highest - middle) / numbers.highest,
            )
            return {"scales": self._covering(jnp.maximum(*sides)), "offsets": offsets}
        # The least-squares line through the levels that the whole range gives.
        exact = (self.values - offsets) / nonzero(step)
        levels, count = numbers.nearest(exact), self._sum(jnp.ones_like(exact))
        mean_level = self._sum(levels) / count
        centred = levels - mean_level
        slope = self._sum(centred * exact) / nonzero(self._sum(centred * centred))
        offsets += (self._sum(exact) / count - slope * mean_level) * step
        return {"scales": self._stored(slope * step), "offsets": offsets.astype(_STORED_DTYPE)}

    def _power_of_two(self, largest: jax.Array) -> jax.Array:
        """OCP's exponent may clip the largest weight. The next is taken where that costs more."""
        top = formats.exponent_of(jnp.float32(self.row.numbers.highest))
        exponent = jnp.maximum(formats.exponent_of(largest) - top, -126)
        if not self.is_shared:
            unit = self.values * formats.power_of_two(-exponent)
            kept, doubled = (
                self._sum(jnp.square(self.row.numbers.nearest(unit / step) * step - unit))
                for step in (1, 2)
            )
            exponent += doubled < kept
        return jnp.where(jnp.isnan(largest), 255, exponent + 127).astype(jnp.uint8)

    def _covering(self, scales: jax.Array) -> jax.Array:
        """Rounds a bfloat16 away from zero, so that nothing is clipped."""
        margin = 0.99 * float(jnp.finfo(_STORED_DTYPE).eps) / 2 if self.outer is None else 0
        return self._stored(scales * (1 + margin))

    def _stored(self, scales: jax.Array) -> jax.Array:
        if self.outer is None:
            return scales.astype(_STORED_DTYPE)
        ratio = scales / nonzero(self.outer)
        ratio = jnp.sign(ratio) * jnp.maximum(jnp.abs(ratio), _LEAST_E4M3)
        return formats.E4M3.encode(ratio).astype(jnp.uint8)

    def _decoded(self, scales: jax.Array) -> jax.Array:
        decoded = self.row.decode_scales(scales)
        return decoded if self.outer is None else decoded * self.outer

    def _sum(self, terms: jax.Array) -> jax.Array:
        terms = terms if self.importance is None else terms * self.importance
        terms = terms if self.real is None else jnp.where(self.real, terms, 0)
        return terms.sum(-2, keepdims=True)


def nonzero(divisor: jax.Array) -> jax.Array:
    return jnp.where(divisor == 0, 1, divisor)
