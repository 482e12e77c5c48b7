"""Answer a prompt with a pretrained model."""

import argparse
import contextlib
import io
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax

from portakern._checkpoints.source import printable
from portakern._checkpoints.tokenizer import Tokenizer, read_tokenizer
from portakern._cli import progress
from portakern._cli.program_cache import keep_compiled_programs as _keep_compiled_programs
from portakern._dispatch import explain
from portakern._dispatch.registry import PORTABLE
from portakern._ops.decoding import MAIN_PARTS
from portakern._quant import QuantizedArray
from portakern._quant.formats import FORMATS, lookup
from portakern.device import DeviceInfo

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NONE = "none"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", help="the user's message")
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
    add("--max-tokens", type=int, default=256, help="at most, or the context's end (default: 256)")
    add("--temperature", type=float, default=0.0, help="0, the default, picks the likeliest token")
    add("--top-k", type=int, help="sample among this many tokens")
    add("--top-p", type=float, help="sample among the tokens that hold this probability")
    add("--seed", type=int, help="for sampling (default: a new one, which is reported)")


def run(arguments: argparse.Namespace) -> None:
    # Here, because Flax is slow to import and the other commands do without it.
    from portakern.models import _load, _open, _sampling, _session, stream
    from portakern.models.extend import DecoderSettings

    started = time.perf_counter()
    _keep_compiled_programs()
    device = DeviceInfo(arguments.device)
    quantize = (
        None if arguments.quantize == _NONE else lookup(arguments.quantize, "--quantize").name
    )

    # All that can be refused is checked before the weights are read.
    if arguments.max_tokens < 1:
        raise ValueError(f"--max-tokens must be at least 1, got {arguments.max_tokens}.")
    seed = int.from_bytes(os.urandom(3)) if arguments.seed is None else arguments.seed
    with jax.default_device(device.jax_device):
        key = jax.random.key(seed % 2**32) if arguments.temperature else None
    sampling = {
        "temperature": arguments.temperature,
        "top_k": arguments.top_k,
        "top_p": arguments.top_p,
        "key": key,
    }
    _sampling.checked_sampling(**sampling)
    with contextlib.ExitStack() as files:
        config = _open.open_model(arguments.model, files).settings
    if not isinstance(config, DecoderSettings):
        raise ValueError(f"{arguments.model} is not a model that continues text.")
    tokenizer = read_tokenizer(arguments.model)
    prompt = tokenizer.encode_chat(arguments.prompt)
    if not 0 < len(prompt) < config.context_length:
        raise ValueError(
            f"The prompt has {len(prompt)} tokens, but the model's context of "
            f"{config.context_length} takes 1 to {config.context_length - 1}."
        )
    if max(prompt) >= config.vocabulary_size:
        raise ValueError(
            f"{arguments.model}: the tokenizer gave token {max(prompt)}, but the model's "
            f"vocabulary has only {config.vocabulary_size}."
        )

    model = _load.load_with_progress(
        arguments.model,
        device,
        None,
        quantize,
        None,
        lambda items: progress.track(items, "Loading"),
    )
    formats = _choose_input_formats(model, arguments.input_format, device.platform)
    steps = stream(
        model,
        [prompt],
        max_new_tokens=min(arguments.max_tokens, config.context_length - len(prompt)),
        stop_tokens=(*config.stop_tokens, *tokenizer._end_tokens),
        **sampling,
    )
    times = _print_as_it_comes(tokenizer, (int(jax.device_get(step)[0]) for step in steps))

    signature = _session.signature_of(model, batch=1, positions=len(prompt))
    kernels = dict.fromkeys(
        (MAIN_PARTS.get(record.op, record.op), record.kernel)
        for record in explain(signature.step, *signature.examples(1))
        if record.op not in MAIN_PARTS or record.kernel != PORTABLE  # or else its parts follow
    )
    isa = f", {device.kernel_isa}" if device.kernel_isa else ""
    report = {
        "device": f"{device.platform}:{device.index} ({device.kind}{isa})",
        "formats": formats,
        "kernels": ", ".join(f"{op}={kernel}" for op, kernel in kernels),
        "speed": f"{len(prompt)} prompt tokens, first new one after {times[0] - started:.1f} s; "
        f"{len(times)} new, {_rate(times, started):.1f} tokens/s",
    }
    if key is not None:
        report["seed"] = str(seed)
    print(*(f"{name}: {value}" for name, value in report.items()), sep="\n", file=sys.stderr)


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


def _print_as_it_comes(tokenizer: Tokenizer, tokens: Iterator[int]) -> list[float]:
    """Returns the time at which each token came."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    times, text = [], tokenizer.stream()
    for token in tokens:
        times.append(time.perf_counter())
        print(printable(text.add(token)), end="", flush=True)
    print(text.finish(), flush=True)
    return times


def _rate(times: list[float], started: float) -> float:
    """The first two tokens each wait for a program to compile, so they count only if alone."""
    timed = times[1:] if len(times) > 2 else [started, *times][-2:]
    return (len(timed) - 1) / (timed[-1] - timed[0])
