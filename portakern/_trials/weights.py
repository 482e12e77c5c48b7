"""Makers of quantized weights, and of inputs that every kernel rounds the same way."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from portakern._quant import QuantizedArray
from portakern._quant.assemble import assemble
from portakern._trials.case import Draw, Maker, normal
from portakern._trials.quantized import (
    LEVELS,
    byte_scale_dtype,
    group_size_of,
    nearest_level,
    unmixed,
)


@dataclasses.dataclass(frozen=True)
class Quantized:
    """A kind of quantized weight.

    Attributes:
      scales: their dtype. The MX formats and nvfp4 have bytes whatever this says. "units" are
        bytes that count a float16 for each 256 rows, as GGUF's K types have.
      shift: None, "zero_points" or "offsets".
      outer: whether there are outer scales. E4M3 scales always have them.
      codes: those to draw from, where None is all that stand for a number.
    """

    format: str
    group_size: int = 32
    scales: str = "bfloat16"
    shift: str | None = None
    outer: bool = False
    reordered: bool = False
    rotation: int | None = None
    codes: Sequence[int] | None = None

    @classmethod
    def like(cls, w: QuantizedArray) -> "Quantized":
        """The kind of a weight, which may hold only types."""
        shift = next((n for n in ("zero_points", "offsets") if getattr(w, n) is not None), None)
        return cls(w.format, w.group_size, str(w.scales.dtype), shift, w.outer_scales is not None)

    def __str__(self) -> str:
        parts = (
            f"{self.format}_by_{self.group_size}",
            self._scales != "bfloat16" and f"{self._scales}_scales",
            self.shift,
            self.outer and "outer",
            self.reordered and "reordered",
            self.rotation and f"rotated_{self.rotation}",
        )
        return "_".join(part for part in parts if isinstance(part, str))

    @property
    def _scales(self) -> str:
        return "uint8" if self.format in ("mxfp4", "mxfp8", "nvfp4") else self.scales

    def maker(self, *shape: int) -> Maker:
        """Random codes and scales. The first group of column 0 is zeros, if its scale can be 0.

        Unlike `quantize`, this compiles nothing, and it reaches every code and both signs of scale.
        """
        return lambda draw: self._make(draw.rng, shape)

    def _make(self, rng: np.random.Generator, shape: tuple[int, ...]) -> QuantizedArray:
        *leading, rows, columns = shape
        levels = LEVELS[self.format]
        choices = np.array(self.codes or np.flatnonzero(np.isfinite(levels)), np.uint8)
        groups = (*leading, -(-rows // self.group_size), columns)
        sizes = rng.uniform(1, 2, groups) * rng.choice([-1, 1], groups) / max(rows, 1) ** 0.5
        sizes[..., :1, :1] = 0
        scales, parts = sizes / abs(levels[choices]).max(), {}

        is_power = self.format.startswith("mx")
        if self.outer or (self._scales == "uint8" and not is_power):
            # Inner scales of 2^-8 to 2^9 span E4M3, subnormals included.
            spread = 2.0 ** rng.integers(-8, 8, (*leading, 1, columns)) * rng.uniform(1, 1.5)
            parts["outer_scales"] = abs(scales).max(initial=0) / 2 / spread
            scales = scales / parts["outer_scales"]
        if self._scales == "uint8":
            scales = np.where(scales == 0, abs(scales).max(), abs(scales)) if is_power else scales
            scales = scales.astype(byte_scale_dtype(self.format)).view(np.uint8)
        elif self._scales == "units":
            scales, parts["scale_units"] = _in_units(rng, scales, rows)
        else:
            scales = scales.astype(jnp.dtype(self._scales))

        if self.shift == "zero_points":
            parts["zero_points"] = rng.choice(levels, groups).astype(np.int8)
        elif self.shift and self._scales == "units":
            parts["offsets"], parts["offset_units"] = _in_units(rng, sizes, rows)
        elif self.shift == "offsets":
            dtype = jnp.dtype("bfloat16" if self._scales == "uint8" else self._scales)
            parts["offsets"] = (sizes * rng.uniform(-1, 1, groups)).astype(dtype)
        if self.reordered:
            parts["row_order"] = rng.random((*leading, rows)).argsort()
        w = assemble(rng.choice(choices, shape), self.format, scales, self.group_size, **parts)
        return w._replace(rotation=self.rotation)


def _in_units(rng: np.random.Generator, like: np.ndarray, rows: int) -> tuple[np.ndarray, ...]:
    units = rng.uniform(1, 2, (*like.shape[:-2], rows // 256, like.shape[-1])) * abs(like).max()
    return rng.integers(-63, 64, like.shape).astype(np.int8), (units / 64).astype(np.float16)


# A format's name, a dtype's, or None for the case's own dtype.
Kind = Quantized | str | None


# Small cases offer each of these in turn, since a kernel may take only one of them.
USUAL_KINDS: tuple[Kind, ...] = ("int4", None, "int8", Quantized("fp8_e4m3", 128, "float32"))
# A decoding step's rows and a prompt's, which kernels multiply in different ways.
USUAL_ROWS = (4, 160)


def rounded_inputs() -> Iterator[tuple[str, int, Kind, str]]:
    """The name, rows, weight and `input_format` of each small case that shows that option."""
    for input_format, rows, kind in itertools.product(("int8", "fp8"), USUAL_ROWS, USUAL_KINDS):
        yield f"{rows}_rows_{kind or 'float'}_{input_format}_input", rows, kind, input_format


def weight_of(kind: Kind, *shape: int, std: float = 0.1) -> Maker:
    if isinstance(kind, Quantized):
        return kind.maker(*shape)
    if kind in LEVELS:
        return Quantized(kind).maker(*shape)
    return normal(*shape, std=std, dtype=kind)


def off_ties(*shape: int, input_format: str, weight: str = "w") -> Maker:
    """Inputs that lie well away both from the format's levels and from the ties between them.

    So rounding moves each by more than a bfloat16 product's error, and in a direction that does
    not depend on a kernel's arithmetic. Each group has a scale of its own.
    """

    def make(draw: Draw) -> np.ndarray:
        rng, signs = draw.rng, draw.rng.choice([-1, 1], shape)
        if input_format == "int8":
            largest, x = 127, rng.integers(-3, 4, shape) + 0.375 * signs
        else:
            largest = 448
            x = nearest_level(rng.uniform(-400, 400, shape), "fp8") * (1 + signs / 40)
        size = group_size_of(draw.made[weight], shape[-1])
        for start in range(0, shape[-1], size):
            group = x[..., start : start + size]
            where = rng.integers(0, group.shape[-1], (*shape[:-1], 1))
            np.put_along_axis(group, where, largest * signs[..., start, None], -1)
            group *= 2.0 ** (rng.integers(-1, 2, where.shape) - (5 if largest == 127 else 8))
        return unmixed(x, draw.made[weight]).astype(draw.dtype)

    return make
