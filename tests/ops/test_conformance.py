"""The conformance table, on the portable forms and on the native kernels."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

import portakern as pk
from portakern._backends.cpu import library
from portakern.testing._cases import CASES
from portakern.testing._run import run_case

UNEVEN_GROUPS = "it takes groups of a multiple of 32 rows, not 24"


def native_calls(outcome):
    return [
        part.split('"')[0]
        for part in outcome.compiled.as_text().split('custom_call_target="portakern_')[1:]
    ]


class PortableTest(pk.testing.ConformanceTest):
    kernel = "xla"
    device = "cpu"

    def _judge(self, outcome):
        super()._judge(outcome)
        assert not native_calls(outcome)


class NativeTest(pk.testing.ConformanceTest):
    kernel = "native"
    device = "cpu"
    declines = (UNEVEN_GROUPS,)

    def _judge(self, outcome):
        super()._judge(outcome)
        case = outcome.case
        assert bool(outcome.declined) == ("groups_of_24" in case.name)
        if not outcome.declined:
            calls = native_calls(outcome)
            assert calls
            if case.op == "matmul":
                assert len(calls) == 1 + ("x" in case.wrt)
            if case.op == "dot_product_attention" and case.wrt:
                assert "attention_backward" in calls
                assert ("attention_bias_backward" in calls) == ("bias" in case.wrt)


def test_the_native_suite_covers_each_native_op():
    for op in ("dot_product_attention", "matmul", "gated_mlp"):
        assert all(hasattr(NativeTest, f"test_{case}") for case in CASES[op])


def test_no_two_cases_share_a_name():
    names = [repr(case) for cases in CASES.values() for case in cases]
    assert len(names) == len(set(names))


def test_every_other_instruction_set_passes(subtests):
    loaded = library.load()
    assert "baseline" in loaded.usable
    script = Path(__file__).with_name("native_cases.py")
    for name in sorted(set(loaded.usable) - {loaded.instruction_set}):
        with subtests.test(name):
            environment = os.environ | {library.ISA_VARIABLE: name}
            done = subprocess.run(
                [sys.executable, script], env=environment, capture_output=True, text=True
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
    outcome = run_case(case, "xla", "cpu")
    assert outcome.passed, outcome
    if hasattr(NativeTest, f"test_{op}_takes_some_case"):
        assert "not float64" in run_case(case, "native", "cpu").declined
