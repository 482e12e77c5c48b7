"""AWQ's GEMM layout: 4-bit codes and zero points, both packed along the outputs."""

import functools

import numpy as np

from portakern._checkpoints.quantized import layer as parts
from portakern._checkpoints.quantized.layer import WORDS, Block, Codes, Layer, Packed, Scheme
from portakern._checkpoints.safetensors import FLOATS
from portakern._checkpoints.settings import Settings

_NIBBLE_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)


def schemes(settings: Settings) -> list[Scheme]:
    for key in ("version", "format", "checkpoint_format"):
        settings.one_of(key, "gemm", ("gemm", "GEMM"))
    # This one calls its layout GEMM too, but packs it differently.
    if settings.get("backend") == "llm-awq":
        raise settings.error("backend llm-awq is not supported.")
    parts.bits_in(settings, "bits", [4])
    block, has_zero_points = parts.group_in(settings, 128), settings.flag("zero_point", True)
    return [functools.partial(_packed, block=block, has_zero_points=has_zero_points)]


def _packed(layer: Layer, block: Block, has_zero_points: bool) -> Packed:
    weight = layer.matrix("qweight", WORDS, [2])
    inputs, words = weight.shape
    parts.check_whole_groups(weight, inputs, block)
    count = -(-inputs // block.inputs)
    scales = layer.take("scales", FLOATS, (count, 8 * words))
    points = (layer.take if has_zero_points else layer.optional)("qzeros", WORDS, (count, words))

    def columns(tensor: parts.Stored) -> np.ndarray:
        nibbles = parts.fields(tensor.read().reshape(-1, words, 1), 4, 8)
        return nibbles.take(_NIBBLE_OF_COLUMN, -1).reshape(-1, 8 * words)

    def unpack() -> Codes:
        zero_points = None if points is None else parts.levels(columns(points), 4)
        return Codes(columns(weight), parts.finite(scales).reshape(count, -1), zero_points)

    return Packed((8 * words, inputs), "int4", block, unpack)
