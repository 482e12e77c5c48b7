"""Answer a prompt with a pretrained model."""

import argparse
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from portakern._checkpoints.config import read_config
from portakern._checkpoints.source import Source
from portakern._checkpoints.tokenizer import Tokenizer, read_tokenizer
from portakern._dispatch import explain
from portakern._quant.formats import FORMATS
from portakern.device import DeviceInfo

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NONE = "none"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", help="the user's message")
    add("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    add("--device", help="such as cpu or cuda:1 (default: where JAX runs)")
    add("--quantize", choices=[*FORMATS, _NONE], default=_NONE, help="the weights' format")
    add(
        "--input-format",
        choices=["int8", "fp8", _NONE],
        help="the activations' format (default: int8 for integer weights on the CPU, else none)",
    )
    add("--max-tokens", type=int, default=256, help="at most, or the context's end (default: 256)")
    add("--temperature", type=float, default=0.0, help="0, the default, picks the likeliest token")
    add("--top-k", type=int, help="sample among this many tokens")
    add("--top-p", type=float, help="sample among the tokens that hold this probability")
    add("--seed", type=int, help="for sampling (default: a new one, which is reported)")


def run(arguments: argparse.Namespace) -> None:
    # Here, because Flax is slow to import and the other commands do without it.
    from portakern.models import _load, _sampling, _session, stream

    started = time.perf_counter()
    _keep_compiled_programs()
    device = DeviceInfo(arguments.device)
    quantize = None if arguments.quantize == _NONE else arguments.quantize
    usual_format = "int8" if quantize and device.platform == "cpu" else _NONE
    input_format = arguments.input_format or usual_format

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
    source = Source(arguments.model)
    config, tokenizer = read_config(source), read_tokenizer(source)
    prompt = tokenizer.encode_chat(arguments.prompt)
    if not 0 < len(prompt) < config.context_length:
        raise ValueError(
            f"The prompt has {len(prompt)} tokens, but the model's context of "
            f"{config.context_length} takes 1 to {config.context_length - 1}."
        )

    model = _load.load_with_progress(
        arguments.model,
        device,
        None,
        quantize,
        None if input_format == _NONE else input_format,
        _track,
    )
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
        (r.op, r.kernel) for r in explain(signature.step, *signature.examples(1))
    )
    isa = f", {device.kernel_isa}" if device.kernel_isa else ""
    report = {
        "device": f"{device.platform}:{device.index} ({device.kind}{isa})",
        "formats": f"weights {quantize or 'as stored'}, inputs "
        + (model.dtype.name if input_format == _NONE else input_format),
        "kernels": ", ".join(f"{op}={kernel}" for op, kernel in kernels),
        "speed": f"{len(prompt)} prompt tokens, first new one after {times[0] - started:.1f} s; "
        f"{len(times)} new, {_rate(times, started):.1f} tokens/s",
    }
    if key is not None:
        report["seed"] = str(seed)
    print(*(f"{name}: {value}" for name, value in report.items()), sep="\n", file=sys.stderr)


def _keep_compiled_programs() -> None:
    """A second run then starts without compiling. The user's own setting is left alone."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "portakern")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _track(items: list[Any]) -> Iterable[Any]:
    if not sys.stderr.isatty():
        return items
    from rich import console, progress

    return progress.track(items, "Loading", console=console.Console(stderr=True), transient=True)


def _print_as_it_comes(tokenizer: Tokenizer, tokens: Iterator[int]) -> list[float]:
    """Returns the time at which each token came."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    row: list[int] = []
    times, printed = [], 0
    for token in tokens:
        times.append(time.perf_counter())
        row.append(token)
        # A character may span tokens, and is held back until it is whole.
        text = tokenizer.decode(row).rstrip("\N{REPLACEMENT CHARACTER}")
        print(text[printed:], end="", flush=True)
        printed = max(printed, len(text))
    print(tokenizer.decode(row)[printed:], flush=True)
    return times


def _rate(times: list[float], started: float) -> float:
    """The first two tokens each wait for a program to compile, so they count only if alone."""
    timed = times[1:] if len(times) > 2 else [started, *times][-2:]
    return (len(timed) - 1) / (timed[-1] - timed[0])
