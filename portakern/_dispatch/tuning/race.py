"""Checks the candidates for a call against its portable form, and times those that are right."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import inside
from portakern._dispatch.op import Op
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.tuning.findings import TransientError
from portakern._dispatch.tuning.store import Result
from portakern.device import get_memory_info

Run = Callable[[], Any]
_ROUNDS, _TURN_SECONDS = 5, 0.01
# Shares of the largest right value. The first is eight roundings to bfloat16, to which an
# accelerator rounds float32 operands too, and covers a rounded input that falls the other way.
NARROW_TOLERANCE, _FLOAT32_TOLERANCE = 2**-5, 2**-13

# The op whose calls must take one candidate, in a new function that is being lowered.
entrant = contextvars.ContextVar[tuple[Op, Result] | None]("entrant", default=None)


def tolerance_for(platform: str, dtype: str | None, options: Collection[str]) -> float:
    rounds = "input_format" in options or "compute_format" in options
    is_wide = (platform, dtype) == ("cpu", "float32") and not rounds
    return _FLOAT32_TOLERANCE if is_wide else NARROW_TOLERANCE


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """A program's own checks must not fail a kernel, on values that the program never gave."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


@dataclasses.dataclass(frozen=True)
class Race:
    """`program(*arguments)` calls `op`, and gives its results and its gradients, as a pair.

    Attributes:
      tolerance: of the results. A gradient gets the narrow one, since it may jump at a kink.
      context: what the programs are compiled and run in.
      seconds: how long it should take, compiling included. Each kernel runs even so.
    """

    op: Op
    program: Callable[..., tuple[Any, Any]]
    arguments: Sequence[Any]
    device: jax.Device
    tolerance: float = NARROW_TOLERANCE
    context: Callable[[], contextlib.AbstractContextManager[None]] = unchecked
    seconds: float = math.inf

    def run(self, candidates: Sequence[Result]) -> list[Result]:
        """Those that were tried, with their times, fastest first, and then those with a problem."""
        with self.context():
            return self._run(candidates, time.perf_counter() + self.seconds)

    def _run(self, candidates: Sequence[Result], deadline: float) -> list[Result]:
        reference = Result(PORTABLE, {})
        try:
            runs = [(reference, self._compiled(reference))]
            expected = jax.device_get(runs[0][1]())
        except Exception as error:  # An op's function, or its compiler, may raise anything.
            raise TransientError from error
        failed, slowest = [], 0.0
        firsts = {candidate.kernel: candidate for candidate in reversed(candidates)}
        for candidate in sorted(candidates, key=lambda each: each is not firsts[each.kernel]):
            start = time.perf_counter()
            # Other settings are tried while that leaves time to time them.
            has_run = any(candidate.kernel == done.kernel for done, _ in runs)
            if candidate.kernel == PORTABLE or (has_run and start + 2 * slowest > deadline):
                continue
            try:
                run = self._compiled(candidate)
                problem = self._mismatch(jax.device_get(run()), expected)
            except Exception as error:  # So may a kernel.
                if isinstance(error, TransientError) or is_out_of_memory(error):
                    raise TransientError from error
                problem = describe(error)
            if problem:
                failed.append(dataclasses.replace(candidate, problem=problem))
            else:
                runs.append((candidate, run))
            slowest = max(slowest, time.perf_counter() - start)
        times = seconds_in_turns([run for _, run in runs], deadline)
        timed = sorted(zip(times, runs, strict=True), key=lambda pair: pair[0])
        return [dataclasses.replace(c, seconds=float(f"{t:.4g}")) for t, (c, _) in timed] + failed

    def _compiled(self, candidate: Result) -> Run:
        with inside.holding(entrant, (self.op, candidate)):
            # A new function, since JAX would reuse another candidate's lowering.
            lowered = jax.jit(lambda *arguments: self.program(*arguments)).lower(*self.arguments)
        compiled, free = lowered.compile(), get_memory_info(self.device)[0]
        if free is not None and _temporary_bytes(compiled) > free / 2:
            raise MemoryError(f"{candidate.kernel} needs over half of the free memory.")
        return functools.partial(compiled, *self.arguments)

    def _mismatch(self, got: tuple[Any, Any], expected: tuple[Any, Any]) -> str | None:
        return mismatch(got[0], expected[0], self.tolerance) or mismatch(got[1], expected[1])


def _temporary_bytes(compiled: jax.stages.Compiled) -> int:
    try:
        return int(getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0))
    except jax.errors.JaxRuntimeError:  # A plugin need not count them.
        return 0


def is_out_of_memory(error: BaseException | None) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def mismatch(got: Any, expected: Any, tolerance: float = NARROW_TOLERANCE) -> str | None:
    """An error is a share of the largest right value. What is not finite there is passed over."""
    pairs = list(zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True))
    # Beside floats, integers say where an extreme lies, which rounding may move.
    floats = [pair for pair in pairs if jnp.issubdtype(pair[1].dtype, jnp.inexact)]
    error = max((_error(*pair) for pair in floats or pairs), default=0)
    return None if error <= tolerance else f"its error is {error:.2g}, above {tolerance:.2g}"


def _error(got: Any, expected: Any) -> float:
    dtype = np.complex64 if np.iscomplexobj(expected) else np.float32
    got, expected = np.asarray(got, dtype), np.asarray(expected, dtype)
    counted = np.isfinite(expected)
    with np.errstate(all="ignore"):
        difference = np.max(abs(got - expected), where=counted, initial=0)
        error = difference and difference / np.max(abs(expected), where=counted, initial=0)
    return math.inf if np.isnan(error) else float(error)


def seconds_in_turns(runs: Sequence[Run], deadline: float = math.inf) -> list[float]:
    """Each one's median time. They take turns, so that a slow spell falls on all of them."""

    def turn(run: Run, calls: int) -> float:
        # Waiting only for the last call keeps the device's queue full, as a model does.
        start = time.perf_counter()
        for _ in range(calls - 1):
            run()
        jax.block_until_ready(run())
        return (time.perf_counter() - start) / calls

    rounds = [[turn(run, 1) for run in runs]]
    calls = [max(int(_TURN_SECONDS / max(seconds, 1e-5)), 1) for seconds in rounds[0]]
    cost = sum(count * seconds for count, seconds in zip(calls, rounds[0], strict=True))
    # Short rounds are always worth their time, however long the compiling took.
    deadline = max(deadline, time.perf_counter() + 4 * _ROUNDS * _TURN_SECONDS)
    while len(rounds) <= _ROUNDS and time.perf_counter() + cost < deadline:
        rounds.append(list(map(turn, runs, calls)))
    return [statistics.median(times[1:] or times) for times in zip(*rounds, strict=True)]
