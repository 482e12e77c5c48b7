"""Answer a prompt, or a file of requests, with a pretrained model."""

import argparse
import contextlib
import io
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax

from portakern._checkpoints.peft import locate
from portakern._checkpoints.source import printable
from portakern._checkpoints.tokenizer import Tokenizer, read_tokenizer
from portakern._cli import progress, requests
from portakern._cli.program_cache import keep_compiled_programs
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
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="the user's message")
    source.add_argument("--input", metavar="FILE", help="requests as JSON Lines; - is stdin")
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a hub name, a folder or a .gguf file (default: %(default)s)",
    )
    add("--adapter", help="a LoRA adapter of PEFT's, as a folder or a hub name; it is not merged")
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
    add("--min-p", type=float, help="sample among tokens with this share of the top probability")
    add(
        "--repetition-penalty",
        type=float,
        help="above 1, it discourages repeats (default: the model's)",
    )
    add("--seed", type=int, help="for sampling (default: a new one, which is reported)")
    add(
        "--cache-tokens",
        type=int,
        default=8192,
        help="with --input, the tokens that all running requests share (default: %(default)s)",
    )
    add("--cache-format", choices=["int8", "fp8"], help="with --input, keep the cache in 8 bits")


def run(arguments: argparse.Namespace) -> int:
    # Here, because Flax is slow to import and the other commands do without it.
    from portakern.models import _adapters, _sampling
    from portakern.models.extend import DecoderSettings

    started = time.perf_counter()
    keep_compiled_programs()
    device = DeviceInfo(arguments.device)
    quantize = (
        None if arguments.quantize == _NONE else lookup(arguments.quantize, "--quantize").name
    )

    # All that can be refused is checked before the weights are read.
    for name in ("max_tokens", "cache_tokens"):
        if (count := getattr(arguments, name)) < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be at least 1, got {count}.")
    if arguments.cache_format and arguments.input is None:
        raise ValueError("--cache-format applies only to the requests of --input.")
    seed = int.from_bytes(os.urandom(3)) if arguments.seed is None else arguments.seed
    with jax.default_device(device.jax_device):
        key = jax.random.key(seed % 2**32) if arguments.temperature else None
    sampling = {name: getattr(arguments, name) for name in requests.SAMPLING} | {"key": key}
    _sampling.checked_sampling(**{k: x for k, x in sampling.items() if k != "repetition_penalty"})
    _sampling.checked_penalty(arguments.repetition_penalty)
    location = locate(arguments.model, adapter=arguments.adapter)
    with contextlib.ExitStack() as files:
        config = _adapters.open_adapted(location, files)[0].settings
    if not isinstance(config, DecoderSettings) or config.needs_features:
        raise ValueError(f"{arguments.model} is not a model that continues text.")
    tokenizer = read_tokenizer(*location.tokenizer())

    if arguments.input is None:
        prompt = _checked_prompt(arguments, tokenizer, config)
        model, formats = _load(arguments, device, quantize)
        report = _answer(model, tokenizer, prompt, arguments.max_tokens, sampling, started)
        report, status = {"formats": formats} | report, 0
    else:
        with requests.open_text(arguments.input) as file:
            model, formats = _load(arguments, device, quantize)
            status = requests.answer(file, model, tokenizer, arguments, seed)
        report = {"formats": formats}
    isa = f", {device.kernel_isa}" if device.kernel_isa else ""
    report = {"device": f"{device.platform}:{device.index} ({device.kind}{isa})"} | report
    if key is not None or arguments.input is not None:
        report["seed"] = str(seed)
    print(*(f"{name}: {value}" for name, value in report.items()), sep="\n", file=sys.stderr)
    return status


def _checked_prompt(arguments: argparse.Namespace, tokenizer: Tokenizer, config: Any) -> list[int]:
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
    return prompt


def _load(arguments: argparse.Namespace, device: DeviceInfo, quantize: Any) -> tuple[Any, str]:
    from portakern.models._load import load_with_progress

    model = load_with_progress(
        arguments.model,
        device,
        None,
        quantize,
        None,
        lambda items: progress.track(items, "Loading"),
        adapter=arguments.adapter,
    )
    return model, _choose_input_formats(model, arguments.input_format, device.platform)


def _answer(
    model: Any,
    tokenizer: Tokenizer,
    prompt: list[int],
    max_tokens: int,
    sampling: dict[str, Any],
    started: float,
) -> dict[str, str]:
    """Prints the answer, and returns lines for the report."""
    from portakern.models import _session, stream

    steps = stream(
        model,
        [prompt],
        max_new_tokens=min(max_tokens, model.context_length - len(prompt)),
        stop_tokens=(*model.stop_tokens, *tokenizer._end_tokens),
        **sampling,
    )
    times = _print_as_it_comes(tokenizer, (int(jax.device_get(step)[0]) for step in steps))

    signature = _session.signature_of(model, batch=1, positions=len(prompt))
    kernels = dict.fromkeys(
        (MAIN_PARTS.get(record.op, record.op), record.kernel)
        for record in explain(signature.step, *signature.examples(1))
        if record.op not in MAIN_PARTS or record.kernel != PORTABLE  # or else its parts follow
    )
    return {
        "kernels": ", ".join(f"{op}={kernel}" for op, kernel in kernels),
        "speed": f"{len(prompt)} prompt tokens, first new one after {times[0] - started:.1f} s; "
        f"{len(times)} new, {_rate(times, started):.1f} tokens/s",
    }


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
