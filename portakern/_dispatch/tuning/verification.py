"""Has a kernel with `verify=True` prove itself, once for each kind of call on a real device."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.metadata
import os
from collections.abc import Callable, Sequence

import jax

from portakern._dispatch import inside
from portakern._dispatch.op import Call
from portakern._dispatch.tuning import findings, kinds, sources
from portakern._dispatch.tuning.store import Result
from portakern._plugins import Kernel

VARIABLE = "PORTAKERN_VERIFY"
OFF = ("off", "0", "false", "no")

is_waived = contextvars.ContextVar("is_waived", default=False)


@dataclasses.dataclass(frozen=True)
class Standing:
    """`note` is for `explain`. With a `problem`, the kernel may not run."""

    note: str | None = None
    problem: str | None = None


def waived() -> contextlib.AbstractContextManager[None]:
    """No kernel is verified or raced for a new function that is lowered in the block."""
    return inside.holding(is_waived, True)


def standing(
    kernel: Kernel,
    call: Call,
    set_options: Sequence[str],
    prove: Callable[[Kernel, Sequence[str], jax.Device], Sequence[Result]],
) -> Standing:
    if not kernel.verify or is_waived.get():
        return Standing()
    if os.environ.get(VARIABLE, "").strip().lower() in OFF:
        return Standing(f"not verified: {VARIABLE} is off")
    if (device := findings.device_for(call)) is None:
        return Standing("not verified: the chip is not here")
    was_tried = False
    # Calls with different options share the verdict on the plain cases.
    for options in dict.fromkeys(((), tuple(set_options))):
        kind = kinds.of_verification(call, kernel.name, options)
        versions = {"runtime": device.client.platform_version, "package": _version(kernel.forward)}
        attempt = functools.partial(prove, kernel, options, device)
        found = findings.found(
            call, kind, {kernel.name: kernel}, "verification", attempt, [{**kind, **versions}]
        )
        if problem := next((result.problem for result in found.results if result.problem), None):
            return Standing(problem=f"it failed verification on this device: {problem}")
        found.check_runs_here(call.op, Result(kernel.name, {}))
        was_tried |= bool(found.own)
    return Standing("verified" if was_tried else "not verified: it takes no small case")


def _version(function: Callable[..., object]) -> str:
    return _version_of(sources.package_of(function))


@functools.cache
def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
