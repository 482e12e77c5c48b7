"""Arithmetic on block sizes."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp


def count(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, unit: int) -> int:
    return count(size, unit) * unit


def pad_to(array: jax.Array, axis: int, unit: int, **how: Any) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % unit)
    return jnp.pad(array, widths, **how)


def block_of(size: int, most: int, unit: int) -> int:
    """A multiple of `unit`, up to `most` if that holds one, that cuts `size` with little waste."""
    units, most_units = count(size, unit), max(most // unit, 1)
    for block in range(min(units, most_units), most_units // 2, -1):
        if units % block == 0:
            return block * unit
    return count(units, count(units, most_units)) * unit


def distinct(candidates: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Small arrays clip several candidates to the same blocks."""
    return list({tuple(each.items()): each for each in candidates}.values())
