"""What the loader needs from a checkpoint of any kind, and the choice of its reader."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from portakern._checkpoints.config import Config, read_config
from portakern._checkpoints.gguf.container import is_gguf, open_container
from portakern._checkpoints.gguf.decoder import read_decoder
from portakern._checkpoints.quantized import import_tensors
from portakern._checkpoints.safetensors import open_tensors
from portakern._checkpoints.saved import manifest, weights
from portakern._checkpoints.source import Source, refuse_revision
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
    The activations' `dtype`, and `input_formats` by tensor, apply unless the caller names others.
    """

    name: str
    config: Config
    tensors: Mapping[str, Entry]
    dtype: Any = None
    input_formats: Mapping[str, str | None] = dataclasses.field(default_factory=dict)


def open_checkpoint(
    source: str | os.PathLike[str], files: contextlib.ExitStack, revision: str | None = None
) -> Checkpoint:
    """Reads headers only. The entries can be read until `files` is closed."""
    if is_gguf(source):
        refuse_revision(source, revision)
        return Checkpoint(os.fspath(source), *read_decoder(open_container(source, files)))
    folder = Source(source, revision)
    if manifest.is_manifest(path := folder.require(manifest.NAME)):
        saved = manifest.read_manifest(path)
        entries = weights.open_weights(path, saved.weights, open_tensors(folder, files))
        formats = {name: entry.input_format for name, entry in entries.items()}
        return Checkpoint(folder.name, saved.config, entries, saved.dtype, formats)
    config = read_config(folder)
    tensors = _with_prefix(import_tensors(folder, open_tensors(folder, files)))
    return Checkpoint(folder.name, config, tensors)


def _with_prefix(tensors: Mapping[str, Entry]) -> dict[str, Entry]:
    """A model saved without its head lacks "model." in its names, and a wrapped one has more."""
    renamed: dict[str, Entry] = {}
    for name, entry in tensors.items():
        inner = re.sub(r"^(model\.)+", "", name)
        usual = inner if inner.startswith("lm_head.") else f"model.{inner}"
        if (other := renamed.setdefault(usual, entry)) is not entry:
            raise ValueError(f"{entry.path}: tensor {entry.name} takes the place of {other.name}.")
    return renamed
