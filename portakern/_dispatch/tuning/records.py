"""The store as this process sees it: read once, and added to as kernels are tried."""

import contextlib
import dataclasses
import json
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from portakern._dispatch.settings import as_text
from portakern._dispatch.tuning import sources, store
from portakern._dispatch.tuning.kinds import Kind, is_tuned_ahead
from portakern._dispatch.tuning.store import Key, Measurements, Result
from portakern._plugins import Kernel


@dataclasses.dataclass
class State:
    """`problem` is why some or all of the file is ignored."""

    path: Path | None
    records: dict[Key, Measurements] = dataclasses.field(default_factory=dict)
    problem: str | None = None
    keys: dict[tuple[str, str], Key] = dataclasses.field(default_factory=dict)

    def key_for(self, platform: str, chip: str) -> Key:
        if (platform, chip) not in self.keys:
            self.keys[platform, chip] = store.key_for(platform, chip)
        return self.keys[platform, chip]


_lock = threading.Lock()
_state: State | None = None
_generation = 0


def measurements(platform: str, chip: str | None) -> Measurements:
    current = state()
    if chip is None or not any(key.platform == platform for key in current.records):
        return {}
    return current.records.get(current.key_for(platform, chip), {})


def fresh(
    platform: str, chip: str | None, kind: Kind, installed: Mapping[str, Kernel | None]
) -> list[Result]:
    """The results of those kernels that are still installed, with the sources that they had."""
    stored = measurements(platform, chip).get(as_text(kind), ())
    return [r for r in stored if r.kernel in installed and not _has_changed(r, installed[r.kernel])]


def keep(platform: str, chip: str, kind: Kind, results: Sequence[Result]) -> None:
    """A file that cannot be written costs later processes another try, and nothing more."""
    key, measured = (current := state()).key_for(platform, chip), {as_text(kind): results}
    with _lock:
        current.records = current.records | {key: current.records.get(key, {}) | measured}
    if current.path:
        with contextlib.suppress(OSError, ValueError):
            store.update(current.path, key, measured)


def warn_if_stale(
    platform: str, chip: str | None, kind: Kind, installed: Mapping[str, Kernel | None]
) -> None:
    """For where no race will make up for what `portakern tune` measured in vain."""
    current = state()
    if chip is None or not any(key.platform == platform for key in current.records):
        return
    ours = current.key_for(platform, chip)
    tuned = [
        key
        for key, kinds in current.records.items()
        if (key.platform, key.device_kind) == (platform, ours.device_kind)
        and any(is_tuned_ahead(json.loads(each)) for each in kinds)
    ]
    stored = measurements(platform, chip).get(as_text(kind), ())
    if tuned and ours not in tuned:
        cause = (
            f"{ours.device_kind}: it was made with portakern {tuned[-1].portakern} and jaxlib "
            f"{tuned[-1].jaxlib}, not {ours.portakern} and {ours.jaxlib}"
        )
    elif gone := [r.kernel for r in stored if r.kernel not in installed]:
        cause = f"the {kind['op']} kernel {gone[0]!r}, which is no longer installed"
    elif edited := [r.kernel for r in stored if _has_changed(r, installed[r.kernel])]:
        cause = f"the {kind['op']} kernel {edited[0]!r}, whose sources have changed"
    else:
        return
    _complain(current, f"is stale, and is ignored for {cause}. Run `portakern tune` again.")


def _has_changed(result: Result, kernel: Kernel | None) -> bool:
    return bool(kernel and result.sources and result.sources != sources.digest(kernel))


def state() -> State:
    global _state
    problem = None
    with _lock:
        if (current := _state) is None:
            current = State(store.location())
            try:
                current.records = store.read(current.path) if current.path else {}
            except store.DamagedError as error:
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
    """Changes whenever a call that has chosen its kernel may choose another."""
    return _generation


def _complain(current: State, problem: str) -> None:
    with _lock:
        if current.problem:
            return
        current.problem = f"The tuning file {current.path} {problem}"
    warnings.warn(current.problem, RuntimeWarning, stacklevel=2)
