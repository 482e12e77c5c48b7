"""The rule that picks a call's kernel and its settings."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence

from portakern._dispatch import registry, tuned
from portakern._dispatch.op import Call, Op
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.settings import Settings, as_text, offered
from portakern._dispatch.tuning_file import Result
from portakern._dispatch.verification import Standing
from portakern._plugins import Kernel

_trial = contextvars.ContextVar[Sequence[Result] | None]("trial", default=None)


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


@contextlib.contextmanager
def trying(*results: Result) -> Iterator[None]:
    """A new function that is lowered in the block follows these in place of the tuning file."""
    token = _trial.set(results)
    try:
        yield
    finally:
        _trial.reset(token)


def choose(
    op: Op,
    call: Call,
    set_options: Collection[str],
    *,
    required: str | None,
    preferred: str | None,
    obstacle: str | None,
    standing: Callable[[Kernel], Standing],
) -> Choice:
    """Picks the kernel for a call. `obstacle` is a reason that rules out every kernel."""
    wanted = required or preferred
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

    if (results := _trial.get()) is None:
        results = tuned.results_for(op, call, {PORTABLE: None} | {k.name: k for k in here})
    unfit = [n for n, k in able.items() if k and _has_only_failed_settings(k, call, results)]
    results = [result for result in results if result.problem or result.kernel not in unfit]
    while not required or required in able:
        name, reasons = _rank(list(able), wanted, results)
        if (winner := able[name]) is None:
            return Choice(None, rejected | reasons, call=call)
        # Only now, so that a kernel which would not have run is never tried.
        if (found := standing(winner)).problem is None:
            settings = _settings(winner, call, results)
            return Choice(winner, rejected | reasons, None, settings, call, found.note)
        del able[name]
        rejected[name] = found.problem
    reason = rejected.get(required, f"no such kernel is installed for {call.op}")
    failure = f"implementation={required!r} cannot run this {call.op} on {call.platform}"
    return Choice(None, rejected, f"{failure}: {reason}.")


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


def _rank(
    able: Sequence[str], wanted: str | None, results: Sequence[Result]
) -> tuple[str, dict[str, str]]:
    """The winner among the kernels that can run, given by priority, and why the others lost."""
    times = {result.kernel: _seconds(result) for result in sorted(results, key=_seconds)[::-1]}
    problems = {r.kernel: r.problem for r in results if times[r.kernel] == math.inf}
    problems.pop(PORTABLE, None)  # It is the last resort whatever happened.
    sound = [name for name in able if name not in problems]
    if wanted in able:
        winner, why = str(wanted), "was asked for"
    elif sound[0] not in times:  # Tuning says nothing against a kernel that it never saw.
        winner, why = sound[0], "has priority"
    else:
        winner = min(sound, key=lambda name: times.get(name, math.inf))
        why = "was fastest in `portakern tune`"
    reasons = {
        name: f"it failed in `portakern tune`: {problems[name]}"
        if name in problems
        else f"{winner} {why}"
        for name in able
        if name not in (winner, PORTABLE)
    }
    return winner, reasons


def _settings(kernel: Kernel, call: Call, results: Sequence[Result]) -> Settings:
    """Only what the kernel offers for this very call, which the file cannot add to."""
    times = {as_text(r.settings): _seconds(r) for r in results if r.kernel == kernel.name}

    def rank(settings: Settings) -> tuple[bool, float]:
        """The timed ones, then the untried, then the failed."""
        seconds = times.get(as_text(settings))
        return seconds == math.inf, math.inf if seconds is None else seconds

    return min(offered(kernel, call), key=rank)


def _seconds(result: Result) -> float:
    return math.inf if result.seconds is None else result.seconds
