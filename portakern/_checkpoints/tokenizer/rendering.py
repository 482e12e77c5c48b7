"""Runs chat templates in another process, which can be held to limits and stopped.

Jinja's sandbox keeps a template from Python's objects, but one short expression can still take any
time or memory, inside a single call that nothing in this process could interrupt.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from portakern._checkpoints import optional_import
from portakern._checkpoints.source import one_line

# Each limit is the first figure, and the second for each character of the messages and variables.
_SECONDS = 1.0, 1e-6
_BYTES = 512 << 20, 64
_CHARACTERS = 1_000_000, 4


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, request: Any) -> dict[str, str] | None:
        """The answer, or None if the process has ended."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            process, answer = self._process, b""
            assert process
            assert process.stdin
            assert process.stdout
            try:
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
                answer = process.stdout.readline()
            finally:
                if (
                    not answer
                ):  # After an interrupt, its late answer must not meet the next request.
                    self.stop()
        return json.loads(answer) if answer else None

    def stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process as process:
                process.kill()
        self._process = None

    def _start(self) -> None:
        self.stop()
        optional_import("jinja2")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", Path(__file__).with_name("rendering_process.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # out of the reach of Ctrl-C
        )


# By process, since a forked one must not share its parent's pipes.
_workers: dict[int, _Worker] = {}
atexit.register(lambda: _workers.get(os.getpid(), _Worker()).stop())


def render(template: str, variables: dict[str, Any]) -> str:
    size = len(json.dumps(variables, ensure_ascii=False))
    seconds, memory, length = (base + each * size for base, each in (_SECONDS, _BYTES, _CHARACTERS))
    limits = {"seconds": seconds, "memory": memory, "length": length}
    worker = _workers.setdefault(os.getpid(), _Worker())
    answer = worker.ask({"template": template, "variables": variables, **limits})
    if answer is None:
        answer = {"error": f"it passed the limit on its work, {seconds:.2g} s of processor time."}
    if "error" in answer:
        raise ValueError(f"The model's chat template failed: {one_line(answer['error'])}")
    return answer["text"]
