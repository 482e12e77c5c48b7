"""Runs a spread of an op's conformance cases, where all of them would take too long."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax

from portakern._trials.case import Case
from portakern._trials.run import Outcome, run_case
from portakern.device._detection import platform_of
from portakern.testing._cases import CASES

_WITH_FLOAT64 = ("cpu", "cuda", "rocm")


@dataclasses.dataclass
class Tally:
    """How a kernel did on an op's cases of one dtype. `failures` describes each one that failed."""

    op: str
    kernel: str
    dtype: str
    ran: int = 0
    worst: Outcome | None = None
    declined: list[str] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)


def dtypes_of(op: str, device: jax.Device) -> list[str]:
    dtypes = dict.fromkeys(case.dtype for case in CASES.get(op, ()))
    return [d for d in dtypes if d != "float64" or platform_of(device) in _WITH_FLOAT64]


def check(op: str, kernel: str, dtype: str, device: jax.Device, *, every: bool = False) -> Tally:
    cases = [case for case in CASES.get(op, ()) if case.dtype == dtype]
    # The ops with the most paths have the most cases, and get more of them run.
    enough = len(cases) if every else math.ceil((len(cases) / 2) ** 0.5)
    tally = Tally(op, kernel, dtype)
    for case in _spread(cases):
        if tally.ran == enough:
            break
        try:
            outcome = dataclasses.replace(run_case(case, kernel, device), compiled=None)
        except Exception as error:  # A kernel or its compiler may raise anything.
            tally.failures.append(f"{case}: {describe(error)}")
        else:
            if outcome.declined:
                tally.declined.append(outcome.declined)
                continue
            if not outcome.passed:
                tally.failures.append(repr(outcome))
            tally.worst = max(tally.worst or outcome, outcome, key=_share_of_tolerance)
        tally.ran += 1
    return tally


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _share_of_tolerance(outcome: Outcome) -> float:
    return outcome.error / outcome.case.tolerance


def _spread(cases: Sequence[Case]) -> Iterator[Case]:
    """One with gradients first. Then any number of the next lie evenly over the table."""
    first = next((i for i, case in enumerate(cases) if case.wrt), 0)
    golden = (5**0.5 - 1) / 2
    left = list(cases)
    for step in range(len(cases)):
        yield left.pop(int(step * golden % 1 * len(left)) if step else first)
