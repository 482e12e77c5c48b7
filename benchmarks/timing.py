"""Times rivals in turns, so that a slow spell of the machine falls on all of them."""

import dataclasses
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import jax

import portakern as pk

# The rivals' names.
OURS, ACCELERATED, PORTABLE = "portakern", "accelerated", "portable"
PLAIN, PYTORCH, ONNX = "plain JAX", "PyTorch", "ONNX Runtime"
LLAMA_CPP, FIXED = "llama.cpp", "fixed batches"
NO_PREFIX, NO_SPECULATION = "new prefix", "no guesses"
BARE, FREE = "the bare engine", "no constraint"
_Result = TypeVar("_Result")

# Long enough for the last rival's threads to stop spinning.
_REST_SECONDS = 0.03
_TURN_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / self.median


def in_turns(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    warm_up: bool = True,
    settle: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Seconds a call, after an untimed one. A quick rival makes many calls in a turn.

    `settle` runs after each call, and is not timed.
    """
    for run in rivals.values() if warm_up else ():
        run()
        settle()
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            time.sleep(_REST_SECONDS)
            turn_ends = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < turn_ends:
                run()
                seconds[name].append(time.perf_counter() - start)
                settle()
    return {name: Timing(times) for name, times in seconds.items()}


def in_new_process(function: Callable[..., _Result], *arguments: object) -> _Result:
    """A heap that earlier work had grown would spare some rivals their page faults."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def peak_bytes(run: Callable[[], object]) -> int:
    """How far a warm call raises the process's memory: results, temporaries and native scratch."""
    with pk.device.track_memory("cpu") as usage:
        run()
    return usage.increase


def threads() -> int:
    """As many as XLA's pool uses."""
    return pk.device.DeviceInfo("cpu").core_count or 1


def machine() -> str:
    cpu = pk.device.DeviceInfo("cpu")
    return f"{cpu.kind}, {threads()} threads, {cpu.kernel_isa} kernels, jax {jax.__version__}"
