"""Tries kernels once: what verification and a race have in common."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from portakern._dispatch.op import Call
from portakern._dispatch.settings import as_text
from portakern._dispatch.tuning import job, records, sources
from portakern._dispatch.tuning.kinds import Kind
from portakern._dispatch.tuning.store import Result
from portakern._plugins import Kernel
from portakern.device._detection import platforms

Kernels = Mapping[str, Kernel | None]  # None is the portable form


class TransientError(Exception):
    """A try that says nothing lasting of a kernel. `results` hold for this process alone."""

    def __init__(self, *results: Result) -> None:
        self.results = results


@dataclasses.dataclass(frozen=True)
class Findings:
    """`results` are the job's, and `own` this process's."""

    results: Sequence[Result] = ()
    own: Sequence[Result] = ()
    origin: str = "`portakern tune`"

    def check_runs_here(self, op: str, chosen: Result) -> None:
        failed = {r.candidate for r in self.results if r.problem}
        for result in self.own:
            if result.problem and result.candidate == chosen.candidate not in failed:
                raise RuntimeError(
                    f"The other processes of this job already use the {op} kernel "
                    f"{result.kernel!r}, but it fails on this one: {result.problem}. "
                    'Run the job inside pk.use("xla"), or without this machine.'
                )


# Each entry holds its kernels, so that their ids are not used again.
_known: dict[tuple[object, ...], tuple[Kernels, Findings]] = {}
_warned: set[tuple[int, str]] = set()


def device_for(call: Call) -> jax.Device | None:
    """None if the chip is not here."""
    here = (
        d for name, each in platforms()[0].items() if name.lower() == call.platform for d in each
    )
    return next((device for device in here if device.device_kind == call.chip), None)


def known(call: Call, kind: Kind, kernels: Kernels) -> Findings | None:
    return _known.get(_index(call, kind, kernels), (kernels, None))[1]


def found(
    call: Call,
    kind: Kind,
    kernels: Kernels,
    origin: str,
    attempt: Callable[[], Sequence[Result]],
    stored_as: Sequence[Kind],
) -> Findings:
    """What the store has under any of `stored_as`, or else what `attempt` gives, under the first.

    The others are `portakern tune`'s. `kind` names the question to the job's other processes, whose
    stores may differ.
    """
    if (before := known(call, kind, kernels)) is not None:
        return before
    for stored in stored_as:
        own = records.fresh(call.platform, call.chip, stored, kernels)
        if {result.kernel for result in own} == kernels.keys():
            origin = origin if stored is stored_as[0] else Findings.origin
            break
    else:
        own = _attempted(call, stored_as[0], kernels, attempt)
    findings = Findings(job.agreed(call.platform, kind, own), own, origin)
    for name, kernel in kernels.items():
        problems = [result.problem for result in findings.results if result.kernel == name]
        if kernel and problems and all(problems):
            _warn(call, kernel, f"{origin} on {call.chip}", str(problems[0]))
    return _known.setdefault(_index(call, kind, kernels), (kernels, findings))[1]


def _index(call: Call, kind: Kind, kernels: Kernels) -> tuple[object, ...]:
    return records.generation(), call.platform, call.chip, as_text(kind), *map(id, kernels.values())


def _attempted(
    call: Call, kind: Kind, kernels: Kernels, attempt: Callable[[], Sequence[Result]]
) -> list[Result]:
    try:
        # This thread is in the middle of a trace, a mesh's context or a lowering. A new one is not.
        with ThreadPoolExecutor(1) as pool:
            results = pool.submit(attempt).result()
    except TransientError as error:
        return list(error.results)
    results = [signed(result, kernels[result.kernel]) for result in results]
    records.keep(call.platform, str(call.chip), kind, results)
    return results


def signed(result: Result, kernel: Kernel | None) -> Result:
    return dataclasses.replace(result, sources=sources.digest(kernel) if kernel else None)


def _warn(call: Call, kernel: Kernel, where: str, problem: str) -> None:
    if (id(kernel), call.platform) in _warned:
        return
    _warned.add((id(kernel), call.platform))
    package, path = sources.package_of(kernel.forward), records.state().path
    whom = "its author" if package == "__main__" else f"the maintainers of {package}"
    warnings.warn(
        f"The {call.op} kernel {kernel.name!r} failed {where}, so the next kernel takes its calls "
        f"of that kind. {problem}. Please report this to {whom}, with the output of "
        f"`portakern info` and of `portakern check --device {call.platform} --op {call.op} "
        f"--kernel {kernel.name}`."
        + (f" To try it again, delete {path}." if path and path.exists() else ""),
        RuntimeWarning,
        stacklevel=2,
    )
