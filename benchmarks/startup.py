"""Seconds to `portakern generate`'s first token with cached programs, and to compile an engine.

    python benchmarks/startup.py [OTHER ...]

Each OTHER is the `portakern` command of another install, such as an earlier release.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping

import timing

_COMPILE = """
import time
import portakern as pk

model = pk.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
with pk.use("xla"):
    engine, start = pk.models.Engine(model, cache_tokens=2048), time.perf_counter()
    engine.precompile()
print(time.perf_counter() - start)
"""


def first_token(
    commands: Mapping[str, str], rounds: int, *options: str
) -> dict[str, timing.Timing]:
    started: list[tuple[subprocess.Popen[bytes], bytes]] = []

    def start(command: str) -> None:
        arguments = [command, "generate", "What is the capital of France?", *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(arguments, env=environment, bufsize=0, **pipes)
        started.append((process, process.stdout.read(1)))

    def finish() -> None:
        process, first = started.pop()
        if b"Paris" not in first + process.communicate()[0]:
            raise RuntimeError(f"{process.args[0]} did not answer.")

    with tempfile.TemporaryDirectory() as programs:
        hub = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        environment = os.environ | {"XDG_CACHE_HOME": programs, "HF_HOME": hub}
        rivals = {name: functools.partial(start, command) for name, command in commands.items()}
        return timing.in_turns(rivals, rounds, settle=finish)


def compiling(commands: Mapping[str, str]) -> dict[str, timing.Timing]:
    """All of an engine's programs on the portable forms, as on a plugin, by each one's Python."""
    environment, times = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, {}
    for name, command in commands.items():
        python = [os.path.join(os.path.dirname(command), "python"), "-P", "-c", _COMPILE]
        times[name] = timing.Timing([float(subprocess.check_output(python, env=environment))])
    return times


def own_command() -> str:
    return str(shutil.which("portakern", path=os.path.dirname(sys.executable)))


if __name__ == "__main__":
    installs = {x: x for x in (own_command(), *sys.argv[1:])}
    compiled = compiling(installs)
    for command, taken in first_token(installs, 5).items():
        print(f"{command}: {taken.median:.2f} s, spread {taken.spread:.0%}")
        print(f"{command}: {compiled[command].median:.1f} s to compile on the portable forms")
