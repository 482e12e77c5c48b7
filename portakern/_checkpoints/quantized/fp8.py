"""FP8: a byte a weight, and a scale for the tensor, each output, or each block."""

import functools

import numpy as np

from portakern._checkpoints.quantized import layer as parts
from portakern._checkpoints.quantized.layer import WHOLE, Block, Codes, Layer, Packed, Scheme
from portakern._checkpoints.safetensors import DTYPES, FLOATS
from portakern._checkpoints.settings import Settings

_FORMATS = {"F8_E4M3": "fp8_e4m3", "F8_E5M2": "fp8_e5m2"}


def schemes(settings: Settings) -> list[Scheme]:
    blocks = [Block(WHOLE, WHOLE), Block(1, WHOLE)]
    if settings.get("weight_block_size") is not None:
        blocks = [parts.block_in(settings, "weight_block_size")]
    return [functools.partial(packed, block=block) for block in blocks]


def packed(layer: Layer, block: Block) -> Packed:
    weight = layer.matrix("weight", tuple(_FORMATS))
    # Both multiply the weight, despite the name.
    name = "weight_scale_inv" if "weight_scale_inv" in layer.tensors else "weight_scale"
    scales = layer.take(name, (*FLOATS, "F8_E8M0", "U8"), block.grid(weight.shape))
    are_powers = scales.stored_type not in FLOATS
    is_mx = are_powers and weight.stored_type == "F8_E4M3"

    def unpack() -> Codes:
        values = parts.finite(scales, "F8_E8M0")
        if are_powers and not is_mx:
            values = values.view(DTYPES["F8_E8M0"]).astype(np.float32)
        return Codes(parts.finite(weight).mT, block.spread(values, weight.shape))

    return Packed(weight.shape, "mxfp8" if is_mx else _FORMATS[weight.stored_type], block, unpack)
