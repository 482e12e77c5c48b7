"""The cases and the probes that an op brings."""

import functools
from collections.abc import Callable, Collection, Iterable

from portakern._dispatch import Op
from portakern._trials import examples
from portakern._trials.case import Case
from portakern._trials.probe import Model, Probe


def cases(op: Op) -> list[Case]:
    """Its conformance cases."""
    return [case for case in _all_cases(op) if case.shows is None]


def small_cases(op: Op, dtype: str) -> list[Case]:
    return [case for case in _all_cases(op) if case.shows is not None and case.dtype == dtype]


def probes(op: Op, model: Model, dtype: str) -> list[Probe]:
    given = list(op.probes(model, dtype) if op.probes else op.cases())
    if given and all(isinstance(each, Probe) for each in given):
        return [probe for probe in given if probe.op == op.name]
    return list(examples.as_probes(op, given, dtype))


def cover(
    candidates: Iterable[Case],
    wanted: Collection[str],
    declared: Collection[str],
    reaches: Callable[[Case], Collection[str]],
) -> list[str]:
    """Tries each case that would show something new of a `wanted` option. Returns those missed.

    `reaches` runs a case, and returns those of its `shows` that it did show.
    """
    shown: set[str] = set()
    for case in candidates:
        new = {option_of(entry) for entry in set(case.shows or ()) - shown}
        if new & set(wanted) and all(option_of(entry) in declared for entry in case.shows or ()):
            shown.update(reaches(case))
    return [name for name in wanted if name not in map(option_of, shown)]


def option_of(entry: str) -> str:
    return entry.partition("=")[0]


@functools.cache
def _all_cases(op: Op) -> list[Case]:
    given = list(op.cases())
    if given and all(isinstance(each, Case) for each in given):
        return [case for case in given if case.op == op.name]
    return list(examples.as_cases(op, given))
