"""A kernel that starts to decline cases would otherwise pass every test of its values."""

import re

import pytest
from cuda.chips import HAS_MOSAIC
from dispatch import accepted_cases

from portakern._dispatch import registry

PINNED = accepted_cases.pinned()


@pytest.mark.parametrize(
    "op",
    [pytest.param(op, marks=[] if "norm" in op else [pytest.mark.thorough]) for op in PINNED],
)
def test_each_kernel_accepts_the_cases_that_it_did(op):
    wanted = [line if HAS_MOSAIC else re.sub(r" mosaic_gpu\S*", "", line) for line in PINNED[op]]
    advice = f"If that is meant, run tests/dispatch/accepted_cases.py {op}."
    assert accepted_cases.lines_of(op) == wanted, advice


def test_every_op_is_pinned_and_every_kernel_accepts_some_case():
    assert PINNED.keys() == registry.ops().keys()
    for name, op in registry.ops().items():
        accepting = re.findall(
            r" (\w+)", "".join(line.partition("):")[2] + " " for line in PINNED[name])
        )
        assert set(accepting) == {kernel.name for _, kernel in registry.kernels(op)}
