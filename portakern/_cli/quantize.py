"""Quantize a pretrained model, and save it."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._checkpoints.peft import locate
from portakern._checkpoints.saved.folder import check_destination
from portakern._cli import progress
from portakern._quant import QuantizedArray
from portakern._quant.formats import FORMATS
from portakern._quant.quantize import Recipe
from portakern.device import DeviceInfo


class _Row(NamedTuple):
    name: str
    format: str
    weights: int
    size: int
    squared_error: float
    squared_norm: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a hub name, a folder or a .gguf file, with float weights")
    add("folder", help="a new or an empty folder, or a model saved earlier, which is replaced")
    add("--format", "--quantize", default="int4", help=f"{', '.join(FORMATS)} (default: int4)")
    add(
        "--group-size",
        type=_group_size,
        help="the rows that share a scale, ROWSxCOLUMNS, channel or tensor (default: the format's)",
    )
    add("--zero-point", choices=["integer", "float"], help="for an integer format")
    add("--second-level", action="store_true", help="store scales as bytes, under one for a matrix")
    add("--rotation", type=int, help="the size of the Hadamard blocks that rotate each weight")
    add("--calibration", type=Path, metavar="TEXT", help="a text file on which GPTQ chooses codes")
    add(
        "--calibration-tokens",
        type=int,
        default=16384,
        metavar="COUNT",
        help="how much of that text to use, from its start (default: 16384)",
    )
    add(
        "--input-format", choices=["int8", "fp8"], help="the activations' format, kept in the model"
    )
    add("--dtype", help="of the activations, kept in the model (default: that of its device)")
    add("--device", help="where to quantize, such as cpu or cuda:1 (default: where JAX runs)")


def run(arguments: argparse.Namespace) -> None:
    # Here, because Flax is slow to import and the other commands do without it.
    from portakern._cli.calibration import read_tokens
    from portakern.models import _load, _save

    options = ("format", "group_size", "zero_point", "second_level", "rotation")
    recipe = Recipe.of(*(getattr(arguments, option) for option in options))
    check_destination(arguments.folder)
    if locate(arguments.source).adapter is not None:
        raise ValueError(
            f"{arguments.source} holds a LoRA adapter, most of which rounding would lose. Quantize "
            "a folder with only its base, and give the adapter to `portakern generate --adapter`."
        )
    rows: list[_Row] = []

    def measuring(items: list[Any]) -> Iterator[Any]:
        for item in progress.track(items, "Quantizing"):
            yield item
            if isinstance(weight := item.parameter.get_value(), QuantizedArray):
                sums = map(float, _squared_error_and_norm(weight, item.read()))
                name = item.name.removesuffix(".weight")
                rows.append(
                    _Row(name, weight.format, math.prod(weight.shape), weight.nbytes, *sums)
                )

    device = DeviceInfo(arguments.device)
    calibrating: dict[str, Any] = {}
    if arguments.calibration is not None:
        tokens = read_tokens(arguments.calibration, arguments.source, arguments.calibration_tokens)
        verb = f"Calibrating on {tokens.size:,} tokens"
        calibrating = {
            "calibration": tokens,
            "track_calibration": lambda x: progress.track(x, verb),
        }
    model = _load.load_with_progress(
        arguments.source,
        device,
        arguments.dtype,
        recipe,
        arguments.input_format,
        measuring,
        **calibrating,
    )
    _save.save_with_dtype(model, arguments.folder, arguments.dtype and model.dtype.name)
    _print_table(rows)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    print(f"Saved {size / 1e6:,.1f} MB of weights in {arguments.folder}")


def _group_size(text: str) -> Any:
    """What is not a size is passed on as it is, for `Recipe` to take or refuse."""
    try:
        sizes = tuple(int(part) for part in text.split("x"))
    except ValueError:
        return text
    return sizes[0] if len(sizes) == 1 else sizes


@jax.jit
def _squared_error_and_norm(weight: QuantizedArray, stored: Any) -> tuple[jax.Array, jax.Array]:
    original = stored.mT.astype(jnp.float32)
    return jnp.square(weight.dequantize() - original).sum(), jnp.square(original).sum()


def _print_table(rows: list[_Row]) -> None:
    """The error is the norm of the change over the norm of the weight."""
    total = _Row("total", "", *(sum(column) for column in list(zip(*rows, strict=True))[2:]))
    width = max(len(row.name) for row in rows)
    print(f"{'layer':{width}}  {'format':8}  {'bytes':>15}  {'bits':>5}  {'error':>7}")
    for name, format, count, size, squared_error, squared_norm in (*rows, total):
        error = math.sqrt(squared_error / squared_norm) if squared_norm else 0
        print(f"{name:{width}}  {format:8}  {size:15,}  {8 * size / count:5.2f}  {error:7.2%}")
