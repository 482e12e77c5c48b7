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
from portakern._cli import model_options, requests
from portakern._cli.program_cache import keep_compiled_programs
from portakern._dispatch.registry import PORTABLE
from portakern._ops.decoding import MAIN_PARTS
from portakern.device import DeviceInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="the user's message")
    source.add_argument("--input", metavar="FILE", help="requests as JSON Lines; - is stdin")
    model_options.add_arguments(parser)
    add("--adapter", help="a LoRA adapter of PEFT's, as a folder or a hub name; it is not merged")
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


def run(arguments: argparse.Namespace) -> int:
    # Here, because Flax is slow to import and the other commands do without it.
    from portakern.models import _adapters
    from portakern.models._engine.sampling_params import SamplingParams
    from portakern.models.extend import DecoderSettings

    started = time.perf_counter()
    keep_compiled_programs()
    device = DeviceInfo(arguments.device)

    # All that can be refused is checked before the weights are read.
    model_options.check(arguments)
    if arguments.max_tokens < 1:
        raise ValueError(f"--max-tokens must be at least 1, got {arguments.max_tokens}.")
    if arguments.cache_format and arguments.input is None:
        raise ValueError("--cache-format applies only to the requests of --input.")
    seed = int.from_bytes(os.urandom(3)) if arguments.seed is None else arguments.seed
    with jax.default_device(device.jax_device):
        key = jax.random.key(seed % 2**32) if arguments.temperature else None
    sampling = {name: getattr(arguments, name) for name in requests.SAMPLING} | {"key": key}
    SamplingParams.checked(**sampling)
    location = locate(arguments.model, adapter=arguments.adapter)
    with contextlib.ExitStack() as files:
        config = _adapters.open_adapted(location, files)[0].settings
    if not isinstance(config, DecoderSettings) or config.needs_features:
        raise ValueError(f"{arguments.model} is not a model that continues text.")
    tokenizer = read_tokenizer(*location.tokenizer())

    if arguments.input is None:
        prompt = _checked_prompt(arguments, tokenizer, config)
        model, formats = model_options.load(arguments, device, arguments.adapter)
        report = _answer(model, tokenizer, prompt, arguments.max_tokens, sampling, started)
        report, status = {"formats": formats} | report, 0
    else:
        # After an error it stays open, since closing would wait for the thread that reads it.
        file = requests.open_text(arguments.input)
        model, formats = model_options.load(arguments, device, arguments.adapter)
        status = requests.answer(file, model, tokenizer, arguments, seed)
        file.close()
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


def _answer(
    model: Any,
    tokenizer: Tokenizer,
    prompt: list[int],
    max_tokens: int,
    sampling: dict[str, Any],
    started: float,
) -> dict[str, str]:
    """Prints the answer, and returns lines for the report."""
    from portakern.models._generate import engine_for, in_step, steps_at_once

    count = min(max_tokens, model.context_length - len(prompt))
    stops = *model.stop_tokens, *tokenizer._end_tokens
    engine, _ = engine_for(model, [prompt], None, count, stops, None, None, sampling)
    steps = in_step(engine, 1, steps_at_once(model, 1))
    times = _print_as_it_comes(tokenizer, (int(step[0]) for step in steps))

    kernels = dict.fromkeys(
        (MAIN_PARTS.get(record.op, record.op), record.kernel)
        for record in engine._explained()
        if record.op not in MAIN_PARTS or record.kernel != PORTABLE  # or else its parts follow
    )
    return {
        "kernels": ", ".join(f"{op}={kernel}" for op, kernel in kernels),
        "speed": f"{len(prompt)} prompt tokens, first new one after {times[0] - started:.1f} s; "
        f"{len(times)} new, {_rate(times, started):.1f} tokens/s",
    }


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
