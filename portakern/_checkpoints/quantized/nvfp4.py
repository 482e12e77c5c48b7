"""NVFP4: two e2m1 codes a byte, an e4m3 scale for each 16 inputs, and one for the matrix."""

import numpy as np

from portakern._checkpoints.quantized import layer as parts
from portakern._checkpoints.quantized.layer import WHOLE, Block, Codes, Layer, Packed
from portakern._checkpoints.safetensors import FLOATS

_BLOCK, _MATRIX = Block(1, 16), Block(WHOLE, WHOLE)


def packed(layer: Layer, part: str, outer_part: str, *, divides: bool) -> Packed:
    weight = layer.matrix(part, ["U8"])
    shape = (*weight.shape[:-1], 2 * weight.shape[-1])
    scales = layer.take("weight_scale", ("F8_E4M3", "U8"), _BLOCK.grid(shape))
    outer = layer.take(outer_part, FLOATS, _MATRIX.grid(shape))

    def unpack() -> Codes:
        factor = parts.finite(outer).astype(np.float32).reshape(_MATRIX.grid(shape))
        if divides and (np.abs(factor) < np.finfo(np.float32).tiny).any():
            raise parts.fault(outer, "is zero, and the weights must be divided by it")
        return Codes(
            parts.fields(weight.read(), 4, shape[-1]).mT,
            _BLOCK.spread(parts.finite(scales, "F8_E4M3"), shape),
            outer_scales=1 / factor if divides else factor,
        )

    return Packed(shape, "nvfp4", _BLOCK, unpack)
