"""The table of number formats for weights."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp

# Quantiles of the normal distribution, from QLoRA (Dettmers et al., 2023).
_NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclasses.dataclass(frozen=True)
class Integers:
    """Code `c` is the level `c - 2**(bits - 1)`."""

    bits: int

    @property
    def lowest(self) -> int:
        return -(1 << (self.bits - 1))

    @property
    def highest(self) -> int:
        return -self.lowest - 1

    def decode(self, codes: Any) -> jax.Array:
        return (codes + self.lowest).astype(jnp.float32)

    def nearest(self, values: Any) -> jax.Array:
        return jnp.clip(jnp.round(values), self.lowest, self.highest)

    def encode(self, values: Any) -> jax.Array:
        return (self.nearest(values) - self.lowest).astype(jnp.int32)


@dataclasses.dataclass(frozen=True)
class Minifloats:
    """A sign, an exponent and a mantissa, with subnormals. No code is read as NaN or infinity.

    It uses only 32-bit arithmetic, since not every device has these types.
    """

    exponent_bits: int
    mantissa_bits: int
    highest: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def lowest(self) -> float:
        return -self.highest

    @property
    def _least_exponent(self) -> int:
        return 2 - (1 << (self.exponent_bits - 1))

    def decode(self, codes: Any) -> jax.Array:
        sign = 1 << (self.bits - 1)
        fields = (codes & (sign - 1)) << (23 - self.mantissa_bits)
        normal = _as_float(fields + ((126 + self._least_exponent) << 23))
        # A subnormal has no leading one and twice the step. For other codes this is the larger.
        magnitude = jnp.minimum(normal, 2 * normal - 2.0**self._least_exponent)
        return jnp.where(codes >= sign, -magnitude, magnitude)

    def nearest(self, values: Any) -> jax.Array:
        return self.decode(self.encode(values))

    def encode(self, values: Any) -> jax.Array:
        magnitude = jnp.minimum(jnp.abs(values), self.highest)
        exponent = jnp.maximum(exponent_of(magnitude), self._least_exponent)
        steps = jnp.round(magnitude * power_of_two(self.mantissa_bits - exponent)).astype(jnp.int32)
        codes = ((exponent - self._least_exponent) << self.mantissa_bits) + steps
        return jnp.where(values < 0, codes + (1 << (self.bits - 1)), codes)


@dataclasses.dataclass(frozen=True)
class Table:
    """Code `c` is `levels[c]`. The levels ascend."""

    levels: tuple[float, ...]

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def lowest(self) -> float:
        return self.levels[0]

    @property
    def highest(self) -> float:
        return self.levels[-1]

    def decode(self, codes: Any) -> jax.Array:
        # A tree of selects fuses with what follows, where a gather would not.
        choices: list[Any] = [jnp.float32(level) for level in self.levels]
        for bit in range(self.bits):
            is_set = codes & (1 << bit) != 0
            pairs = zip(choices[::2], choices[1::2], strict=True)
            choices = [jnp.where(is_set, odd, even) for even, odd in pairs]
        return choices[0]

    def nearest(self, values: Any) -> jax.Array:
        return self.decode(self.encode(values))

    def encode(self, values: Any) -> jax.Array:
        above = [values > (low + high) / 2 for low, high in itertools.pairwise(self.levels)]
        return sum((passed.astype(jnp.int32) for passed in above[1:]), above[0].astype(jnp.int32))


@dataclasses.dataclass(frozen=True)
class Format:
    """A row of the table.

    Attributes:
      numbers: the levels that the codes stand for.
      group_size: the rows that share a scale, unless another size is asked for.
      extreme_levels: the levels that the quantizer tries for a group's largest weight. One beyond
        the range clips that weight, and gives the others finer steps. With none, nothing is
        clipped.
      power_scales: each scale is a power of two in a byte, as in OCP's MX formats.
      second_level: each scale is an e4m3 byte, times a float32 for the whole tensor.
    """

    name: str
    numbers: Integers | Minifloats | Table
    group_size: int = 32
    extreme_levels: tuple[float, ...] = ()
    power_scales: bool = False
    second_level: bool = False

    @property
    def bits(self) -> int:
        return self.numbers.bits

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")

    def decode_scales(self, scales: Any) -> jax.Array:
        """Stored scales as float32. Bytes are e8m0 where `power_scales`, and otherwise e4m3."""
        if scales.dtype != jnp.uint8:
            return scales.astype(jnp.float32)
        codes = scales.astype(jnp.int32)
        if self.power_scales:
            return _as_float(jnp.maximum(codes << 23, 1 << 22))
        return E4M3.decode(codes)


def _searched(bits: int) -> Format:
    numbers = Integers(bits)
    near_lowest = (numbers.lowest + step for step in (0, 1, 0.75, 0.5, 0.25, -0.25, -0.5, -0.75))
    return Format(f"int{bits}", numbers, extreme_levels=(*near_lowest, numbers.highest))


E4M3, _E2M1 = Minifloats(4, 3, 448.0), Minifloats(2, 1, 6.0)
FORMATS = {
    row.name: row
    for row in (
        Format("int1", Table((-1.0, 1.0)), extreme_levels=(1.0,)),
        *map(_searched, range(2, 7)),
        Format("int7", Integers(7)),
        Format("int8", Integers(8)),
        Format("fp8_e4m3", E4M3, 128),
        Format("fp8_e5m2", Minifloats(5, 2, 57344.0), 128),
        Format("fp6_e2m3", Minifloats(2, 3, 7.5)),
        Format("fp6_e3m2", Minifloats(3, 2, 28.0)),
        Format("fp4_e2m1", _E2M1),
        Format("mxfp4", _E2M1, power_scales=True),
        Format("mxfp8", E4M3, power_scales=True),
        Format("nvfp4", _E2M1, 16, second_level=True),
        Format("nf4", Table(_NF4_LEVELS), 64),
    )
}
_SHORT_NAMES = {"fp8": "fp8_e4m3", "fp6": "fp6_e2m3", "fp4": "fp4_e2m1"}


def lookup(name: Any, argument: str = "format") -> Format:
    if not isinstance(name, str) or _SHORT_NAMES.get(name, name) not in FORMATS:
        known = ", ".join([*FORMATS, *_SHORT_NAMES])
        raise ValueError(f"{argument} must be one of {known}; got {name!r}.")
    return FORMATS[_SHORT_NAMES.get(name, name)]


def exponent_of(magnitude: Any) -> jax.Array:
    """floor(log2) of a float32 that is not negative."""
    return (jax.lax.bitcast_convert_type(magnitude, jnp.int32) >> 23) - 127


def power_of_two(exponent: Any) -> jax.Array:
    return _as_float((exponent + 127) << 23)


def _as_float(bits: Any) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)
