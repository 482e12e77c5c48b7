"""The shared conformance cases, on the Mosaic GPU kernels in the race-detecting interpreter."""

import contextlib
import re

import jax
import pytest
from cuda.cases import EXTRA, SHARED
from cuda.chips import H100, RTX_5090
from cuda.worker import Worker

if jax.__version_info__ < (0, 12):
    pytest.skip("interpreting these kernels needs jax 0.12", allow_module_level=True)

from cuda import interpreter

DECLINES = (
    "it takes bfloat16, not float",
    "it does not take (transposed|compute_format)",
    "it takes a cache of 8 bits or of the query's dtype",
    "it takes only quantized weights",
    "it takes formats of 4 or 8 bits",
    "it takes float weights of the rows' dtype",
)
QUICK = {"matmul_2x200x523_int4_by_64_float_input_bfloat16"}


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker(interpreter.prepare)) as worker:
        yield worker


def programs_of(case):
    """A pattern for each program that must have run."""
    if case.op == "dot_product_attention":
        gradients = ["attention_query_gradient", "attention_key.*", "attention.*_value_gradient"]
        return ["(decode_)?attention", *(gradients if case.wrt else [])]
    if case.op == "paged_attention":
        return ["paged_attention"]
    if "rhs" in case.wrt:
        return ["ragged_dot", "ragged_dot_transposed", "ragged_dot_weight_gradient"]
    return [".*_product"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.thorough) for n in SHARED | EXTRA],
)
@pytest.mark.parametrize("chip", [H100, RTX_5090], ids=["wgmma", "mma"])
def test_conforms(worker, name, chip):
    outcome = worker(interpreter.interpret, name, chip)
    if outcome.declined and name not in EXTRA.keys() | QUICK:
        assert re.match("|".join(DECLINES), outcome.declined), outcome.summary
        return
    assert outcome.passed, outcome.summary
    for pattern in programs_of((SHARED | EXTRA)[name]):
        assert any(re.fullmatch(pattern, program) for program in outcome.programs), outcome.programs


@pytest.mark.thorough
def test_a_race_is_found(worker):
    with pytest.raises(RuntimeError, match=r"(?i)race"):
        worker(
            interpreter.interpret_unfenced,
            "matmul_13x1100x1024_int4_by_1100_float_input_bfloat16",
            H100,
        )
