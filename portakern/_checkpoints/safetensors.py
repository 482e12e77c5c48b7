"""Reads safetensors weights, in one file or in shards, a tensor at a time."""

import contextlib
import dataclasses
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from portakern._checkpoints import optional_import
from portakern._checkpoints.source import Source, one_line, read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F32", "BF16", "F16")


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    stored_type: str
    file: Any
    format: None = None

    def check_type(self) -> None:
        if self.stored_type not in _FLOATS:
            raise ValueError(
                f"{self.path}: tensor {self.name} is {self.stored_type}; supported are "
                f"{', '.join(_FLOATS)}."
            )

    def read(self) -> np.ndarray:
        try:
            return np.asarray(self.file.get_tensor(self.name))
        except optional_import("safetensors").SafetensorError as error:
            raise ValueError(f"{self.path}: cannot read {self.name}: {one_line(error)}") from None


def open_tensors(source: Source, files: contextlib.ExitStack) -> dict[str, Tensor]:
    """Every tensor by name. Each header has been checked against its file's size."""
    if (single := source.find(_SINGLE)) is not None:
        return _entries(single, files)
    if (index := source.find(_INDEX)) is None:
        raise FileNotFoundError(
            f"{source.name} has neither {_SINGLE} nor {_INDEX}. Pickled weights such as "
            "pytorch_model.bin are never read."
        )
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise ValueError(f"{index} must have a weight_map from tensor names to file names.")
    for shard in shard_of.values():
        _check_inside(index, shard)
    shards = {name: _entries(source.require(name), files) for name in sorted({*shard_of.values()})}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise ValueError(f"{index} puts tensor {name} in {shard}, which does not hold it.")
    return {name: shards[shard][name] for name, shard in shard_of.items()}


def _check_inside(index: Path, shard: Any) -> None:
    if isinstance(shard, str) and shard and "\0" not in shard:
        paths = (PurePosixPath(shard), PureWindowsPath(shard))
        if not any(path.anchor or ".." in path.parts for path in paths):
            return
    raise ValueError(f"{index} names {shard!r}, which is not a file inside the model's folder.")


def _entries(path: Path, files: contextlib.ExitStack) -> dict[str, Tensor]:
    safetensors = optional_import("safetensors")
    try:
        # A mapped file would count towards the process's memory, and crash it if it were cut.
        file = files.enter_context(safetensors.safe_open(path, "numpy", backend="pread"))
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not safetensors: {one_line(error)}") from None
    return {
        name: Tensor(name, path, tuple(part.get_shape()), part.get_dtype(), file)
        for name, part in slices.items()
    }
