"""The conformance table, on the portable forms and on the native kernels."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
from dispatch.helpers import QUICK, native_calls

from portakern._backends import cpu
from portakern._backends.cpu import library
from portakern._dispatch import registry
from portakern._ops.conv.cases import case as conv_case
from portakern._trials.run import run_case
from portakern.testing._cases import CASES

NATIVE_OPS = {kernel.op for kernel in cpu.load().kernels}


def cases(ops, stride):
    """The usual run has one in `stride` of each op's cases. CI runs the rest."""
    return [
        pytest.param(case, id=repr(case), marks=[pytest.mark.thorough] if i % stride else [])
        for op in CASES
        if op in ops
        for i, case in enumerate(CASES[op])
    ]


@pytest.mark.parametrize("case", cases(CASES, stride=5))
def test_portable(case):
    outcome = run_case(case, "xla", "cpu", QUICK)
    assert outcome.passed, outcome
    assert not native_calls(outcome.compiled.as_text())


@pytest.mark.parametrize("case", cases(NATIVE_OPS, stride=1))
def test_native(case):
    outcome = run_case(case, "native", "cpu", QUICK)
    if "groups_of_24" in case.name:
        assert outcome.declined == "it takes groups of a multiple of 16 rows, not 24"
        return
    if case.arguments.get("compute_format") == "fp8":
        assert outcome.declined == "it has no fp8 products"
        return
    assert outcome.passed, outcome
    calls = native_calls(outcome.compiled.as_text())
    assert calls or "no_rows" in case.name  # XLA drops a call whose results are empty.
    if case.op == "matmul" and case.name.startswith(("no_rows_in", "no_inputs_in")):
        assert len(calls) == 1
    elif case.op == "matmul":
        is_rounded = case.arguments.get("compute_format") is not None
        has_native_weight_gradient = "w" in case.wrt and (case.dtype != "float16" or is_rounded)
        has_native_weight_gradient &= "wide_weight" not in case.name
        has_native_weight_gradient &= not case.arguments.get("input_format")
        assert len(calls) == 1 + ("x" in case.wrt) + has_native_weight_gradient
    if case.op == "dot_product_attention" and case.wrt:
        assert "portakern_attention_backward" in calls
    if case.op == "gated_delta_rule":
        assert "portakern_delta_rule_backward" in calls
    if case.op.endswith("_scan") and case.wrt:
        assert f"portakern_{case.op}_backward" in calls
    if case.op in ("dense_conv", "depthwise_conv"):
        assert len(set(calls)) == 3
    if case.op in ("dense_layer", "ungated_mlp"):
        assert len(set(calls)) == {"dense_layer": 3, "ungated_mlp": 5}[case.op]
    if case.op.endswith("_norm") and case.wrt:
        assert any(call.endswith("_norm_backward") for call in calls)


def test_the_native_convolution_keeps_long_sums_accurate():
    """It is not in the table, since the portable form is XLA's own, whose sums drift."""
    outcome = run_case(conv_case("long_sums", (3, 50_000, 2), (2,), 2), "native", "cpu", QUICK)
    assert outcome.passed, outcome
    assert "portakern_conv_weight_gradient" in native_calls(outcome.compiled.as_text())


def test_every_op_has_cases():
    assert set(CASES) == set(registry._ops)


def test_no_two_cases_share_a_name():
    names = [repr(case) for cases in CASES.values() for case in cases]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.thorough)])
def test_every_other_instruction_set_passes(stride, subtests):
    loaded = library.load()
    assert "baseline" in loaded.usable
    for name in sorted(set(loaded.usable) - {loaded.instruction_set}):
        with subtests.test(name):
            done = subprocess.run(
                [sys.executable, "-m", "ops.native_cases", str(stride)],
                cwd=Path(__file__).parents[1],
                env=os.environ | {library.ISA_VARIABLE: name},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            assert done.stdout.startswith(f"{name} passed")


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("dot_product_attention", "few_queries_segments_sinks_and_cap"),
        ("dot_product_attention", "few_queries_window_and_traced_scale"),
        ("rms_norm", "odd_sizes"),
        ("layer_norm", "odd_sizes"),
        ("rope", "float_positions"),
        ("matmul", "gradients"),
        ("matmul", "straight_through"),
        ("gated_mlp", "gelu_exact"),
        ("ragged_dot", "gradients"),
        ("linear_cross_entropy", "every_option"),
        ("group_norm", "odd_sizes"),
        ("hadamard", "odd_sizes"),
        ("depthwise_conv", "three_axes"),
        ("gated_delta_rule", "repeated_keys"),
        ("linear_scan", "many_strips"),
        ("selective_scan", "growing"),
    ],
)
def test_float64_is_computed_in_float64(op, name):
    case = next(case for case in CASES[op] if case.name == name)
    case = dataclasses.replace(
        case,
        dtype="float64",
        result_dtypes=(None,) * len(case.result_dtypes),
        condition=100 if op == "gated_mlp" else 1,  # its oracle takes a finite difference
    )
    if "scale" in case.wrt and op == "dot_product_attention":
        case = dataclasses.replace(case, wrt=("query", "key", "value"))  # that scale is float32
    outcome = run_case(case, "xla", "cpu", QUICK)
    assert outcome.passed, outcome
    if op in NATIVE_OPS:
        assert "not float64" in run_case(case, "native", "cpu").declined
