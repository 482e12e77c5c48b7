"""Finds a probe's candidates, and races those that pass the conformance cases."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from portakern._dispatch import registry, use
from portakern._dispatch.explain import decisions
from portakern._dispatch.registry import PORTABLE
from portakern._dispatch.settings import offered
from portakern._dispatch.tuning import kinds, sources, verification
from portakern._dispatch.tuning.race import Race, tolerance_for
from portakern._dispatch.tuning.store import Result
from portakern._trials import table
from portakern._trials.probe import Floats, Model, Probe
from portakern.device._detection import platform_of
from portakern.testing import _spread


def probes(ops: Sequence[str], model: Model, dtype: str) -> Iterator[Probe]:
    for name in ops:
        yield from table.probes(registry.ops()[name], model, dtype)


class Tuner:
    """Measures probes on one device, and keeps what several of them need."""

    def __init__(self, device: jax.Device) -> None:
        self._device, self._platform = device, platform_of(device)
        self._made = functools.lru_cache(maxsize=12)(self._make)
        self._flaw = functools.cache(self._conformance_failure)

    def candidates(self, probe: Probe) -> tuple[kinds.Kind, list[Result]]:
        """The probe's kind of call, and each kernel that supports it with each of its settings."""
        key = jax.eval_shape(lambda: jax.random.key(0))
        types = tuple(jax.eval_shape(maker, key) for maker in probe.makers)
        kind, found = None, []
        for name in registry.names_on(self._platform, probe.op):
            with use(name), verification.waived():
                where = self._platform, self._device.device_kind
                chosen = next(decisions(probe.function, types, *where))[1].choice
            assert chosen.call is not None
            kind = kinds.of_tuning(registry.ops()[probe.op], chosen.call)
            if name == PORTABLE:
                found.append(Result(name, {}))
            elif chosen.kernel and chosen.kernel.name == name:
                digest, offers = sources.digest(chosen.kernel), offered(chosen.kernel, chosen.call)
                found += [Result(name, each, sources=digest) for each in offers]
        assert kind is not None
        return kind, found

    def measure(self, probe: Probe, kind: kinds.Kind, candidates: Sequence[Result]) -> list[Result]:
        """The candidates with their times, fastest first, and then those with a problem."""
        args = [self._made(maker, seed) for seed, maker in enumerate(probe.makers)]
        result = jax.eval_shape(probe.function, *args) if probe.trained else None
        cotangent = jax.tree.map(lambda r: self._made(Floats(r.shape, r.dtype.name), -1), result)
        judged = [
            dataclasses.replace(each, problem=self._flaw(probe.op, each.kernel, kind["dtype"]))
            for each in candidates
        ]
        op, tolerance = registry.ops()[probe.op], tolerance_for(self._platform, kind["dtype"], kind)
        race = Race(op, probe.program, (cotangent, *args), self._device, tolerance)
        results = race.run([each for each in judged if not each.problem])
        return results + [each for each in judged if each.problem]

    def _make(self, maker: Callable[[jax.Array], Any], seed: int) -> Any:
        with jax.default_device(self._device):
            return jax.jit(maker)(jax.device_put(jax.random.key(seed), self._device))

    def _conformance_failure(self, op: str, kernel: str, dtype: str) -> str | None:
        """One probe stands for many calls, so a kernel must get awkward ones right as well."""
        if kernel == PORTABLE:
            return None
        return next(iter(_spread.check(op, kernel, dtype, self._device).failures), None)
