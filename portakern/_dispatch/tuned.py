"""What `portakern tune` measured for a call. The file is read once, and nothing is timed here."""

import dataclasses
import math
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from portakern._dispatch import sources, tuning_file
from portakern._dispatch.leaves import arrays_in, format_of, is_quantized, leading_dtype
from portakern._dispatch.op import Call, Op
from portakern._dispatch.settings import as_text
from portakern._dispatch.tuning_file import Key, Measurements, Result
from portakern._plugins import Kernel

_ROW_CLASSES = {"1-8": 8, "9-128": 128, "129+": math.inf}


@dataclasses.dataclass
class State:
    """The file as this process sees it. `problem` is why some or all of it is ignored."""

    path: Path | None
    records: dict[Key, Measurements] = dataclasses.field(default_factory=dict)
    problem: str | None = None
    by_chip: dict[tuple[str, str], Measurements] = dataclasses.field(default_factory=dict)


_lock = threading.Lock()
_state: State | None = None
_generation = 0


def kind_of(op: Op, call: Call) -> dict[str, Any] | None:
    """What the calls that share a measurement have in common. None for symbolic sizes."""
    arrays = arrays_in((call.arrays, call.options))
    kind = {"op": call.op, "dtype": leading_dtype(arrays) or format_of(arrays[0])}
    if weights := list(filter(is_quantized, arrays)):
        kind["weight"] = weights[0].format
    kind |= op.kind(call) if op.kind else {}
    if not isinstance(rows := kind.pop("rows", math.prod(arrays[0].shape[:-1])), int):
        return None
    return kind | {"rows": next(name for name, most in _ROW_CLASSES.items() if rows <= most)}


def results_for(op: Op, call: Call, installed: Mapping[str, Kernel | None]) -> Sequence[Result]:
    """`installed` has the op's kernels on the call's platform, and None for the portable form."""
    measured = measurements(call.platform, call.chip)
    if not measured or (kind := kind_of(op, call)) is None:
        return ()
    results = measured.get(as_text(kind), ())
    if gone := [result.kernel for result in results if result.kernel not in installed]:
        _complain(
            state(),
            f"is stale, and is ignored for {call.op}, which no longer has a kernel named "
            f"{gone[0]!r}. Run `portakern tune` again.",
        )
        return ()
    if edited := [r.kernel for r in results if _has_changed(r, installed[r.kernel])]:
        _complain(
            state(),
            f"is stale, and is ignored for the {call.op} kernel {edited[0]!r}, whose sources have "
            "changed. Run `portakern tune` again.",
        )
    return [result for result in results if result.kernel not in edited]


def _has_changed(result: Result, kernel: Kernel | None) -> bool:
    return bool(kernel and result.sources and result.sources != sources.digest(kernel))


def measurements(platform: str, chip: str | None) -> Measurements:
    current = state()
    if chip is None or not any(key.platform == platform for key in current.records):
        return {}
    if (platform, chip) not in current.by_chip:
        ours = tuning_file.key_for(platform, chip)
        current.by_chip[platform, chip] = current.records.get(ours, {})
        device = platform, ours.device_kind
        others = [key for key in current.records if (key.platform, key.device_kind) == device]
        if others and ours not in others:
            _complain(
                current,
                f"is stale, and is ignored for {ours.device_kind}: it was made with portakern "
                f"{others[-1].portakern} and jaxlib {others[-1].jaxlib}, not {ours.portakern} and "
                f"{ours.jaxlib}. Run `portakern tune` again.",
            )
    return current.by_chip[platform, chip]


def state() -> State:
    global _state
    problem = None
    with _lock:
        if (current := _state) is None:
            current = State(tuning_file.location())
            try:
                current.records = tuning_file.read(current.path) if current.path else {}
            except tuning_file.DamagedError as error:
                problem = f"is damaged, and is ignored. {error} Run `portakern tune` again."
            except (OSError, ValueError) as error:
                problem = f"is ignored. {error}"
            _state = current
    if problem:
        _complain(current, problem)
    return current


def reload() -> None:
    """Has the next call read the file again, and choose again."""
    global _state, _generation
    with _lock:
        _state, _generation = None, _generation + 1
    jax.clear_caches()


def generation() -> int:
    """Changes whenever the measurements in force may have."""
    return _generation


def _complain(current: State, problem: str) -> None:
    with _lock:
        if current.problem:
            return
        current.problem = f"The tuning file {current.path} {problem}"
    warnings.warn(current.problem, RuntimeWarning, stacklevel=2)
