"""From a block's products to its logits, with the user's mods, as every attention kernel goes."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._backends.blockwise.elementwise import evaluate
from portakern._backends.blockwise.mods import DROPOUT, MASK, SCORE, with_slopes
from portakern.extend import Mod


class Base(NamedTuple):
    """Logits are kept as `unit` times their value, and `power` turns those into weights."""

    unit: float
    power: Callable[[jax.Array], jax.Array]


def base_of(mods: Mapping[str, Mod]) -> Base:
    """Base 2 saves a multiplication in each exp, but a `score_mod`'s fill could overflow in it."""
    return Base(1.0, jnp.exp) if SCORE in mods else Base(math.log2(math.e), jnp.exp2)


@dataclasses.dataclass(frozen=True)
class Block:
    """One block of logits, in a kernel.

    Attributes:
      read: given a mod's name, the values of its reads, which broadcast to the block.
    """

    mods: Mapping[str, Mod]
    read: Callable[[str], list[jax.Array]]

    def capped(self, products: jax.Array, scale: Any, cap: float | None) -> tuple[jax.Array, Any]:
        """The logits before `score_mod`, and the tanh that capped them."""
        unit = base_of(self.mods).unit
        if cap is None:
            return products * (scale * unit), None
        squashed = jnp.tanh(products * (scale * (1 / cap)))
        return squashed * (cap * unit), squashed

    def logits(self, products: jax.Array, scale: Any, cap: float | None) -> jax.Array:
        logits, _ = self.capped(products, scale, cap)
        return self._result(SCORE, logits) if SCORE in self.mods else logits

    def with_slopes(self, capped: jax.Array, reads: Sequence[int]) -> list[jax.Array]:
        """The logits and, with a `score_mod`, their slopes in `capped` and in those `reads`."""
        if SCORE not in self.mods:
            return [capped]
        jaxpr = with_slopes(self.mods[SCORE].function, tuple(reads))
        return evaluate(jaxpr, [capped, *self.read(SCORE)], capped.shape)

    def seen(self, in_range: jax.Array) -> jax.Array:
        if MASK not in self.mods:
            return in_range
        return in_range & self._result(MASK, jnp.zeros(in_range.shape, jnp.float32))

    def dropout(self, like: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """Multiplies by `dropout_mod`'s factors, which are drawn once."""
        if DROPOUT not in self.mods:
            return lambda weights: weights
        factors = self._result(DROPOUT, like)
        return lambda weights: weights * factors

    def _result(self, name: str, scores: jax.Array) -> jax.Array:
        return evaluate(self.mods[name].function.jaxpr, [scores, *self.read(name)], scores.shape)[0]
