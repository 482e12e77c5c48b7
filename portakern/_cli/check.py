"""Check each kernel's values and gradients on a device against the op's own cases."""

import argparse
import collections
from typing import TYPE_CHECKING

import jax

from portakern._cli import selection
from portakern._dispatch import registry
from portakern.device._detection import platform_of

if TYPE_CHECKING:
    from portakern.testing._spread import Tally

_ROW = "{:<22} {:<12} {:<9} {:>5} {:>8} {:>8}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--kernel", action="append", metavar="NAME", help="only this kernel; may be repeated"
    )
    parser.add_argument("--all", action="store_true", help="run every case, not a spread of them")


def run(arguments: argparse.Namespace) -> int:
    from portakern.testing import _spread  # The other commands start faster without it.

    device, ops = selection.device(arguments), selection.ops(arguments)
    pairs = _pairs(device, ops, arguments.kernel)
    print(f"Checking {selection.describe(device)}\n")
    print(_ROW.format("op", "kernel", "dtype", "cases", "error", "limit", "result"), flush=True)
    ran, failures, notes = 0, [], []
    for op, kernel in pairs:
        if not (dtypes := _spread.dtypes_of(op, device)):
            notes.append(f"{op} has no cases, so {kernel} was not checked. Give pk.op some.")
        for dtype in dtypes:
            tally = _spread.check(op, kernel, dtype, device, every=arguments.all)
            print(_row(tally), flush=True)
            ran += tally.ran
            failures += [f"{kernel}: {failure}" for failure in tally.failures]
            if tally.unreached:
                names = ", ".join(tally.unreached)
                notes.append(f"{kernel}: no case of {op} in {dtype} reached {names}")
    if not ran:
        raise ValueError(" ".join([*notes, "No case was taken, so nothing was checked."]))
    print("", *notes, *failures, f"{ran - len(failures)} passed, {len(failures)} failed", sep="\n")
    return int(bool(failures))


def _pairs(device: jax.Device, ops: list[str], only: list[str] | None) -> list[tuple[str, str]]:
    platform = platform_of(device)
    pairs = [(op, kernel) for op in ops for kernel in registry.names_on(platform, op)]
    known = dict.fromkeys(kernel for _, kernel in pairs)
    if unknown := [name for name in only or () if name not in known]:
        raise ValueError(
            f"--kernel must be one of {', '.join(known)} for these ops on {platform}, "
            f"got {unknown[0]!r}."
        )
    return [(op, kernel) for op, kernel in pairs if not only or kernel in only]


def _row(tally: "Tally") -> str:
    error = limit = "-"
    if tally.worst:
        error, limit = f"{tally.worst.error:.1e}", f"{tally.worst.case.tolerance:.1e}"
    result = "FAILED" if tally.failures else "ok"
    if not tally.ran:
        result = f"declined: {collections.Counter(tally.declined).most_common(1)[0][0]}"
    return _ROW.format(tally.op, tally.kernel, tally.dtype, tally.ran, error, limit, result)
