"""What trying a kernel showed: kept on disk, and agreed among the processes of a job."""

import contextlib
import dataclasses
import hashlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from portakern import _compat
from portakern._dispatch import tuning_file

# How long a process waits for the others' verdicts. One that never makes the call gives none.
_WAIT_SECONDS = 30

_late: set[int] = set()


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`tried` counts the cases that passed. Only a `lasting` verdict is kept for later runs."""

    problem: str | None = None
    tried: int = 0
    lasting: bool = True


def path_for(key: Mapping[str, Any]) -> Path | None:
    """One file for each verdict, so that processes which write at once need no lock."""
    folder = tuning_file.cache_folder()
    return folder and folder / "verified" / f"{_digest(key)}.json"


def read(key: Mapping[str, Any]) -> Verdict | None:
    """None if there is none to be read, which only costs another try."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if path := path_for(key):
            stored = json.loads(path.read_bytes())
            return Verdict(stored["problem"], int(stored["tried"]))
    return None


def write(key: Mapping[str, Any], verdict: Verdict) -> None:
    if verdict.lasting and (path := path_for(key)):
        text = json.dumps({**key, "problem": verdict.problem, "tried": verdict.tried}, indent=1)
        with contextlib.suppress(OSError):  # A home that cannot be written to must not stop a job.
            path.parent.mkdir(parents=True, exist_ok=True)
            tuning_file.replace(path, text + "\n")


def agreed(question: Mapping[str, Any], own: Verdict) -> Verdict:
    """The job's verdict: a failure if any process that answered in time found one.

    The first process to decide does so for all. So they agree even if one is late, and none hangs
    on a call that the others never make.
    """
    store, index, count = _compat.job()
    if count == 1:
        return own
    prefix = f"portakern/verdicts/{_digest(question)}"

    def offer(name: Any, problem: str | None) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is there already.
            store.key_value_set(f"{prefix}/{name}", json.dumps(problem))

    offer(index, own.problem and f"{own.problem} (process {index})")
    problem, deadline = None, time.monotonic() + _WAIT_SECONDS
    for process in range(count):
        wait = 0 if process in _late or own.problem else deadline - time.monotonic()
        try:
            answer = store.blocking_key_value_get(f"{prefix}/{process}", int(max(wait, 0.1) * 1e3))
        except jax.errors.JaxRuntimeError:
            _late.update([process] if wait else [])
            continue
        _late.discard(process)
        if problem := json.loads(answer):
            break
    offer("all", problem or own.problem)
    problem = json.loads(store.blocking_key_value_get(f"{prefix}/all", _WAIT_SECONDS * 1000))
    if own.problem and not problem:
        raise RuntimeError(
            f"The other processes of this job already use the {question['op']} kernel "
            f"{question['kernel']!r}, but it fails on this one: {own.problem}. "
            'Run the job inside pk.use("xla"), or without this machine.'
        )
    return dataclasses.replace(own, problem=own.problem or problem)


def _digest(key: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
