"""Reads safetensors weights, in one file or in shards, a tensor at a time."""

import contextlib
import dataclasses
import json
import math
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from portakern._checkpoints import optional_import
from portakern._checkpoints.hub import WEIGHTS
from portakern._checkpoints.source import Source, check_items, one_line, read_json

_LARGEST_HEADER = 100_000_000  # the format's own limit
FLOATS = ("F32", "BF16", "F16")
DTYPES = {
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    stored_type: str
    file: BinaryIO
    start: int
    format: None = None

    def check_type(self) -> None:
        if self.stored_type not in FLOATS:
            raise ValueError(
                f"{self.path}: tensor {self.name} is {self.stored_type}; supported are "
                f"{', '.join(FLOATS)}, and the types that a quantization_config calls for."
            )

    def read(self) -> np.ndarray:
        # The safetensors package cannot give NumPy the 8-bit floats. A mapped file would count
        # towards the process's memory, and crash it if it were cut.
        if (dtype := DTYPES.get(self.stored_type)) is None:
            raise ValueError(f"{self.path}: tensor {self.name} has the type {self.stored_type}.")
        data = np.empty(math.prod(self.shape) * dtype.itemsize, np.uint8)
        self.file.seek(self.start)
        if self.file.readinto(data) != len(data):  # type: ignore[attr-defined]
            raise ValueError(f"{self.path} is cut short, in tensor {self.name}.")
        return data.view(dtype).reshape(self.shape)


def open_tensors(source: Source, files: contextlib.ExitStack) -> dict[str, Tensor]:
    """Every tensor by name. Each header has been checked against its file's size."""
    config = source.find_optional("config.json", beside=WEIGHTS)
    if (own_name := read_json(config).get("transformers_weights")) is not None:
        _check_inside(config, own_name)
    index = source.find(*WEIGHTS) if own_name is None else source.require(own_name)
    if index is None:
        raise FileNotFoundError(
            f"{source.name} has neither {' nor '.join(WEIGHTS)}. Pickled weights such as "
            "pytorch_model.bin are never read."
        )
    if index.suffix != ".json":
        return open_file(index, files)
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise ValueError(f"{index} must have a weight_map from tensor names to file names.")
    for shard in shard_of.values():
        _check_inside(index, shard)
    shards = {name: open_file(source.require(name), files) for name in sorted({*shard_of.values()})}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise ValueError(f"{index} puts tensor {name} in {shard}, which does not hold it.")
    # Transformers reads all that is in the shards, whether or not the index lists it.
    held = {name: tensor for tensors in shards.values() for name, tensor in tensors.items()}
    return held | {name: shards[shard][name] for name, shard in shard_of.items()}


def _check_inside(index: Path | None, shard: Any) -> None:
    if isinstance(shard, str) and shard and "\0" not in shard:
        paths = (PurePosixPath(shard), PureWindowsPath(shard))
        if not any(path.anchor or ".." in path.parts for path in paths):
            return
    raise ValueError(f"{index} names {shard!r}, which is not a file inside the model's folder.")


def open_file(path: Path, files: contextlib.ExitStack) -> dict[str, Tensor]:
    safetensors = optional_import("safetensors")
    file = files.enter_context(path.open("rb"))
    length = int.from_bytes(file.read(8), "little")
    text = file.read(length if length <= _LARGEST_HEADER else 0)
    check_items(text.decode("latin-1"), f"{path}: the header")
    try:
        # This checks every type, shape and offset against the others and the file's size.
        with safetensors.safe_open(path, "numpy", backend="pread") as checked:
            names = checked.keys()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short or is not safetensors: {one_line(error)}") from None
    header, data_start = json.loads(text), file.tell()

    def tensor(name: str) -> Tensor:
        record = header[name]
        if not isinstance(record, dict):
            raise ValueError(f"{path}: tensor {name} is not described by a JSON object.")
        start = data_start + record["data_offsets"][0]
        return Tensor(name, path, tuple(record["shape"]), record["dtype"], file, start)

    return {name: tensor(name) for name in names}
