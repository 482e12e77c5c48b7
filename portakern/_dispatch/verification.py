"""Has a kernel with `verify=True` prove itself, once for each kind of call on a real device."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.metadata
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from portakern._dispatch import sources, tuning_file, verdicts
from portakern._dispatch.leaves import arrays_in, is_quantized
from portakern._dispatch.op import Call
from portakern._dispatch.settings import as_text
from portakern._dispatch.verdicts import Verdict
from portakern._plugins import Kernel
from portakern.device._detection import platforms

VARIABLE = "PORTAKERN_VERIFY"
_OFF = ("off", "0", "false", "no")
# Groups of this many rows or more behave alike: a small case has only one of them.
_LARGEST_GROUP = 512

_waived = contextvars.ContextVar("waived", default=False)
# By the kernel's id. Each entry holds its kernel, so that the id is not used again.
_known: dict[tuple[int, str | None, str], tuple[Kernel, Verdict]] = {}
_warned: set[tuple[int, str]] = set()


@dataclasses.dataclass(frozen=True)
class Standing:
    """`note` is for `explain`. With a `problem`, the kernel may not run."""

    note: str | None = None
    problem: str | None = None


@contextlib.contextmanager
def waived() -> Iterator[None]:
    """For a new function that is lowered in the block in order to check a kernel."""
    token = _waived.set(True)
    try:
        yield
    finally:
        _waived.reset(token)


def standing(
    kernel: Kernel,
    call: Call,
    set_options: Sequence[str],
    prove: Callable[[Kernel, Sequence[str], jax.Device], Verdict],
) -> Standing:
    if not kernel.verify or _waived.get():
        return Standing()
    if os.environ.get(VARIABLE, "").strip().lower() in _OFF:
        return Standing(f"not verified: {VARIABLE} is off")
    if (device := _device(call)) is None:
        return Standing("not verified: the chip is not here")
    tried = 0
    # Calls with different options share the verdict on the plain cases.
    for options in dict.fromkeys(((), tuple(set_options))):
        question = {
            "op": call.op,
            "kernel": kernel.name,
            "platform": call.platform,
            "arrays": list(map(_kind, arrays_in(call.arrays))),
            "options": list(options),
        }
        if (index := (id(kernel), call.chip, as_text(question))) not in _known:
            verdict = _judge(kernel, question, device, functools.partial(prove, kernel, options))
            _known[index] = kernel, verdict
        if problem := (verdict := _known[index][1]).problem:
            return Standing(problem=f"it failed verification on this device: {problem}")
        tried += verdict.tried
    return Standing("verified" if tried else "not verified: it takes no small case")


def _device(call: Call) -> jax.Device | None:
    here = (
        d for name, each in platforms()[0].items() if name.lower() == call.platform for d in each
    )
    return next((device for device in here if device.device_kind == call.chip), None)


def _kind(array: Any) -> str:
    if not is_quantized(array):
        return str(array.dtype)
    parts = {
        name: getattr(array, name) for name in ("scales", "zero_points", "offsets", "outer_scales")
    }
    held = ", ".join(f"{part.dtype} {name}" for name, part in parts.items() if part is not None)
    return f"{array.format} by {min(array.group_size, _LARGEST_GROUP)} with {held}"


def _judge(
    kernel: Kernel,
    question: dict[str, Any],
    device: jax.Device,
    prove: Callable[[jax.Device], Verdict],
) -> Verdict:
    key = question | _versions(kernel, question["platform"], device)
    if (own := verdicts.read(key)) is None:
        # This thread is in the middle of a trace, a mesh's context or a lowering. A new one is not.
        with ThreadPoolExecutor(1) as pool:
            own = pool.submit(prove, device).result()
        verdicts.write(key, own)
    verdict = verdicts.agreed(question, own)
    if verdict.problem and (id(kernel), question["platform"]) not in _warned:
        _warned.add((id(kernel), question["platform"]))
        path, package = verdicts.path_for(key), sources.package_of(kernel.forward)
        whom = "its author" if package == "__main__" else f"the maintainers of {package}"
        warnings.warn(
            f"The {question['op']} kernel {kernel.name!r} failed verification on "
            f"{key['device_kind']}, so the next kernel takes its calls of that kind. "
            f"{verdict.problem}. Please report this to {whom}, with "
            f"the output of `portakern info` and of `portakern check --device "
            f"{question['platform']} --op {question['op']} --kernel {kernel.name}`."
            + (f" To try it again, delete {path}." if path and path.exists() else ""),
            RuntimeWarning,
            stacklevel=2,
        )
    return verdict


def _versions(kernel: Kernel, platform: str, device: jax.Device) -> dict[str, str]:
    """Whatever could change a verdict."""
    try:
        version = importlib.metadata.version(sources.package_of(kernel.forward))
    except importlib.metadata.PackageNotFoundError:
        version = "unknown"
    return dataclasses.asdict(tuning_file.key_for(platform, device.device_kind)) | {
        "jax": jax.__version__,
        "runtime": device.client.platform_version,
        "package": version,
        "sources": sources.digest(kernel),
    }
