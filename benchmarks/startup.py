"""Seconds from starting `portakern generate` to its first token, once its programs are cached.

    python benchmarks/startup.py [OTHER ...]

Each OTHER is the `portakern` command of another install, such as an earlier release.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

import timing


def first_token(
    commands: Mapping[str, str], rounds: int, *options: str
) -> dict[str, timing.Timing]:
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as programs:
        hub = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        environment = os.environ | {"XDG_CACHE_HOME": programs, "HF_HOME": hub}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        for _ in range(1 + rounds):
            for name, command in commands.items():
                arguments = [command, "generate", "What is the capital of France?", *options]
                start = time.perf_counter()
                with subprocess.Popen(arguments, env=environment, **pipes) as process:
                    answer = process.stdout.read(1)
                    seconds[name].append(time.perf_counter() - start)
                    if b"Paris" not in answer + process.stdout.read():
                        raise RuntimeError(f"{command} did not answer.")
    return {name: timing.Timing(times[1:]) for name, times in seconds.items()}


def own_command() -> str:
    return str(shutil.which("portakern", path=os.path.dirname(sys.executable)))


if __name__ == "__main__":
    for command, taken in first_token({x: x for x in (own_command(), *sys.argv[1:])}, 5).items():
        print(f"{command}: {taken.median:.2f} s, spread {taken.spread:.0%}")
