"""MXFP4: two e2m1 codes a byte, and a power of two for each 32 inputs."""

from portakern._checkpoints.quantized import layer as parts
from portakern._checkpoints.quantized.layer import Block, Codes, Layer, Packed, Scheme, Stored
from portakern._checkpoints.settings import Settings

_BLOCK = Block(1, 32)


def schemes(settings: Settings) -> list[Scheme]:
    return [_in_blocks]


def _in_blocks(layer: Layer) -> Packed:
    *leading, groups, _ = layer.matrix("blocks", ["U8"], (3, 4)).shape
    weight = layer.take("blocks", ["U8"], (*leading, groups, 16))
    return _packed(layer, weight, (*leading, 32 * groups), "scales")


def in_rows(layer: Layer, part: str) -> Packed:
    weight = layer.matrix(part, ["U8"])
    return _packed(layer, weight, (*weight.shape[:-1], 2 * weight.shape[-1]), "weight_scale")


def _packed(layer: Layer, weight: Stored, shape: tuple[int, ...], scale_part: str) -> Packed:
    scales = layer.take(scale_part, ("U8", "F8_E8M0"), _BLOCK.grid(shape))

    def unpack() -> Codes:
        codes = parts.fields(weight.read().reshape(*shape[:-1], -1), 4, shape[-1])
        return Codes(codes.mT, _BLOCK.spread(parts.finite(scales, "F8_E8M0"), shape))

    return Packed(shape, "mxfp4", _BLOCK, unpack)
