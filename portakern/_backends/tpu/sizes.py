"""Arithmetic on block sizes."""

from collections.abc import Iterable, Mapping
from typing import Any


def count(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, unit: int) -> int:
    return count(size, unit) * unit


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
