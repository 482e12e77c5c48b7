"""Importers for safetensors weights that another program quantized. They repack and never round.

A config gives the few schemes that its layers use, and each layer takes the one that its tensors
fit. So the patterns in `ignore`, `targets` and `dynamic`, any of which could be a regular
expression that never finishes, are not run: the tensors already show what they chose.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from portakern._checkpoints.quantized import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from portakern._checkpoints.quantized.experts import join_experts
from portakern._checkpoints.quantized.layer import Layer, Packed, Scheme, Stored, fault
from portakern._checkpoints.safetensors import FLOATS
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import Source, read_json
from portakern._quant import QuantizedArray

_METHODS: dict[str, Callable[[Settings], list[Scheme]]] = {
    "gptq": gptq.schemes,
    "awq": awq.schemes,
    "compressed-tensors": compressed_tensors.schemes,
    "fp8": fp8.schemes,
    "fbgemm_fp8": fp8.schemes,
    "mxfp4": mxfp4.schemes,
    "modelopt": modelopt.schemes,
}
# Older writers keep their settings beside config.json. Each is sought only if such a part exists.
_OWN_FILES = {"qweight": "quantize_config.json", "weight_scale": "hf_quant_config.json"}
_CODE_PARTS = ("qweight", "weight_packed", "blocks")
_QUANTIZED_PARTS = ("qweight", "qzeros", "scales", "blocks", "weight_")
# These are for activations and the cache, which stay floats.
_UNUSED_PART = re.compile(r"(input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)")
# A stack of experts is a parameter, not a layer, so an underscore joins its parts to its name.
_STACK = re.compile(r"((?:.*\.)?(?:gate_up|gate|up|down)_proj)(?:_(\w+))?")
_STACK_PARTS = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}


@dataclasses.dataclass(frozen=True)
class Imported:
    """A quantized layer as the loader's `Entry`."""

    name: str
    path: Path
    packed: Packed
    columns: slice = dataclasses.field(default_factory=lambda: slice(None))

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, outputs, inputs = self.packed.shape
        return (*leading, len(range(outputs)[self.columns]), inputs)

    @property
    def format(self) -> str:
        return self.packed.format

    def check_type(self) -> None:
        pass

    def read(self) -> QuantizedArray:
        return self.packed.read(self.columns)


def find_settings(source: Source, tensors: Mapping[str, Stored]) -> Settings | None:
    path = source.require("config.json")
    if (settings := Settings(path, read_json(path)).section("quantization_config")).values:
        return settings
    parts = {_split(name)[1] for name in tensors}
    for part, name in _OWN_FILES.items():
        if part in parts and (own := source.find(name)) is not None:
            usual = {"quant_method": "gptq"} if part == "qweight" else {}
            return Settings(own, usual | read_json(own))
    return None


def schemes_in(settings: Settings) -> list[Scheme]:
    implied = "modelopt" if settings.get("quant_algo") or settings.get("quantization") else None
    return _METHODS[settings.one_of("quant_method", implied, _METHODS)](settings)


def layers_in(tensors: Mapping[str, Stored]) -> dict[str, Layer]:
    """Sorts the tensors by layer, without the biases and what only activations need."""
    grouped: dict[str, dict[str, Stored]] = {}
    for name, tensor in tensors.items():
        layer, part = _split(name)
        if part == "bias" or _UNUSED_PART.fullmatch(part):
            continue
        if (other := grouped.setdefault(layer, {}).setdefault(part, tensor)) is not tensor:
            raise fault(tensor, f"takes the place of {other.name}")
    join_experts(grouped)
    return {name: Layer(name, parts) for name, parts in grouped.items()}


def is_quantized(layer: Layer) -> bool:
    weight = layer.tensors.get("weight")
    has_codes = weight is not None and weight.stored_type not in FLOATS
    return has_codes or any(part.startswith(_QUANTIZED_PARTS) for part in layer.tensors)


def match(layer: Layer, schemes: list[Scheme]) -> Packed:
    """The layer under the scheme that fits it, or the error of the one that came closest."""
    fits: dict[Any, Packed] = {}
    closest = -1, fault(next(iter(layer.tensors.values())), "fits no scheme in the config")
    for scheme in schemes:
        attempt = Layer(layer.name, layer.tensors)
        try:
            packed = scheme(attempt)
            for part in sorted(layer.tensors.keys() - attempt.taken):
                raise fault(layer.tensors[part], "has no place in the config's scheme")
        except ValueError as error:
            closest = max(closest, (len(attempt.taken), error), key=lambda pair: pair[0])
        else:
            fits.setdefault(
                (packed.shape, packed.format, packed.block.within(packed.shape)), packed
            )
    if not fits:
        raise closest[1]
    if len(fits) > 1:
        raise ValueError(f"{layer.path}: layer {layer.name} fits several of the config's schemes.")
    return next(iter(fits.values()))


def import_tensors(source: Source, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The checkpoint's entries: one for each quantized layer, and every float tensor."""
    if (settings := find_settings(source, tensors)) is None:
        for name in (name for name in tensors if _split(name)[1] in _CODE_PARTS):
            raise fault(tensors[name], "is quantized, but config.json has no quantization_config")
        return dict(tensors)
    schemes = schemes_in(settings)
    entries = {name: tensor for name, tensor in tensors.items() if _split(name)[1] == "bias"}
    for layer in layers_in(tensors).values():
        if is_quantized(layer):
            entries |= _entries(layer, match(layer, schemes))
        else:
            entries |= {tensor.name: tensor for tensor in layer.tensors.values()}
    return entries


def _entries(layer: Layer, packed: Packed) -> Iterator[tuple[str, Imported]]:
    if len(packed.shape) == 2:
        yield f"{layer.name}.weight", Imported(f"{layer.name}.weight", layer.path, packed)
    elif layer.name.endswith("gate_up_proj"):
        half = packed.shape[-2] // 2
        halves = slice(half), slice(half, None)
        if "blocks" in layer.tensors:  # gpt-oss's layout alternates them.
            halves = slice(0, None, 2), slice(1, None, 2)
        for name, columns in zip(("gate_proj", "up_proj"), halves, strict=True):
            entry = Imported(layer.name, layer.path, packed, columns)
            yield layer.name.removesuffix("gate_up_proj") + name, entry
    else:
        yield layer.name, Imported(layer.name, layer.path, packed)


def _split(name: str) -> tuple[str, str]:
    if stack := _STACK.fullmatch(name):
        return stack[1], _STACK_PARTS.get(stack[2], stack[2])
    layer, _, part = name.rpartition(".")
    return layer, part
