"""Transformers saves the experts that it quantized one by one, but leaves their scales stacked."""

import dataclasses
from typing import Any

import numpy as np

from portakern._checkpoints.quantized.layer import Stored, fault

_PIECES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclasses.dataclass(frozen=True)
class _Joined:
    """Matrices of one shape and type, which are read as one stack."""

    name: str
    path: Any
    shape: tuple[int, ...]
    stored_type: str
    pieces: list[Stored]

    def read(self) -> np.ndarray:
        return np.stack([piece.read() for piece in self.pieces]).reshape(self.shape)


def join_experts(layers: dict[str, dict[str, Stored]]) -> None:
    """Gives each stack that has only scales the weights of its experts, which leave `layers`."""
    for name, parts in list(layers.items()):
        prefix, _, projection = name.rpartition(".")
        if projection not in _PIECES or parts.keys() != {"weight_scale_inv"}:
            continue
        scales, kinds = parts["weight_scale_inv"], _PIECES[projection]
        if len(scales.shape) != 3 or not 0 < (experts := scales.shape[0]) <= len(layers):
            continue
        names = [f"{prefix}.{expert}.{kind}" for expert in range(experts) for kind in kinds]
        if any(layers.get(piece, {}).keys() != {"weight"} for piece in names):
            continue
        first, *_ = pieces = [layers.pop(piece)["weight"] for piece in names]
        for piece in pieces:
            is_alike = (piece.shape, piece.stored_type) == (first.shape, first.stored_type)
            if len(piece.shape) != 2 or not is_alike:
                raise fault(piece, f"must be a matrix of the shape and type of {first.name}")
        shape = experts, len(kinds) * first.shape[0], first.shape[1]
        parts["weight"] = _Joined(name, first.path, shape, first.stored_type, pieces)
