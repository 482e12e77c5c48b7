"""Check and time each kernel and block size on a device, and store the fastest right ones."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from portakern._cli import selection
from portakern._dispatch.settings import as_text
from portakern._dispatch.tuning import records, store
from portakern._dispatch.tuning.findings import TransientError
from portakern._dispatch.tuning.race import describe, is_out_of_memory
from portakern._dispatch.tuning.store import Result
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
    if (path := store.location()) is None:
        raise ValueError(f"There is no file to write to. Set {store.VARIABLE} to a path.")
    store.check_writable(path)
    platform = platform_of(device)
    dtype = arguments.dtype or ("float32" if platform == "cpu" else "bfloat16")
    model = MODELS[arguments.model or ("small" if platform == "cpu" else "large")]
    print(f"Tuning {selection.describe(device)}, in {dtype}\n", flush=True)

    measurements: store.Measurements = {}
    tuner, failed = Tuner(device), False
    for probe in probes(ops, model, dtype):
        kind, candidates = tuner.candidates(probe)
        if len(candidates) == 1:
            continue
        print(_title(kind), flush=True)
        try:
            results = tuner.measure(probe, kind, candidates)
        except (TransientError, jax.errors.JaxRuntimeError) as error:
            if is_out_of_memory(cause := error.__cause__ or error):
                print("  skipped for lack of memory; --model small needs less")
            else:
                print(f"  skipped: {describe(cause)}")
            failed = True
            continue
        measurements[as_text(kind)] = results
        print(*_lines(results), sep="\n", flush=True)

    if not measurements:
        print(f"Nothing to store: no call was measured that has a choice of kernels on {platform}.")
        return int(failed)
    key = store.key_for(platform, device.device_kind)
    if backup := store.update(path, key, measurements):
        print(f"\nThe file was damaged. It is kept as {backup}.")
    records.reload()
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
        if result.seconds is None:
            lines.append(f"  {'FAILED':>12}  {result.label}: {result.problem}")
        else:
            lines.append(f"  {result.seconds * 1e3:9.3f} ms  {result.label}")
    return lines
