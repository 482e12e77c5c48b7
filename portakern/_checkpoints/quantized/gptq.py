"""GPTQ: codes packed along the inputs, and zero points along the outputs."""

import functools
import warnings
from collections.abc import Callable

import numpy as np

from portakern._checkpoints.quantized import layer as parts
from portakern._checkpoints.quantized.layer import WORDS, Block, Codes, Layer, Packed, Scheme
from portakern._checkpoints.safetensors import FLOATS
from portakern._checkpoints.settings import Settings

_VERSIONS = ("gptq", "gptq_v2")


def schemes(settings: Settings) -> list[Scheme]:
    dynamic = settings.section("dynamic")
    overrides = [dynamic.section(key) for key in dynamic.values if not key.startswith("-:")]
    changed = [Settings(some.path, settings.values | some.values) for some in overrides]
    return [_scheme(some) for some in (settings, *changed)]


def _scheme(settings: Settings) -> Scheme:
    settings.refuse("is_marlin_format", "rotation", "adapter")
    settings.one_of("pack_dtype", "int32", ("int32", "torch.int32"))
    version = settings.one_of("format", "gptq", _VERSIONS)
    version = settings.one_of("checkpoint_format", version, _VERSIONS)
    bits = parts.bits_in(settings, "bits", (2, 3, 4, 8))
    writer = str(settings.section("meta").get("quantizer")).lower()
    if version == "gptq_v2":
        zeros = parts.fields
    else:
        zeros = _words_less_one if "gptqmodel" in writer and bits != 3 else _fields_less_one
    return functools.partial(
        _packed,
        bits=bits,
        block=parts.group_in(settings, 128),
        zeros=zeros,
        is_symmetric=settings.flag("sym", True),
        says_symmetric=settings.flag("sym"),
        is_reordered=settings.flag("desc_act") and not settings.flag("static_groups"),
    )


def _fields_less_one(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    return (parts.fields(packed, bits, count) + 1) & (1 << bits) - 1


def _words_less_one(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next."""
    ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    return parts.fields(packed.view(np.uint32) + ones, bits, count)


def _packed(
    layer: Layer,
    bits: int,
    block: Block,
    zeros: Callable[[np.ndarray, int, int], np.ndarray],
    is_symmetric: bool,
    says_symmetric: bool,
    is_reordered: bool,
) -> Packed:
    rows, outputs = layer.matrix("qweight", WORDS, [2]).shape
    groups, inputs = None, rows * 32 // bits
    if "g_idx" in layer.tensors or (is_reordered and block.inputs < inputs):
        groups = layer.matrix("g_idx", ("I32", "I64"), [1])
        (inputs,) = groups.shape

    def word_counts(count: int) -> tuple[int, int]:
        return parts.words_for(count, bits), parts.words_for(count + -count % 32, bits)

    count = -(-inputs // block.inputs)
    weight = layer.take("qweight", WORDS, *((words, outputs) for words in word_counts(inputs)))
    scales = layer.take("scales", FLOATS, (count, outputs))
    take = layer.optional if is_symmetric else layer.take
    points = take("qzeros", WORDS, *((count, words) for words in word_counts(outputs)))

    def zero_points(tensor: parts.Stored) -> np.ndarray | None:
        stored, middle = tensor.read().reshape(count, -1), 1 << bits - 1
        # Writers mislabel the version, but a symmetric layer's zero point is the middle in both.
        fields = parts.fields(stored, bits, outputs)
        if is_symmetric and fields.min() == fields.max() in (middle - 1, middle):
            return None
        if says_symmetric:
            problem = f"holds zero points other than {middle}, though the config's sym is true"
            warnings.warn(f"{parts.fault(tensor, problem)} They are used as stored.", stacklevel=1)
        return parts.levels(zeros(stored, bits, outputs), bits)

    def unpack() -> Codes:
        codes, order = parts.fields(weight.read().T, bits, inputs), parts.row_order(groups, block)
        return Codes(
            (codes if order is None else codes.take(order, 1)).T,
            parts.finite(scales).reshape(count, outputs),
            None if points is None else zero_points(points),
            row_order=order,
        )

    return Packed((outputs, inputs), f"int{bits}", block, unpack)
