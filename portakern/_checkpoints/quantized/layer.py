"""What the importers share: a layer's tensors, their checks, and the unpacking of bits."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from portakern._checkpoints.safetensors import FLOATS
from portakern._checkpoints.settings import Settings
from portakern._quant import QuantizedArray
from portakern._quant.assemble import assemble

WHOLE = 2**62  # as the side of a block
WORDS = ("I32", "U32")
# With every bit of its mask set, a byte of these types is NaN or infinity.
_NOT_FINITE = {"F8_E4M3": 0x7F, "F8_E5M2": 0x7C, "F8_E8M0": 0xFF}


class Stored(Protocol):
    """A tensor in a file or in memory. `stored_type` is the name that safetensors uses."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> Any: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def stored_type(self) -> str: ...
    def read(self) -> np.ndarray: ...


class Block(NamedTuple):
    """The weights that share a scale, in a matrix [N, K]."""

    outputs: int
    inputs: int

    def within(self, shape: Sequence[int]) -> "Block":
        return Block(min(self.outputs, shape[-2]), min(self.inputs, shape[-1]))

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-2], -(-shape[-2] // self.outputs), -(-shape[-1] // self.inputs))

    def spread(self, values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """One value a block, as [..., groups, N]."""
        grid = values.reshape(self.grid(shape))
        return grid[..., np.arange(shape[-2]) // self.outputs, :].mT


@dataclasses.dataclass(frozen=True)
class Codes:
    """The arrays that `assemble` takes."""

    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None = None
    outer_scales: np.ndarray | None = None
    row_order: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Packed:
    """A weight [..., N, K] whose tensors have the right types and shapes, and are not yet read."""

    shape: tuple[int, ...]
    format: str
    block: Block
    unpack: Callable[[], Codes]

    def read(self, columns: slice = slice(None)) -> QuantizedArray:
        parts = self.unpack()

        def cut(values: Any) -> Any:
            return values if values is None or values.shape[-1] == 1 else values[..., columns]

        has_zero_points = parts.zero_points is not None and parts.zero_points.any()
        return assemble(
            cut(parts.codes),
            self.format,
            cut(parts.scales),
            WHOLE if self.block.inputs >= self.shape[-1] else self.block.inputs,
            zero_points=cut(parts.zero_points) if has_zero_points else None,
            outer_scales=cut(parts.outer_scales),
            row_order=parts.row_order,
        )


@dataclasses.dataclass(frozen=True)
class Layer:
    """One layer's tensors by the last part of their names. It notes the ones that are taken."""

    name: str
    tensors: Mapping[str, Stored]
    taken: set[str] = dataclasses.field(default_factory=set)

    @property
    def path(self) -> Any:
        return next(iter(self.tensors.values())).path

    def take(self, part: str, types: Sequence[str], *shapes: Sequence[int]) -> Stored:
        """The tensor, which must have one of these shapes, but for trailing ones."""
        if (tensor := self.tensors.get(part)) is None:
            name = f"{self.name}.{part}".lstrip(".")
            raise ValueError(f"{self.path}: the weights lack tensor {name}.")
        if tensor.stored_type not in types:
            raise fault(tensor, f"is {tensor.stored_type}, but must be {' or '.join(types)}")
        if 0 in tensor.shape:
            raise fault(tensor, f"has the empty shape {tensor.shape}")
        if shapes and _trimmed(tensor.shape) not in map(_trimmed, shapes):
            implied = f"the config and the layer's other tensors imply {tuple(shapes[0])}"
            raise fault(tensor, f"has shape {tensor.shape}, but {implied}")
        self.taken.add(part)
        return tensor

    def optional(self, part: str, types: Sequence[str], *shapes: Sequence[int]) -> Stored | None:
        return self.take(part, types, *shapes) if part in self.tensors else None

    def matrix(self, part: str, types: Sequence[str], ranks: Sequence[int] = (2, 3)) -> Stored:
        tensor = self.take(part, types)
        if len(tensor.shape) not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise fault(tensor, f"has shape {tensor.shape}, but must have {wanted} dimensions")
        return tensor


# One way in which a checkpoint's layers are stored. It raises a ValueError for any other.
Scheme = Callable[[Layer], Packed]


def fault(tensor: Stored, problem: str) -> ValueError:
    return ValueError(f"{tensor.path}: tensor {tensor.name} {problem}.")


def _trimmed(shape: Sequence[int]) -> tuple[int, ...]:
    return _trimmed(shape[:-1]) if shape and shape[-1] == 1 else tuple(shape)


def bits_in(settings: Settings, key: str, choices: Sequence[int]) -> int:
    def is_valid(value: Any) -> bool:
        return type(value) is int and value in choices

    return int(settings.expect(key, None, is_valid, f"one of {', '.join(map(str, choices))}"))


def group_in(settings: Settings, default: int | None = None) -> Block:
    whole = settings.get("group_size") == -1
    return Block(1, WHOLE if whole else settings.count("group_size", default))


def block_in(settings: Settings, key: str) -> Block:
    if len(sides := settings.integers(key)) != 2 or min(sides) < 1:
        raise settings.error(f"{key} must be two positive whole numbers; got {list(sides)}.")
    return Block(*sides)


def check_whole_groups(tensor: Stored, inputs: int, block: Block) -> None:
    if inputs > block.inputs and inputs % block.inputs:
        raise fault(tensor, f"has {inputs} inputs, which groups of {block.inputs} do not divide")


def finite(tensor: Stored, byte_type: str | None = None) -> np.ndarray:
    """The tensor's floats, or the bytes of 8-bit ones. `byte_type` says what plain bytes hold."""
    values = tensor.read()
    if tensor.stored_type in FLOATS:
        is_finite = np.isfinite(values).all()
    else:
        values, mask = values.view(np.uint8), _NOT_FINITE[byte_type or tensor.stored_type]
        is_finite = (values & mask).max() < mask
    if not is_finite:
        raise fault(tensor, "holds NaN or infinity")
    return values


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def fields(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` fields of each row as bytes. They fill it from its lowest bit."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    # Eight fields take `bits` whole bytes.
    if extra := -data.shape[-1] % bits:
        data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, extra)])
    data = data.reshape(*data.shape[:-1], -1, bits)
    result = np.empty((*data.shape[:-1], 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = data[..., byte] >> shift
        if shift + bits > 8:
            field |= data[..., byte + 1] << 8 - shift
        result[..., index] = field & (1 << bits) - 1
    return result.reshape(*data.shape[:-2], -1)[..., :count]


def levels(codes: np.ndarray, bits: int) -> np.ndarray:
    """Unsigned codes as the levels that they stand for."""
    return (codes.astype(np.int16) - (1 << bits - 1)).astype(np.int8)


def row_order(groups: Stored | None, block: Block) -> np.ndarray | None:
    """The order of the inputs that makes each group a run, or None if they are in it."""
    if groups is None:
        return None
    given = groups.read().reshape(-1)
    runs, order = np.arange(len(given)) // block.inputs, np.argsort(given, kind="stable")
    if not np.array_equal(given[order], runs):
        size = min(block.inputs, len(given))
        raise fault(groups, f"must put {size} inputs in each of the groups 0 to {runs[-1]}")
    return None if np.array_equal(given, runs) else order
