"""Reads a GGUF file's header, and its tensors' bytes.

The `gguf` package supplies the tables of types. Its `GGUFReader` is not used: it takes seconds over
a large vocabulary, trusts the header's counts, and maps the file, whose pages then stay resident.
"""

import contextlib
import dataclasses
import math
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from portakern._checkpoints import optional_import

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_LARGEST_HEADER = 128 << 20
_MOST_ITEMS = 1 << 16  # of keys, and of tensors
_MOST_STRINGS = 1_500_000  # in all of its arrays
_MOST_DIMENSIONS = 4
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate(("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?")))
_NUMBERS |= {10: "<u8", 11: "<i8", 12: "<f8"}
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor in its file. `shape` is NumPy's, so the blocks run along its last dimension."""

    name: str
    path: Path
    shape: tuple[int, ...]
    type: str
    size: int
    start: int
    file: BinaryIO

    def read(self) -> np.ndarray:
        """uint8 [*shape[:-1], the bytes of a row]."""
        data = np.empty(self.size, np.uint8)
        self.file.seek(self.start)
        if self.file.readinto(data) != self.size:  # type: ignore[attr-defined]
            raise ValueError(f"{self.path} is cut short in tensor {self.name}.")
        return data.reshape(*self.shape[:-1], -1)


@dataclasses.dataclass(frozen=True)
class Container:
    """An array of strings in `metadata` is a list, and one of numbers a NumPy array."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Stored]


def is_gguf(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(os.path.expanduser(source))
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def open_container(source: str | os.PathLike[str], files: contextlib.ExitStack) -> Container:
    """The file, or all the parts of a split one. Tensors can be read until `files` is closed."""
    whole = _open_part(Path(os.path.expanduser(source)), files)
    count = whole.metadata.get("split.count", 1)
    if type(count) is int and count <= 1:
        return whole
    match = _FIRST_PART.fullmatch(whole.path.name)
    if match is None or type(count) is not int or count != int(match[2]):
        raise ValueError(
            f"{whole.path} is one of {count} parts. Give the first, under its own name, which ends "
            "in -00001-of-NNNNN.gguf."
        )
    for number in range(2, count + 1):
        name = f"{match[1]}-{number:05}-of-{match[2]}.gguf"
        part = _open_part(whole.path.with_name(name), files)
        if repeated := whole.tensors.keys() & part.tensors.keys():
            raise ValueError(f"{part.path} repeats tensor {min(repeated)} of an earlier part.")
        whole.tensors.update(part.tensors)
    return whole


def _open_part(path: Path, files: contextlib.ExitStack) -> Container:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file.")
    return _Header(path, files.enter_context(path.open("rb"))).parse()


class _Header:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._file_size = os.fstat(file.fileno()).st_size
        self._left = min(self._file_size, _LARGEST_HEADER)
        self._place, self._strings = "the header", 0

    def parse(self) -> Container:
        if self._file_size < len(_MAGIC) or self._bytes(len(_MAGIC)) != _MAGIC:
            raise ValueError(f"{self._path} is not a GGUF file.")
        if (version := self._integer(4)) not in _VERSIONS:
            kind = "big-endian" if version and not version & 0xFFFF else f"version {version}"
            raise self._error(f"{kind} GGUF is not supported; little-endian 2 and 3 are.")
        tensor_count, key_count = self._integer(8), self._integer(8)
        if max(tensor_count, key_count) > _MOST_ITEMS:
            raise self._error(
                f"the header lists {tensor_count} tensors and {key_count} keys; the limit for "
                f"each is {_MOST_ITEMS}."
            )
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._new_name("key", metadata)
            metadata[key] = self._value(self._integer(4))
        tensors: dict[str, Stored] = {}
        for _ in range(tensor_count):
            name = self._new_name("tensor", tensors)
            tensors[name] = self._tensor(name)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._error(f"general.alignment must be a power of two; got {alignment!r}.")
        return Container(self._path, metadata, self._located(tensors, alignment))

    def _new_name(self, kind: str, earlier: dict[str, Any]) -> str:
        self._place = f"the name of a {kind}"
        name = self._string()
        if len(name) > 256 or not name.isprintable():
            raise self._error(f"the header is damaged: a {kind} is named {name[:32]!r}.")
        if name in earlier:
            raise self._error(f"{kind} {name} is listed twice.")
        self._place = f"{kind} {name}"
        return name

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._string() if kind == _STRING else self._numbers(kind, 1).item()
        kind, count = self._integer(4), self._integer(8)
        if kind != _STRING:
            return self._numbers(kind, count)
        self._check_room(8 * count)
        self._strings += count
        if self._strings > _MOST_STRINGS:
            raise self._error(f"{self._place} passes the limit of {_MOST_STRINGS:,} strings.")
        return [self._string() for _ in range(count)]

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise self._error(f"{self._place} has value type {kind}, which is not supported.")
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _tensor(self, name: str) -> Stored:
        if not 0 < (rank := self._integer(4)) <= _MOST_DIMENSIONS:
            raise self._error(f"tensor {name} has {rank} dimensions, not 1 to {_MOST_DIMENSIONS}.")
        shape = tuple(self._integer(8) for _ in range(rank))[::-1]
        number, offset = self._integer(4), self._integer(8)
        gguf = optional_import("gguf")
        if number not in gguf.GGML_QUANT_SIZES:
            raise self._error(f"tensor {name} has type {number}, which is not supported.")
        kind, (block, size) = gguf.GGMLQuantizationType(number).name, gguf.GGML_QUANT_SIZES[number]
        if 0 in shape or shape[-1] % block:
            raise self._error(f"tensor {name} of shape {shape} is not whole blocks of {kind}.")
        size *= math.prod(shape) // block
        return Stored(name, self._path, shape, kind, size, offset, self._file)

    def _located(self, tensors: dict[str, Stored], alignment: int) -> dict[str, Stored]:
        """The tensors must follow one another to the end of the file, which bounds their sizes."""
        first = self._file.tell() + -self._file.tell() % alignment
        located, offset = {}, 0
        for tensor in sorted(tensors.values(), key=lambda tensor: tensor.start):
            if tensor.start != offset:
                raise self._error(
                    f"tensor {tensor.name} is at offset {tensor.start}, but those before it end at "
                    f"{offset}."
                )
            if (end := first + offset + tensor.size) > self._file_size:
                raise ValueError(
                    f"{self._path} is cut short: it has {self._file_size} bytes, and tensor "
                    f"{tensor.name} ends at {end}."
                )
            located[tensor.name] = dataclasses.replace(tensor, start=first + offset)
            offset += tensor.size + -tensor.size % alignment
        # A header that lost a tensor also ends early, which would shift all the others.
        if (spare := self._file_size - first - offset) > 0:
            raise self._error(f"the last {spare} bytes belong to no tensor that the header lists.")
        return located

    def _string(self) -> str:
        return self._bytes(self._integer(8)).decode(errors="replace")

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, count: int) -> bytes:
        self._check_room(count)
        self._left -= count
        return self._file.read(count)

    def _check_room(self, count: int) -> None:
        if count > self._left:
            limit = f"the limit of {_LARGEST_HEADER >> 20} MiB for a header"
            end = limit if self._file_size > _LARGEST_HEADER else "the end of the file"
            raise ValueError(f"{self._path} is cut short or damaged: {self._place} passes {end}.")

    def _error(self, message: str) -> ValueError:
        return ValueError(f"{self._path}: {message}")
