"""compressed-tensors, as LLM Compressor writes it."""

import functools

import numpy as np

from portakern._checkpoints.quantized import fp8, mxfp4, nvfp4
from portakern._checkpoints.quantized import layer as parts
from portakern._checkpoints.quantized.layer import WHOLE, WORDS, Block, Codes, Layer, Packed, Scheme
from portakern._checkpoints.safetensors import FLOATS
from portakern._checkpoints.settings import Settings

_FP4: dict[str, Scheme] = {
    "mxfp4-pack-quantized": functools.partial(mxfp4.in_rows, part="weight_packed"),
    "nvfp4-pack-quantized": functools.partial(
        nvfp4.packed, part="weight_packed", outer_part="weight_global_scale", divides=True
    ),
}
_BYTES = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_FORMATS = ("pack-quantized", *_BYTES, *_FP4)
_STRATEGIES = ("tensor", "channel", "group", "block")


def schemes(settings: Settings) -> list[Scheme]:
    # Transforms rotate the activations as the model runs.
    settings.refuse("transform_config")
    settings.section("sparsity_config").one_of("format", "dense", ["dense"])
    groups = settings.section("config_groups")
    each = [groups.section(name) for name in groups.values]
    return [_scheme(group, settings.get("format")) for group in each if group.get("weights")]


def _scheme(group: Settings, usual_format: str | None) -> Scheme:
    format, weights = group.one_of("format", usual_format, _FORMATS), group.section("weights")
    is_float = weights.one_of("type", "int", ("int", "float")) == "float"
    is_symmetric = weights.flag("symmetric", True)
    if is_float and (format == "pack-quantized" or not is_symmetric):
        raise weights.error("type float cannot be pack-quantized, and must be symmetric.")
    if format in _FP4:
        parts.bits_in(weights, "num_bits", [4])
        return _FP4[format]
    if is_float:
        parts.bits_in(weights, "num_bits", [8])
        return functools.partial(_floats, block=_block(weights))
    return functools.partial(
        _integers,
        bits=parts.bits_in(weights, "num_bits", range(2, 9)),
        block=_block(weights),
        is_packed=format == "pack-quantized",
        is_symmetric=is_symmetric,
        is_reordered=weights.get("actorder") in (True, "group", "dynamic"),
    )


def _block(weights: Settings) -> Block:
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = weights.one_of("strategy", implied, _STRATEGIES)
    if strategy == "block":
        return parts.block_in(weights, "block_structure")
    if strategy == "group":
        return parts.group_in(weights)
    return Block(1 if strategy == "channel" else WHOLE, WHOLE)


def _floats(layer: Layer, block: Block) -> Packed:
    packed = fp8.packed(layer, block)
    if block.outputs == 1:
        parts.check_whole_groups(layer.tensors["weight"], packed.shape[-1], block)
    # Early versions saved these for symmetric weights too.
    points = layer.optional("weight_zero_point", ("F8_E4M3", "I8", *FLOATS))
    if points is not None and points.read().astype(np.float32).any():
        raise parts.fault(points, "must be zero for FP8")
    return packed


def _integers(
    layer: Layer, bits: int, block: Block, is_packed: bool, is_symmetric: bool, is_reordered: bool
) -> Packed:
    weight = layer.matrix("weight_packed", WORDS) if is_packed else layer.matrix("weight", ["I8"])
    shape = _unpacked_shape(layer, weight, bits) if is_packed else weight.shape
    if block.outputs == 1:
        parts.check_whole_groups(weight, shape[-1], block)
    *leading, rows, count = grid = block.grid(shape)
    scales = layer.take("weight_scale", FLOATS, grid)
    take_points = layer.optional if is_symmetric else layer.take
    points = take_points("weight_zero_point", ("I8", *WORDS))
    if points is not None:
        stored_rows = rows if points.stored_type == "I8" else parts.words_for(rows, bits)
        layer.take("weight_zero_point", ("I8", *WORDS), (*leading, stored_rows, count))
    take_groups = layer.take if is_reordered and count > 1 else layer.optional
    groups = take_groups("weight_g_idx", ("I32", "I64"), shape[-1:])

    def zero_points(tensor: parts.Stored) -> np.ndarray:
        values = tensor.read().reshape(*leading, -1, count)
        if tensor.stored_type != "I8":
            values = parts.levels(parts.fields(values.mT, bits, rows), bits).mT
        return block.spread(values, shape)

    def unpack() -> Codes:
        if is_packed:
            codes = parts.fields(weight.read(), bits, shape[-1])
        elif (codes := weight.read().view(np.uint8) + (1 << bits - 1)).max() >> bits - 1 > 1:
            raise parts.fault(weight, f"holds values that do not fit in {bits} bits")
        order = parts.row_order(groups, block)
        return Codes(
            (codes if order is None else codes.take(order, -1)).mT,
            block.spread(parts.finite(scales), shape),
            None if points is None else zero_points(points),
            row_order=None if order is None else np.tile(order, (*leading, 1)),
        )

    return Packed(shape, f"int{bits}", block, unpack)


def _unpacked_shape(layer: Layer, weight: parts.Stored, bits: int) -> tuple[int, ...]:
    stated = layer.take("weight_shape", ("I32", "I64"), [len(weight.shape)])
    shape = tuple(stated.read().reshape(-1).tolist())
    layer.take("weight_packed", WORDS, (*shape[:-1], parts.words_for(shape[-1], bits)))
    return shape
