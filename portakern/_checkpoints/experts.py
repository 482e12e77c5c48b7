"""Stacks the experts that a checkpoint stores one by one."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from portakern._checkpoints.checkpoint import Entry
from portakern._quant import QuantizedArray


def stack(weights: Sequence[Any], entries: Sequence[Entry]) -> np.ndarray | QuantizedArray:
    """`weights` are what `entries` read. They must all be stored in one way."""
    if all(isinstance(weight, QuantizedArray) for weight in weights):
        weights = _with_the_same_parts(weights)
    for weight, entry in zip(weights, entries, strict=True):
        if _storage(weight) != _storage(weights[0]):
            raise ValueError(
                f"{entry.path}: tensor {entry.name} is {_storage(weight)}, but {entries[0].name} "
                f"is {_storage(weights[0])}. A layer's experts must be stored alike."
            )
    return jax.tree.map(lambda *leaves: np.stack(leaves), *weights)  # type: ignore[no-any-return]


def _with_the_same_parts(weights: Sequence[QuantizedArray]) -> Sequence[QuantizedArray]:
    """An importer leaves out zero points that are all 0, and a row order that changes nothing."""
    neutral: dict[str, Any] = {
        "zero_points": lambda weight: np.zeros(weight.scales.shape, np.int8),
        "row_order": lambda weight: np.arange(weight.shape[-2], dtype=np.int32),
    }
    for part, make in neutral.items():
        if any(getattr(weight, part) is not None for weight in weights):
            weights = [
                w._replace(**{part: make(w)}) if getattr(w, part) is None else w for w in weights
            ]
    return weights


def _storage(weight: np.ndarray | QuantizedArray) -> str:
    if isinstance(weight, QuantizedArray):
        scales, _ = weight._group_leaves
        return f"{weight.format} in groups of {weight.group_size} with {scales.dtype} scales"
    return str(weight.dtype)
