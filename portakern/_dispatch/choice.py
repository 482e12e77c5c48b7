"""The rule that picks a call's kernel and its settings."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from portakern._dispatch import registry
from portakern._dispatch.op import Call, Op
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.settings import Settings, as_text, offered
from portakern._dispatch.tuning import race, records
from portakern._dispatch.tuning.findings import Findings, Kernels, TransientError
from portakern._dispatch.tuning.store import Result
from portakern._dispatch.tuning.verification import Standing
from portakern._plugins import Kernel

_CLEAR_WIN = 0.93  # of the default's time. With less of a lead, noise would decide.


class Slower(str):
    """A reason from `supports` that gives way when the kernel is asked for by name."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """The kernel for a call (None for the portable form), and why each other one lost."""

    kernel: Kernel | None
    rejected: dict[str, str]
    failure: str | None = None  # the error to raise, if the kernel that is required cannot run
    settings: Settings = dataclasses.field(default_factory=dict)
    call: Call | None = None
    verification: str | None = None
    times: Mapping[str, float] = dataclasses.field(default_factory=dict)


def choose(
    op: Op,
    call: Call,
    set_options: Collection[str],
    *,
    required: str | None,
    preferred: str | None,
    obstacle: str | None,
    standing: Callable[[Kernel], Standing],
    timings: Callable[[Kernels, Kernels, bool], Findings],
) -> Choice:
    """Picks the kernel for a call. `obstacle` is a reason that rules out every kernel."""
    entered, entrant = race.entrant.get() or (None, None)
    entrant = entrant if entered is op and not required else None
    wanted = required or (entrant.kernel if entrant else preferred)
    here, rejected = _on_platform(op, call)
    able: dict[str, Kernel | None] = {}
    for kernel in here:
        if kernel.name != wanted and (required or wanted == PORTABLE):
            rejected[kernel.name] = f"{wanted} was asked for"
        elif reason := obstacle or _objection(kernel, call, set_options, wanted):
            rejected[kernel.name] = reason
        else:
            if kernel.priority < 0:
                able[PORTABLE] = None
            able[kernel.name] = kernel
            rejected.pop(kernel.name, None)
    able[PORTABLE] = None

    if entrant:
        return _as_entered(entrant, able, call)
    found = timings({PORTABLE: None} | {k.name: k for k in here}, dict(able), wanted in able)
    unfit = [n for n, k in able.items() if k and _has_only_failed_settings(k, call, found.results)]
    results = [result for result in found.results if result.problem or result.kernel not in unfit]
    found = dataclasses.replace(found, results=results)
    times = {r.label: r.seconds for r in results if r.seconds is not None and r.kernel in able}
    while not required or required in able:
        name, reasons = _rank(list(able), wanted, found)
        if (winner := able[name]) is None:
            return Choice(None, rejected | reasons, call=call, times=times)
        # Only now, so that a kernel which would not have run is never verified.
        if (verdict := standing(winner)).problem is None:
            settings = _settings(winner, call, results)
            found.check_runs_here(call.op, Result(name, settings))
            return Choice(winner, rejected | reasons, None, settings, call, verdict.note, times)
        del able[name]
        rejected[name] = verdict.problem
    reason = rejected.get(required, f"no such kernel is installed for {call.op}")
    failure = f"implementation={required!r} cannot run this {call.op} on {call.platform}"
    return Choice(None, rejected, f"{failure}: {reason}.")


def _as_entered(entrant: Result, able: Kernels, call: Call) -> Choice:
    if entrant.kernel not in able:
        raise TransientError  # The race's call was cut down to a size that it declines.
    kernel, timed = able[entrant.kernel], dataclasses.replace(entrant, seconds=0)
    return Choice(kernel, {}, None, _settings(kernel, call, [timed]) if kernel else {}, call)


def _on_platform(op: Op, call: Call) -> tuple[list[Kernel], dict[str, str]]:
    """The platform's kernels by falling priority, and the reason against each of the others."""
    entries = sorted(registry.kernels(op), key=lambda entry: entry[1].priority)
    here, elsewhere = [], {}
    for platform, kernel in reversed(entries):  # The later of equals comes first.
        if call.platform in registry.members(platform):
            here.append(kernel)
        else:
            elsewhere[kernel.name] = f"it runs on {platform}, not {call.platform}"
    return here, elsewhere


def _objection(
    kernel: Kernel, call: Call, set_options: Collection[str], wanted: str | None
) -> str | None:
    if unknown := [name for name in set_options if name not in kernel.options]:
        return f"it does not take {', '.join(unknown)}"
    if kernel.supports is None:
        return None
    reason = kernel.supports(call)
    if reason is not None and not (isinstance(reason, str) and reason):
        raise ValueError(
            f"supports of the {call.op} kernel {kernel.name!r} must return None or a reason, "
            f"got {reason!r}."
        )
    return None if isinstance(reason, Slower) and kernel.name == wanted else reason


def _has_only_failed_settings(kernel: Kernel, call: Call, results: Sequence[Result]) -> bool:
    """Then its times are for settings that this call is not offered, and do not excuse it."""
    failed = {as_text(r.settings) for r in results if r.kernel == kernel.name and r.problem}
    return bool(failed) and failed.issuperset(map(as_text, offered(kernel, call)))


def _rank(able: Sequence[str], wanted: str | None, found: Findings) -> tuple[str, dict[str, str]]:
    """The winner among the kernels that can run, given by priority, and why the others lost."""
    times = {
        result.kernel: _seconds(result) for result in sorted(found.results, key=_seconds)[::-1]
    }
    problems = {r.kernel: r.problem for r in found.results if times[r.kernel] == math.inf}
    problems.pop(PORTABLE, None)  # It is the last resort whatever happened.
    sound = [name for name in able if name not in problems]
    if wanted in able:
        winner, why = str(wanted), "was asked for"
    else:
        winner = _clearly_fastest(sound, times)
        is_fastest = times.get(winner) == min(times.get(name, math.inf) for name in sound)
        why = f"was fastest in {found.origin}" if is_fastest else "has priority"
    reasons = {
        name: f"it failed in {found.origin}: {problems[name]}"
        if name in problems
        else f"{winner} {why}"
        for name in able
        if name not in (winner, PORTABLE)
    }
    return winner, reasons


def _clearly_fastest(names: Sequence[str], times: Mapping[str, float]) -> str:
    """Or else the first. The clock says nothing against one that it never saw."""
    fastest = min(names, key=lambda name: times.get(name, math.inf))
    return fastest if times.get(fastest, 0) < _CLEAR_WIN * times.get(names[0], 0) else names[0]


def _settings(kernel: Kernel, call: Call, results: Sequence[Result]) -> Settings:
    """Only what the kernel offers for this very call, which the file cannot add to."""
    times = {as_text(r.settings): _seconds(r) for r in results if r.kernel == kernel.name}
    offers = {as_text(settings): settings for settings in offered(kernel, call)}
    timed = [text for text in offers if times.get(text, math.inf) < math.inf]
    untried = [text for text in offers if text not in times]
    return offers[_clearly_fastest(timed or untried or list(offers), times)]


def _seconds(result: Result) -> float:
    return math.inf if result.seconds is None else result.seconds


def fingerprint() -> tuple[int, ...]:
    """Changes with the kernels and the tuning, for caches beyond `jax.clear_caches`."""
    return (records.generation(), *map(id, registry.registered()))
