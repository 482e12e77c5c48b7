"""A kernel that starts to decline cases would otherwise pass every test of its values."""

import json

import pytest
from cuda.chips import HAS_MOSAIC
from dispatch import accepted_cases

from portakern._dispatch import registry

PINNED = json.loads(accepted_cases.FILE.read_text())


@pytest.mark.parametrize(
    "op",
    [pytest.param(op, marks=[] if "norm" in op else [pytest.mark.thorough]) for op in PINNED],
)
def test_each_kernel_accepts_as_many_cases_as_it_did(op):
    too_new = {} if HAS_MOSAIC or "cuda mosaic_gpu" not in PINNED[op] else {"cuda mosaic_gpu": 0}
    found = accepted_cases.counted(op)
    assert found == PINNED[op] | too_new, "If that is meant, run tests/dispatch/accepted_cases.py."


def test_every_op_is_pinned_and_every_kernel_accepts_some_case():
    assert PINNED.keys() == registry.ops().keys()
    assert all(count for counts in PINNED.values() for count in counts.values())
