"""Runs a spread of an op's conformance cases, where all of them would take too long."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

import jax

from portakern._dispatch import registry
from portakern._dispatch.tuning.race import describe
from portakern._trials import table
from portakern._trials.case import Case
from portakern._trials.run import Outcome, depends_on, run_case
from portakern.device._detection import platform_of
from portakern.testing._cases import CASES

_WITH_FLOAT64 = ("cpu", "cuda", "rocm")


@dataclasses.dataclass
class Tally:
    """How a kernel did on an op's cases of one dtype.

    Attributes:
      failures: describes each case that failed.
      unreached: the options that the kernel declares, but that no case which it took depends on.
    """

    op: str
    kernel: str
    dtype: str
    ran: int = 0
    worst: Outcome | None = None
    declined: list[str] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)
    unreached: list[str] = dataclasses.field(default_factory=list)
    _taken: dict[str, bool] = dataclasses.field(default_factory=dict)

    def takes(self, case: Case, device: jax.Device) -> bool:
        """Runs a case and counts it, unless that has been done."""
        if repr(case) not in self._taken:
            self._taken[repr(case)] = taken = self._run(case, device)
            self.ran += taken
        return self._taken[repr(case)]

    def _run(self, case: Case, device: jax.Device) -> bool:
        try:
            outcome = dataclasses.replace(run_case(case, self.kernel, device), compiled=None)
        except Exception as error:  # A kernel or its compiler may raise anything.
            self.failures.append(f"{case}: {describe(error)}")
            return True
        if outcome.declined:
            self.declined.append(outcome.declined)
            return False
        if not outcome.passed:
            self.failures.append(repr(outcome))
        self.worst = max(self.worst or outcome, outcome, key=_share_of_tolerance)
        return True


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
        tally.takes(case, device)
    check_options(tally, device)
    return tally


def check_options(tally: Tally, device: jax.Device) -> None:
    """Runs, for each option that the kernel declares, a case that it cannot pass without it."""
    op, platform = registry.ops()[tally.op], platform_of(device).lower()
    entries = [k for where, k in registry.kernels(op) if platform in registry.members(where)]
    declared = [name for k in entries if k.name == tally.kernel for name in k.options]
    small = table.small_cases(op, tally.dtype)

    def reaches(case: Case) -> Collection[str]:
        if not tally.takes(case, device):
            return ()
        # Nobody has chosen the values of a case that came as plain arguments.
        doubtful = () if case.oracle else case.arguments
        return [n for n in case.shows or () if n not in doubtful or depends_on(case, n, device)]

    unreached = table.cover(small, declared, declared, reaches)
    # A kernel may take none of the table's awkward calls.
    if not tally.ran:
        any(tally.takes(case, device) for case in small if not case.shows)
    tally.unreached = unreached if tally.ran else []


def _share_of_tolerance(outcome: Outcome) -> float:
    return outcome.error / outcome.case.tolerance


def _spread(cases: Sequence[Case]) -> Iterator[Case]:
    """One with gradients first. Then any number of the next lie evenly over the table."""
    first = next((i for i, case in enumerate(cases) if case.wrt), 0)
    golden = (5**0.5 - 1) / 2
    left = list(cases)
    for step in range(len(cases)):
        yield left.pop(int(step * golden % 1 * len(left)) if step else first)
