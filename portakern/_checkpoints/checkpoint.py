"""What the loader needs from a checkpoint of any kind, and the choice of its reader."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from portakern._checkpoints.config import Config, read_config
from portakern._checkpoints.safetensors import open_tensors
from portakern._checkpoints.source import Source
from portakern._quant import QuantizedArray


class Entry(Protocol):
    """One weight, not yet read."""

    @property
    def name(self) -> str:
        """What its file calls it, for errors."""

    @property
    def path(self) -> Path: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """As in Transformers: [N, K], [experts, N, K], or [vocabulary, features]."""

    @property
    def format(self) -> str | None:
        """The number format that `read` gives, or None for floats."""

    def check_type(self) -> None:
        """Raises a ValueError if what the header says is enough to tell that `read` cannot work."""

    def read(self) -> np.ndarray | QuantizedArray:
        """Floats of `shape`, or a weight with NumPy leaves and the last two dimensions swapped."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`tensors` has Transformers' names.

    A layer's experts may also be stacked, as `mlp.experts.gate_proj`, `up_proj` and `down_proj`.
    `dtype` (of the activations) and `input_format` apply unless the caller names others.
    """

    name: str
    config: Config
    tensors: Mapping[str, Entry]
    dtype: Any = None
    input_format: str | None = None


def open_checkpoint(source: str | os.PathLike[str], files: contextlib.ExitStack) -> Checkpoint:
    """Reads headers only. The entries can be read until `files` is closed."""
    folder = Source(source)
    return Checkpoint(folder.name, read_config(folder), open_tensors(folder, files))
