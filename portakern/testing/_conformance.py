"""The test case that a kernel's author inherits."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from absl.testing import parameterized

from portakern._dispatch import registry
from portakern._trials.case import Case
from portakern._trials.run import Outcome, run_case
from portakern.device import resolve
from portakern.testing import _spread
from portakern.testing._cases import CASES


class ConformanceTest(parameterized.TestCase):
    """Checks a kernel's values and gradients against NumPy in float64, with one test a case.

    A subclass runs under pytest, unittest or absltest:

    >>> class NativeTest(pk.testing.ConformanceTest):
    ...     kernel = "native"
    ...     device = "cpu"
    ...     ops = ("matmul",)
    ...     declines = ("groups of a multiple of 16 rows",)

    Attributes:
      kernel: the kernel's name, as `implementation=` takes it.
      device: where to run it; anything that `portakern.device.resolve` takes.
      ops: the ops to check, or their names. None is each op that has a kernel of that name when the
        subclass is defined.
      declines: regular expressions for the reasons that the kernel may give for declining a case.
        A case that is declined for any other reason fails.
    """

    kernel: ClassVar[str]
    device: ClassVar[Any]
    ops: ClassVar[Sequence[Any] | None] = None
    declines: ClassVar[Sequence[str]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls, "kernel"):
            return  # a base for other suites
        if not hasattr(cls, "device"):
            raise ValueError(f"{cls.__name__} needs a device, such as device = 'cpu'.")
        if isinstance(cls.declines, str):
            raise ValueError(f"declines must be a sequence of patterns, got {cls.declines!r}.")
        ops = _ops_with(cls.kernel) if cls.ops is None else cls.ops
        ops = [getattr(op, "name", op) for op in ops]
        if not ops or not set(ops) <= set(CASES):
            raise ValueError(
                f"{cls.__name__}.ops must be a sequence of some of {', '.join(CASES)}, or None if "
                f"a kernel named {cls.kernel!r} is already registered; got {cls.ops!r}."
            )
        # The cases of another package's op are not even loaded, unless this suite has them.
        for op in (op for op in CASES if op in ops or hasattr(cls, f"test_{op}_takes_some_case")):
            cases = CASES[op]
            tests = {f"test_{case}": _test_of(case) for case in cases}
            tests[f"test_{op}_takes_some_case"] = _test_that_one_runs(op)
            tests[f"test_{op}_follows_its_options"] = _test_of_options(op)
            for name, test in tests.items():
                # None hides a test that is inherited from a wider suite.
                if op in ops or hasattr(cls, name):
                    setattr(cls, name, test if op in ops else None)

    def _judge(self, outcome: Outcome) -> None:
        if outcome.declined is None:
            if not outcome.passed:
                self.fail(repr(outcome))
        elif not any(re.search(pattern, outcome.declined) for pattern in self.declines):
            self.fail(f"{outcome}. If that is intended, add the reason to `declines`.")


def _test_of(case: Case) -> Callable[[ConformanceTest], None]:
    def test(self: ConformanceTest) -> None:
        self._judge(run_case(case, self.kernel, self.device))

    return test


def _test_that_one_runs(op: str) -> Callable[[ConformanceTest], None]:
    """Without this, a kernel that declined everything for an expected reason would pass."""

    def test(self: ConformanceTest) -> None:
        if all(run_case(case, self.kernel, self.device).declined for case in CASES[op]):
            self.fail(f"{self.kernel} declined every case of {op}, of {len(CASES[op])}.")

    return test


def _test_of_options(op: str) -> Callable[[ConformanceTest], None]:
    def test(self: ConformanceTest) -> None:
        device = resolve(self.device)
        for dtype in _spread.dtypes_of(op, device):
            _spread.check_options(tally := _spread.Tally(op, self.kernel, dtype), device)
            if tally.failures:
                self.fail("\n".join(tally.failures))

    return test


def _ops_with(kernel: str) -> list[str]:
    def names(op: str) -> list[str]:
        return [registry.PORTABLE, *(k.name for _, k in registry.kernels(registry._ops[op]))]

    return [op for op in CASES if kernel in names(op)]
