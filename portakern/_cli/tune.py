"""Check and time each kernel and block size on a device, and store the fastest right ones."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from portakern._cli import selection
from portakern._dispatch import tuned, tuning_file
from portakern._dispatch.settings import as_text
from portakern._dispatch.tuning_file import Result
from portakern._trials.probe import MODELS
from portakern.device._detection import platform_of

_DTYPES = ("float32", "bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--dtype", choices=_DTYPES, help="the activations' (default: float32 on CPU, else bfloat16)"
    )
    parser.add_argument(
        "--model", choices=MODELS, help="whose shapes to time (default: small on CPU, else large)"
    )


def run(arguments: argparse.Namespace) -> int:
    from portakern._tune.measure import Tuner, probes  # Other commands start faster without it.

    device, ops = selection.device(arguments), selection.ops(arguments)
    if (path := tuning_file.location()) is None:
        raise ValueError(f"There is no file to write to. Set {tuning_file.VARIABLE} to a path.")
    tuning_file.check_writable(path)
    platform = platform_of(device)
    dtype = arguments.dtype or ("float32" if platform == "cpu" else "bfloat16")
    model = MODELS[arguments.model or ("small" if platform == "cpu" else "large")]
    print(f"Tuning {selection.describe(device)}, in {dtype}\n", flush=True)

    measurements: tuning_file.Measurements = {}
    tuner, failed = Tuner(device), False
    for probe in probes(ops, model, dtype):
        kind, candidates = tuner.candidates(probe)
        if len(candidates) == 1:
            continue
        print(_title(kind), flush=True)
        try:
            results = tuner.measure(probe, kind, candidates)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print("  skipped for lack of memory; --model small needs less")
            failed = True
            continue
        measurements[as_text(kind)] = results
        failed |= all(result.problem for result in results)
        print(*_lines(results), sep="\n", flush=True)

    if not measurements:
        print(f"Nothing to store: no call was measured that has a choice of kernels on {platform}.")
        return int(failed)
    key = tuning_file.key_for(platform, device.device_kind)
    if backup := tuning_file.update(path, key, measurements):
        print(f"\nThe file was damaged. It is kept as {backup}.")
    tuned.reload()
    print(f"\nStored {len(measurements)} kinds of call in {path}")
    return int(failed)


def _title(kind: Mapping[str, Any]) -> str:
    details = (
        name if value is True else f"{name} {value}"
        for name, value in kind.items()
        if name not in ("op", "dtype")
    )
    return f"{kind['op']}: {', '.join(details)}"


def _lines(results: Sequence[Result]) -> list[str]:
    lines = []
    for result in results:
        name = " ".join([result.kernel, *(f"{k}={v}" for k, v in result.settings.items())])
        if result.seconds is None:
            lines.append(f"  {'FAILED':>12}  {name}: {result.problem}")
        else:
            lines.append(f"  {result.seconds * 1e3:9.3f} ms  {name}")
    return lines
