"""Makes the processes of a job act on the same results, so that they compile the same program."""

import contextlib
import dataclasses
import hashlib
import json
import time
from collections.abc import Sequence

import jax

from portakern import _compat
from portakern._dispatch.settings import as_text
from portakern._dispatch.tuning.kinds import Kind
from portakern._dispatch.tuning.store import Result

# How long a process waits for the others' results. One that never makes the call gives none.
_WAIT_SECONDS = 30

_late: set[int] = set()


def agreed(platform: str, kind: Kind, own: Sequence[Result]) -> list[Result]:
    """The times of the first process that has any, with the failures of all that answer in time.

    The first process to decide does so for all. So they agree even if one is late, and none hangs
    on a call that the others never make.
    """
    shared, index, count = _compat.job()
    if count == 1:
        return list(own)
    prefix = f"portakern/{platform}/{hashlib.sha256(as_text(kind).encode()).hexdigest()}"

    def offer(name: object, results: Sequence[Result]) -> None:
        rows = [[r.kernel, dict(r.settings), r.seconds, r.problem] for r in results]
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is there already.
            shared.key_value_set(f"{prefix}/{name}", json.dumps(rows))

    def answer(name: object, seconds: float) -> list[Result]:
        text = shared.blocking_key_value_get(f"{prefix}/{name}", int(max(seconds, 0.1) * 1e3))
        return [Result(*row) for row in json.loads(text)]

    offer(index, own)
    times: list[Result] = []
    failures: list[Result] = []
    deadline = time.monotonic() + _WAIT_SECONDS
    for process in range(count):
        wait = 0 if process in _late else deadline - time.monotonic()
        try:
            results = answer(process, wait)
        except jax.errors.JaxRuntimeError:
            _late.add(process)
            continue
        _late.discard(process)
        times = times or results
        failures += [
            dataclasses.replace(r, problem=f"{r.problem} (process {process})")
            for r in results
            if r.problem
        ]
    offer("all", list({r.candidate: r for r in (*times, *failures[::-1])}.values()))
    return answer("all", _WAIT_SECONDS)
