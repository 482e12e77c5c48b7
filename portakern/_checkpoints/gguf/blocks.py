"""Turns each of GGUF's block types into codes, scales and offsets, without changing a value.

A decoder takes uint8 [blocks, the bytes of a block]. Its codes are [blocks, the weights of a
block], its scales and offsets [blocks, the groups of a block], and any units [blocks, 1].
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from portakern._checkpoints.gguf.container import Stored
from portakern._quant import QuantizedArray
from portakern._quant.assemble import assemble
from portakern._quant.units import centred


class _Parts(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray | None = None
    scale_units: np.ndarray | None = None
    offset_units: np.ndarray | None = None


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes hold `run` weights in their lowest bits, the next `run` above, and so on."""
    runs = data.reshape(len(data), -1, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields &= (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].copy().view("<f2")


def _small(blocks: np.ndarray, bits: int, has_minimum: bool) -> _Parts:
    """A scale, perhaps a minimum, perhaps 32 fifth bits, and 32 nibbles."""
    codes, scales = _fields(blocks[:, -16:], 4, 16), _half(blocks, 0)
    if bits == 5:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    return _Parts(codes, scales, centred(_half(blocks, 2), scales, bits) if has_minimum else None)


def _q8_0(blocks: np.ndarray) -> _Parts:
    return _Parts(blocks[:, 2:] ^ 0x80, _half(blocks, 0))


def _large(blocks: np.ndarray, bits: int) -> _Parts:
    """Two units, 16 six-bit multiples of them, perhaps 256 fifth bits, and 256 nibbles."""
    codes = _fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4

    def multiples(head: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
        """Four fill the low bits of `head`. Four more have their top two bits above those."""
        return np.concatenate([head & 63, (head >> 6) << 4 | nibbles], 1).view(np.int8)

    scales = multiples(blocks[:, 4:8], blocks[:, 12:16] & 15)
    minima = -multiples(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return _Parts(codes, scales, minima, _half(blocks, 0), _half(blocks, 2))


def _q6_k(blocks: np.ndarray) -> _Parts:
    """256 nibbles, 256 pairs of high bits, 16 signed multiples of a unit, and the unit."""
    codes = _fields(blocks[:, :128], 4, 64)
    codes |= _fields(blocks[:, 128:192], 2, 32) << 4
    return _Parts(codes, blocks[:, 192:208].astype(np.int8), scale_units=_half(blocks, 208))


def _mxfp4(blocks: np.ndarray) -> _Parts:
    """A power of two, and 32 nibbles."""
    return _Parts(_fields(blocks[:, 1:], 4, 16), blocks[:, :1].copy())


class _Type(NamedTuple):
    format: str
    block_bytes: int
    decode: Callable[[np.ndarray], _Parts]


_FLOATS = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_TYPES = {
    "Q4_0": _Type("int4", 18, functools.partial(_small, bits=4, has_minimum=False)),
    "Q4_1": _Type("int4", 20, functools.partial(_small, bits=4, has_minimum=True)),
    "Q5_0": _Type("int5", 22, functools.partial(_small, bits=5, has_minimum=False)),
    "Q5_1": _Type("int5", 24, functools.partial(_small, bits=5, has_minimum=True)),
    "Q8_0": _Type("int8", 34, _q8_0),
    "Q4_K": _Type("int4", 144, functools.partial(_large, bits=4)),
    "Q5_K": _Type("int5", 176, functools.partial(_large, bits=5)),
    "Q6_K": _Type("int6", 210, _q6_k),
    "MXFP4": _Type("mxfp4", 17, _mxfp4),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A checkpoint's entry."""

    stored: Stored

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def path(self) -> Path:
        return self.stored.path

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def format(self) -> str | None:
        return _TYPES[self.stored.type].format if self.stored.type in _TYPES else None

    def check_type(self) -> None:
        known = [*_FLOATS, *(_TYPES if len(self.shape) > 1 else ())]
        if self.stored.type not in known:
            raise ValueError(
                f"{self.path}: tensor {self.name} is {self.stored.type}; supported are "
                f"{', '.join(known)}."
            )

    def read(self) -> np.ndarray | QuantizedArray:
        if self.stored.type in _FLOATS:
            return self.stored.read().view(_FLOATS[self.stored.type])
        kind = _TYPES[self.stored.type]
        blocks = self.stored.read().reshape(-1, kind.block_bytes)
        with np.errstate(invalid="ignore"):
            codes, scales, *others = kind.decode(blocks)
        del blocks
        parts = {
            name: x for name, x in zip(_Parts._fields[2:], others, strict=True) if x is not None
        }
        numbers = scales.view(jnp.float8_e8m0fnu) if scales.dtype == np.uint8 else scales
        if not all(np.isfinite(part).all() for part in (numbers, *parts.values())):
            raise ValueError(f"{self.path}: tensor {self.name} has a scale that is not finite.")

        def by_column(part: np.ndarray) -> np.ndarray:
            return part.reshape(*self.shape[:-1], -1).mT

        return assemble(
            by_column(codes),
            kind.format,
            by_column(scales),
            codes.size // scales.size,
            **jax.tree.map(by_column, parts),
        )
