"""Races a call's kernels the first time that its class is lowered for a device that is here."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence

import jax

from portakern._dispatch.op import Call, Op, Site
from portakern._dispatch.settings import offered
from portakern._dispatch.site import batch_invariant
from portakern._dispatch.tuning import findings, kinds, records, verification
from portakern._dispatch.tuning.findings import Findings, Kernels, TransientError
from portakern._dispatch.tuning.race import Race
from portakern._dispatch.tuning.store import Result
from portakern.device import _hooks

VARIABLE = "PORTAKERN_AUTOTUNE"
_ON = ("on", "1", "true", "yes")
_NO_AUTOTUNING = re.compile(
    r"--xla_gpu_(autotune_level=0|(deterministic|exclude_nondeterministic)_ops(=(true|1))?)(\s|$)",
    re.IGNORECASE,
)
_LEAST_WORK = 1 << 19  # Less takes about as long as launching it.
_SECONDS = 1.5


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A call that is being lowered.

    Attributes:
      work: its multiply-adds, or its elements. None if it cannot be raced.
      race: makes up the arguments for it on a device. It raises if it cannot.
    """

    op: Op
    call: Call
    site: Site
    set_options: Sequence[str]
    gradient: bool
    work: Callable[[], int | None]
    race: Callable[[jax.Device], Race]


def is_on(platform: str, device: jax.Device) -> bool:
    if (asked := os.environ.get(VARIABLE, "").strip().lower()) not in ("", *_ON, *verification.OFF):
        raise ValueError(f"{VARIABLE} must be on or off, got {os.environ[VARIABLE]!r}.")
    if records.state().path is None or _NO_AUTOTUNING.search(os.environ.get("XLA_FLAGS", "")):
        return False
    return asked in _ON if asked else not _hooks.is_measured(platform, device)


def timings(lowered: Lowered, installed: Kernels, able: Kernels, is_named: bool) -> Findings:
    """What the clock says of the kernels that are `able` to take the call."""
    call = lowered.call
    if (kind := kinds.of_tuning(lowered.op, call)) is None:
        return Findings()
    tuned = records.fresh(call.platform, call.chip, kind, installed)
    if batch_invariant.value:  # Times differ by the size of the batch, and kernels in their bits.
        return Findings([result for result in tuned if result.problem])
    if (device := findings.device_for(call)) is None or not is_on(call.platform, device):
        records.warn_if_stale(call.platform, call.chip, kind, installed)
        return Findings(tuned)
    timed = {result.kernel for result in tuned}
    raced = {name: k for name, k in able.items() if k is None or k.priority >= 0 or name in timed}
    if is_named or verification.is_waived.get() or len(raced) < 2:
        return Findings(tuned)
    if (work := lowered.work()) is None or work < _LEAST_WORK:
        return Findings(tuned)
    unsized = kinds.of_race(kind, lowered.set_options, raced, lowered.gradient)
    if lowered.site.is_auto_shard:
        # XLA is compiling, on only some of a job's processes. The whole call has been raced.
        wholes = (kinds.sized(unsized, work << 2 * i) for i in range(8))
        found = (findings.known(call, whole, raced) for whole in wholes)
        return next(filter(None, found), Findings(tuned))

    def attempt() -> list[Result]:
        try:
            race = dataclasses.replace(lowered.race(device), seconds=_SECONDS)
            return race.run(candidates)
        except Exception as error:  # No program fails because its race could not run.
            raise TransientError from error

    candidates = [
        Result(name, settings) for name, k in raced.items() if k for settings in offered(k, call)
    ]
    sized = kinds.sized(unsized, work)
    return findings.found(call, sized, raced, "its race", attempt, [sized, kind])
