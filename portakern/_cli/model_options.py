"""The options by which `generate` and `serve` load a model."""

import argparse
from typing import Any

from portakern._cli import progress
from portakern._quant import QuantizedArray
from portakern._quant.formats import FORMATS, lookup
from portakern.device import DeviceInfo

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NONE = "none"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a hub name, a folder or a .gguf file (default: %(default)s)",
    )
    add("--device", help="such as cpu or cuda:1 (default: where JAX runs)")
    add("--quantize", default=_NONE, help=f"a format for float weights: {', '.join(FORMATS)}")
    add(
        "--input-format",
        choices=["int8", "fp8", _NONE],
        help="the activations' format (default: the saved one, or int8 for integers on the CPU)",
    )
    add(
        "--cache-tokens",
        type=int,
        default=8192,
        help="the tokens that many running requests share (default: %(default)s)",
    )
    add("--cache-format", choices=["int8", "fp8"], help="keep those requests' cache in 8 bits")


def check(arguments: argparse.Namespace) -> str | None:
    """Returns the weights' format."""
    if arguments.cache_tokens < 1:
        raise ValueError(f"--cache-tokens must be at least 1, got {arguments.cache_tokens}.")
    return None if arguments.quantize == _NONE else lookup(arguments.quantize, "--quantize").name


def load(
    arguments: argparse.Namespace, device: DeviceInfo, adapter: str | None = None
) -> tuple[Any, str]:
    from portakern.models._load import load_with_progress

    model = load_with_progress(
        arguments.model,
        device,
        None,
        check(arguments),
        None,
        lambda items: progress.track(items, "Loading"),
        adapter=adapter,
    )
    return model, _choose_input_formats(model, arguments.input_format, device.platform)


def _choose_input_formats(model: Any, asked: str | None, platform: str) -> str:
    """Sets each layer's, and says what the blocks' weights and inputs then are."""
    from portakern.models._slots import Role, slots

    matrices = [slot for slot in slots(model) if slot.role.is_quantized]
    is_saved = any(slot.layer.input_format for slot in matrices)
    weights, inputs = set(), set()
    for slot in matrices:
        layer, weight = slot.layer, slot.parameter.get_value()
        format = weight.format if isinstance(weight, QuantizedArray) else None
        if asked is not None:
            layer.input_format = None if asked == _NONE else asked
        elif not is_saved and platform == "cpu" and format and FORMATS[format].is_integer:
            layer.input_format = "int8"
        if slot.role is Role.MATRIX:
            weights.add(format or "as stored")
            inputs.add(layer.input_format or model.dtype.name)
    return f"weights {' + '.join(sorted(weights))}, inputs {' + '.join(sorted(inputs))}"
