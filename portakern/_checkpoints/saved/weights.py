"""A saved weight: its record in the manifest, and its tensors in safetensors."""

import dataclasses
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from portakern._checkpoints.safetensors import Tensor
from portakern._checkpoints.saved.manifest import record
from portakern._quant import QuantizedArray
from portakern._quant.formats import FORMATS
from portakern._quant.hadamard import check_block_size

_ROW_BLOCK, _TILE_WIDTHS = 32, (16, 32, 64, 128)
_FLOATS = ("F32", "BF16", "F16")
# In the checksum's order, each with the types that it may have.
_LEAVES = {
    "codes": ("U32",),
    "scales": (*_FLOATS, "U8"),
    "zero_points": ("I8",),
    "offsets": _FLOATS,
    "outer_scales": ("F32",),
    "row_order": ("I32",),
}


def describe(
    name: str, value: np.ndarray | QuantizedArray, input_format: str | None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The record and the tensors of a value that is as `Entry.read` gives it."""
    quantization = None
    leaves = {name: value}
    if isinstance(value, QuantizedArray):
        quantization = {
            "format": value.format,
            "rows": value.shape[-2],
            "columns": value.shape[-1],
            "group_size": value.group_size,
            "rotation": value.rotation,
        }
        leaves = {f"{name}.{leaf}": getattr(value, leaf) for leaf in _LEAVES}
    tensors = {key: np.ascontiguousarray(x) for key, x in leaves.items() if x is not None}
    checksum = _checksum(value, tensors.values())
    return {"crc32": checksum, "input_format": input_format, "quantization": quantization}, tensors


@dataclasses.dataclass(frozen=True)
class Weight:
    """A checkpoint's entry. `static` is the rest of a `QuantizedArray`, and empty for floats."""

    name: str
    path: Path
    shape: tuple[int, ...]
    leaves: dict[str, Tensor]
    static: dict[str, Any]
    checksum: Any
    input_format: str | None

    @property
    def format(self) -> str | None:
        return self.static.get("format")

    def check_type(self) -> None:
        for leaf, tensor in self.leaves.items():
            if tensor.stored_type not in (known := _LEAVES.get(leaf, (*_FLOATS, "F64"))):
                raise ValueError(
                    f"{tensor.path}: tensor {tensor.name} is {tensor.stored_type}, but must be "
                    f"{' or '.join(known)}."
                )

    def read(self) -> np.ndarray | QuantizedArray:
        arrays: dict[str, Any] = {leaf: tensor.read() for leaf, tensor in self.leaves.items()}
        value = QuantizedArray(**arrays, **self.static) if self.static else arrays[""]
        if _checksum(value, arrays.values()) != self.checksum:
            raise ValueError(f"{self.path} is damaged: tensor {self.name} fails its checksum.")
        return value


def open_weights(
    path: Path, records: dict[str, Any], tensors: dict[str, Tensor]
) -> dict[str, Weight]:
    """`path` is the manifest's. Every shape is checked, since the kernels index by them."""
    weights = {name: _weight(path, name, value, tensors) for name, value in records.items()}
    used = {tensor.name for weight in weights.values() for tensor in weight.leaves.values()}
    if unknown := tensors.keys() - used:
        name = min(unknown)
        raise ValueError(f"{tensors[name].path} holds tensor {name}, which {path} does not list.")
    return weights


def _weight(path: Path, name: str, value: Any, tensors: dict[str, Tensor]) -> Weight:
    settings = record(path, value, ("crc32", "input_format", "quantization"), name)
    if (input_format := settings.get("input_format")) is not None:
        settings.one_of("input_format", None, ("int8", "fp8"))
    quantization = settings.get("quantization")
    needed = [name] if quantization is None else [f"{name}.codes", f"{name}.scales"]
    if missing := [key for key in needed if key not in tensors]:
        raise ValueError(f"{path.parent}: the weights lack tensor {missing[0]}.")
    first = tensors[needed[0]]
    leaves, shape = {"": first}, first.shape
    static: dict[str, Any] = {}
    if quantization is not None:
        leaves = {leaf: tensors[key] for leaf in _LEAVES if (key := f"{name}.{leaf}") in tensors}
        shape, static = _layout(path, name, quantization, leaves)
    return Weight(name, first.path, shape, leaves, static, settings.get("crc32"), input_format)


def _layout(
    path: Path, name: str, quantization: Any, leaves: dict[str, Tensor]
) -> tuple[tuple[int, ...], dict[str, Any]]:
    settings = record(
        path, quantization, ("format", "rows", "columns", "group_size", "rotation"), name
    )
    row = FORMATS[settings.one_of("format", None, FORMATS)]
    rows, columns, group_size = map(settings.count, ("rows", "columns", "group_size"))
    if (rotation := settings.get("rotation")) is not None:
        check_block_size(f"{path}: the rotation of {name}", rotation, rows, "its rows")
    codes = leaves["codes"]
    if len(codes.shape) < 3 or codes.shape[-1] not in _TILE_WIDTHS:
        raise ValueError(f"{codes.path}: tensor {codes.name} is not in tiles: {codes.shape}.")
    *leading, _, _, width = codes.shape
    padding = (-rows % _ROW_BLOCK, -columns % width)
    if group_size > rows + padding[0] or {"zero_points", "offsets"} <= leaves.keys():
        raise settings.error(f"{name} has groups beyond its rows, or both zero points and offsets.")
    heights = {"codes": (rows + padding[0]) * row.bits // 32, "outer_scales": 1}
    for leaf, tensor in leaves.items():
        tiles = -(-columns // width), heights.get(leaf, -(-rows // group_size)), width
        wanted = (*leading, rows) if leaf == "row_order" else (*leading, *tiles)
        if tensor.shape != wanted:
            raise ValueError(
                f"{tensor.path}: tensor {tensor.name} has shape {tensor.shape}, but the config "
                f"implies {wanted}."
            )
    static = {"group_size": group_size, "padding": padding, "rotation": rotation}
    return (*leading, columns, rows), {"format": row.name, **static}


def _checksum(value: np.ndarray | QuantizedArray, arrays: Iterable[np.ndarray]) -> int:
    checksum = 0
    if isinstance(value, QuantizedArray):  # Other settings could fit the same shapes.
        checksum = zlib.crc32(f"{value.format} {value.group_size} {value.rotation or 0}".encode())
    for array in arrays:
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
