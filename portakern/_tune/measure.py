"""Finds a probe's candidates, checks each against the portable form, and times the right ones."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import choice, registry, sources, tuned, use, verification
from portakern._dispatch.explain import decisions
from portakern._dispatch.leaves import is_quantized
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.settings import offered
from portakern._dispatch.tuning_file import Result
from portakern._trials import table
from portakern._trials.probe import Floats, Model, Probe
from portakern._trials.run import describe
from portakern.device._detection import platform_of
from portakern.testing import _spread

_ROUNDS = 5
_TURN_SECONDS = 0.01
# Shares of the largest right value. The first is eight roundings to bfloat16, to which an
# accelerator rounds float32 operands too, and covers a rounded input that falls the other way.
_NARROW_TOLERANCE, _FLOAT32_TOLERANCE = 2**-5, 2**-13


def probes(ops: Sequence[str], model: Model, dtype: str) -> Iterator[Probe]:
    for name in ops:
        yield from table.probes(registry.ops()[name], model, dtype)


class Tuner:
    """Measures probes on one device, and keeps what several of them need."""

    def __init__(self, device: jax.Device) -> None:
        self._device, self._platform = device, platform_of(device)
        self._made = functools.lru_cache(maxsize=12)(self._make)
        self._flaw = functools.cache(self._conformance_failure)

    def candidates(self, probe: Probe) -> tuple[dict[str, Any], list[Result]]:
        """The probe's kind of call, and each kernel that supports it with each of its settings."""
        key = jax.eval_shape(lambda: jax.random.key(0))
        types = tuple(jax.eval_shape(maker, key) for maker in probe.makers)
        kind, found = None, []
        for name in registry.names_on(self._platform, probe.op):
            with use(name), choice.trying(), verification.waived():
                where = self._platform, self._device.device_kind
                chosen = next(decisions(probe.function, types, *where))[1].choice
            assert chosen.call is not None
            kind = tuned.kind_of(registry.ops()[probe.op], chosen.call)
            if name == PORTABLE:
                found.append(Result(name, {}))
            elif chosen.kernel and chosen.kernel.name == name:
                digest, offers = sources.digest(chosen.kernel), offered(chosen.kernel, chosen.call)
                found += [Result(name, each, sources=digest) for each in offers]
        assert kind is not None
        return kind, found

    def measure(
        self, probe: Probe, kind: Mapping[str, Any], candidates: Sequence[Result]
    ) -> list[Result]:
        """The candidates with their times, fastest first, and then those with a problem."""
        args = [self._made(maker, seed) for seed, maker in enumerate(probe.makers)]
        result = jax.eval_shape(probe.function, *args) if probe.trained else None
        cotangent = jax.tree.map(lambda r: self._made(Floats(r.shape, r.dtype.name), -1), result)
        expected = reference(program_of(probe), cotangent, *args)
        is_wide = (self._platform, kind["dtype"]) == ("cpu", "float32")
        tolerance = _FLOAT32_TOLERANCE if is_wide and "input_format" not in kind else None

        right, failed = [], []
        for candidate in candidates:
            problem = self._flaw(probe.op, candidate.kernel, kind["dtype"])
            try:
                if not problem:
                    run = _compiled(probe, candidate, cotangent, args)
                    problem = mismatch(run(), expected, tolerance or _NARROW_TOLERANCE)
            except Exception as error:  # A kernel or its compiler may raise anything.
                problem = describe(error)
            if problem:
                failed.append(dataclasses.replace(candidate, problem=problem))
            else:
                right.append((candidate, run))
        times = seconds_in_turns([run for _, run in right])
        timed = sorted(zip(times, right, strict=True), key=lambda pair: pair[0])
        return [dataclasses.replace(c, seconds=float(f"{t:.4g}")) for t, (c, _) in timed] + failed

    def _make(self, maker: Callable[[jax.Array], Any], seed: int) -> Any:
        with jax.default_device(self._device):
            return jax.jit(maker)(jax.device_put(jax.random.key(seed), self._device))

    def _conformance_failure(self, op: str, kernel: str, dtype: str) -> str | None:
        """One probe stands for many calls, so a kernel must get awkward ones right as well."""
        if kernel == PORTABLE:
            return None
        with choice.trying():
            return next(iter(_spread.check(op, kernel, dtype, self._device).failures), None)


def program_of(probe: Probe) -> Callable[..., Any]:
    """A new function each time, since JAX would otherwise reuse another candidate's lowering."""

    def program(cotangent: Any, *args: Any) -> Any:
        if not probe.trained:
            return probe.function(*args)
        varied, fixed = args[: probe.trained], args[probe.trained :]
        result, pull_back = jax.vjp(lambda *varied: probe.function(*varied, *fixed), *varied)
        return result, pull_back(cotangent)

    return program


def _compiled(
    probe: Probe, candidate: Result, cotangent: Any, args: Sequence[Any]
) -> Callable[[], Any]:
    trial = dataclasses.replace(candidate, seconds=0)
    with use(candidate.kernel), choice.trying(trial), verification.waived():
        program = jax.jit(program_of(probe)).lower(cotangent, *args).compile()
    return functools.partial(program, cotangent, *args)


def reference(function: Callable[..., Any], *args: Any) -> Any:
    """The portable forms' result in full float32."""

    def wide(array: Any) -> Any:
        is_float = not is_quantized(array) and jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(jnp.float32) if is_float else array

    def widened(*args: Any) -> Any:
        return function(*jax.tree.map(wide, args, is_leaf=is_quantized))

    with use(PORTABLE), jax.default_matmul_precision("highest"):
        return jax.block_until_ready(jax.jit(widened)(*args))


@jax.jit
def relative_error(got: Any, expected: Any) -> jax.Array:
    """The largest in any leaf, as a share of its largest right value. NaN counts as infinite."""

    def error(got: jax.Array, expected: jax.Array) -> jax.Array:
        difference = abs(got.astype(jnp.float32) - expected)
        largest = jnp.where(jnp.isnan(difference), jnp.inf, difference).max(initial=0)
        return jnp.where(largest == 0, 0, largest / abs(expected).max(initial=0))

    return jnp.stack(list(map(error, jax.tree.leaves(got), jax.tree.leaves(expected)))).max()


def mismatch(got: Any, expected: Any, tolerance: float = _NARROW_TOLERANCE) -> str | None:
    error = float(relative_error(got, expected))
    return None if error <= tolerance else f"its error is {error:.2g}, above {tolerance:.2g}"


def seconds_in_turns(runs: Sequence[Callable[[], Any]]) -> list[float]:
    """Each one's median time. They take turns, so that a slow spell falls on all of them."""

    def turn(run: Callable[[], Any], calls: int) -> float:
        # Waiting only for the last call keeps the device's queue full, as a model does.
        start = time.perf_counter()
        for _ in range(calls - 1):
            run()
        jax.block_until_ready(run())
        return (time.perf_counter() - start) / calls

    calls = [max(int(_TURN_SECONDS / max(turn(run, 1), 1e-5)), 1) for run in runs]
    rounds = [list(map(turn, runs, calls)) for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
