"""How a product rounds its operands to a `compute_format`, in plain JAX."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from portakern._dispatch.sizes import as_left_factor
from portakern._quant.hadamard import rotate
from portakern._quant.inputs import round_to_e4m3

COMPUTE_FORMATS = ("bfloat16", "int8", "fp8")
_ROTATION = 64
# A sum of the former fits in an int32 eight times over.
_LONG_GROUP, _SHORT_GROUP = 1 << 14, 1 << 10
_LEAST_PEAK = 2.0**-119  # Below it, a scale's inverse would overflow.
_EXPONENT = 0xFF << 23


def check_compute_format(name: object) -> None:
    if name is not None and (not isinstance(name, str) or name not in COMPUTE_FORMATS):
        raise ValueError(
            f"compute_format must be None or one of {', '.join(COMPUTE_FORMATS)}; got {name!r}."
        )


class Rounded(NamedTuple):
    """Stands for `levels * scales`. bfloat16 needs no scales."""

    levels: jax.Array
    scales: jax.Array | None


def rounded(x: jax.Array, format: str, axes: tuple[int, ...]) -> Rounded:
    """With one scale for all of `axes`, which is NaN if they hold a value that is not finite."""
    if format == "bfloat16":
        # XLA may drop a bare cast down that a cast up follows.
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return Rounded(jax.lax.reduce_precision(wide, 8, 7).astype(jnp.bfloat16), None)
    x = x.astype(jnp.float32)
    peaks = jnp.abs(x).max(axes, keepdims=True, initial=_LEAST_PEAK)
    if format == "int8":
        level = 127
        levels = jnp.round(x * (level / peaks)).astype(jnp.int8)
    else:  # A float loses nothing to a scale that is a power of two, which is exact.
        peaks, level = (peaks.view(jnp.int32) & _EXPONENT).view(jnp.float32), 128
        levels = round_to_e4m3(x * (level / peaks)).astype(jnp.float8_e4m3fn)
    # XLA's largest float may pass over a NaN, which a sum never does.
    return Rounded(levels, peaks / level + (x - x).sum(axes, keepdims=True))


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How one of a layer's three products rounds both its operands, along the axis that it sums.

    Attributes:
      format: the `compute_format`.
      rotation: the block size of a Hadamard transform that comes first, or 0. The axis is padded
        with zeros to whole blocks.
      group_size: how many terms of a sum share their scales, or 0 for all.
    """

    format: str
    rotation: int = 0
    group_size: int = 0

    @classmethod
    def of_result(cls, format: str) -> Self:
        """Without the rotation, a few large features would leave the rest few of int8's levels."""
        return cls(format, _ROTATION, _LONG_GROUP) if format == "int8" else cls(format)

    @classmethod
    def of_input_gradient(cls, format: str, inputs: int, outputs: int) -> Self:
        """One scale for a whole vocabulary would round the unlikely words' gradients to zero."""
        is_known = isinstance(inputs, int) and isinstance(outputs, int)
        if format == "int8" and (not is_known or outputs >= min(8 * inputs, _LONG_GROUP)):
            return cls(format, _ROTATION, _SHORT_GROUP)
        return cls.of_result(format)

    @classmethod
    def of_weight_gradient(cls, format: str) -> Self:
        """It has no rotation, so that the forward pass can round the input for it."""
        return dataclasses.replace(cls.of_result(format), rotation=0)

    def dot(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """[..., K] by [N, K], in float32. A derivative passes straight through the rounding."""
        return _dot(self, left, right)

    def _operand(self, x: jax.Array) -> Rounded:
        """Levels [..., groups, terms] and scales [..., groups, 1]."""
        if self.rotation:
            x = rotate(_padded(x, self.rotation), self.rotation)
        size = x.shape[-1]
        if self.group_size and not (isinstance(size, int) and size <= self.group_size):
            x = _padded(x, self.group_size)
            x = x.reshape(*x.shape[:-1], x.shape[-1] // self.group_size, self.group_size)
        else:
            x = x[..., None, :]
        is_rounded = x.dtype.itemsize == 1 or x.dtype.name == self.format
        return Rounded(x, None) if is_rounded else rounded(x, self.format, (-1,))


def _padded(x: jax.Array, multiple: int) -> jax.Array:
    size = x.shape[-1]
    whole = (size + multiple - 1) // multiple * multiple
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, whole - size)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _dot(rounding: Rounding, left: jax.Array, right: jax.Array) -> jax.Array:
    rows, columns = rounding._operand(left), rounding._operand(right)
    sums = jnp.einsum(
        "...gk,ngk->...gn",
        as_left_factor(rows.levels),
        columns.levels,
        # By default, FP8 tensor cores never move their short sums into float32.
        precision="highest" if rounding.format == "fp8" else "default",
        preferred_element_type=jnp.int32 if rounding.format == "int8" else jnp.float32,
    ).astype(jnp.float32)
    # In turn, since the product of the two scales alone may be too small for a float32.
    sums = sums if columns.scales is None else sums * columns.scales[..., 0].T
    return (sums if rows.scales is None else sums * rows.scales).sum(-2)


@_dot.defjvp
def _straight_through(
    rounding: Rounding, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    left, right, d_left, d_right = (a.astype(jnp.float32) for a in (*primals, *tangents))
    return _dot(rounding, *primals), d_left @ right.T + left @ d_right.T
