"""Scales and offsets that are small multiples of a unit, as in GGUF's K types."""

from typing import Any

import numpy as np

UNIT_ROWS = 256  # the rows of a column that share a unit


def multiplied_out(
    bits: int, scales: Any, offsets: Any, scale_units: Any, offset_units: Any
) -> tuple[Any, Any]:
    """The float32 scales and offsets, in NumPy or JAX. Each product is exact."""

    def times(multiples: Any, units: Any) -> Any:
        repeats = multiples.shape[-2] // units.shape[-2]
        return multiples.astype(np.float32) * units.astype(np.float32).repeat(repeats, -2)

    scales = times(scales, scale_units)
    if offsets is None:
        return scales, None
    return scales, centred(times(offsets, offset_units), scales, bits)


def centred(minima: Any, scales: Any, bits: int) -> Any:
    """GGUF's offset is the value of code 0; ours is that of the middle code. It needs float32."""
    return minima + scales.astype(np.float32) * (1 << (bits - 1))
