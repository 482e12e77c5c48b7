"""The conformance suite itself: it must catch faulty kernels, and be easy to inherit."""

import dataclasses
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import portakern as pk
from portakern._dispatch import registry
from portakern._dispatch.leaves import is_quantized
from portakern._trials.run import _error, _widened, run_case
from portakern.testing._cases import CASES


def named(op, name, dtype="float32"):
    return next(case for case in CASES[op] if (case.name, case.dtype) == (name, dtype))


def oracle_of(case, **changes):
    return case.oracle(**jax.tree.map(_widened, case.draw().made | changes, is_leaf=is_quantized))


def error_without(case, **changes):
    """The error of a kernel that is perfect, but for ignoring an option."""
    right, wrong = (jax.tree.leaves(oracle_of(case, **c)[0])[0] for c in ({}, changes))
    return _error(wrong.value.astype(case.dtype), right, jnp.dtype(case.dtype))


def test_even_16_bit_tolerances_tell_rounded_inputs_from_float_ones():
    cases = [
        case
        for case in (*CASES["matmul"], *CASES["gated_mlp"])
        if case.arguments["input_format"] and case.dtype != "float32"
    ]
    assert {case.dtype for case in cases} == {"bfloat16", "float16"}
    assert not [c for c in cases if error_without(c, input_format=None) <= c.tolerance]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_option_of_attention_hides_behind_another(dtype):
    defaults = registry._ops["dot_product_attention"].options
    for name in defaults.keys() - {"return_residual", "dropout_key"}:
        # Two cases, since the GPU's kernels take every option but the mods.
        which = "every_mod" if name.endswith("_mod") else "every_option"
        case = named("dot_product_attention", which, dtype)
        assert error_without(case, **{name: defaults[name]}) > case.tolerance, name


@pytest.mark.parametrize(
    "case",
    [
        named("dot_product_attention", "every_option"),
        named("layer_norm", "odd_sizes"),
        named("rms_norm", "odd_sizes"),
        named("rope", "interleaved_part"),
        named("gated_mlp", "gelu"),
        named("ragged_dot", "gradients"),
        named("ungated_mlp", "gelu"),
        named("dense_conv", "three_axes"),
        named("linear_cross_entropy", "every_option"),
        named("hadamard", "odd_sizes"),
        named("group_norm", "odd_sizes"),
        named("batch_norm", "statistics"),
        named("depthwise_conv", "three_axes"),
    ],
    ids=repr,
)
def test_an_oracles_gradient_is_the_slope_of_its_result(case):
    def value(result):
        return getattr(result, "value", result)

    def result(**changes):
        return value(jax.tree.leaves(oracle_of(case, **changes)[0])[0])

    rng, step = np.random.default_rng(0), 1e-6
    cotangent = rng.normal(size=result().shape)
    gradients = oracle_of(case)[1](cotangent)
    for name in case.wrt:
        point = _widened(case.draw().made[name])
        direction = rng.normal(size=point.shape)
        ahead, behind = (result(**{name: point + s * direction}) for s in (step, -step))
        slope = np.vdot(cotangent, ahead - behind) / (2 * step)
        assert np.vdot(value(gradients[name]), direction) == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize(
    "got",
    [
        np.float32([1, 1e-30, -np.inf]),
        np.float32([np.nan, 0, -np.inf]),
        np.float32([1, 0, -1e38]),
        np.float16([1, 0, -np.inf]),
        np.float32([[1, 0, -np.inf]]),
    ],
    ids=["not zero", "nan", "not infinite", "dtype", "shape"],
)
def test_some_errors_are_never_tolerated(got):
    right = np.array([1, 0, -np.inf])
    assert _error(right.astype(np.float32), right, np.dtype("float32")) == 0
    assert _error(got, right, np.dtype("float32")) == np.inf


@pytest.fixture
def vendor(monkeypatch):
    """Registers a kernel for `rms_norm` that lasts for one test, and gives a suite for it."""
    monkeypatch.setattr(registry, "_registered", [])

    def make(name, error=0.0, declines=(), **kernel):
        def forward(x, epsilon):
            return pk.rms_norm(x, epsilon=epsilon, implementation="xla") * (1 + error)

        # Not through `register`, which would clear every compiled program of the other tests.
        entry = pk.Kernel("rms_norm", name=name, forward=forward, options=("epsilon",), **kernel)
        registry._registered.append(("cpu", entry))
        members = {"kernel": name, "device": "cpu:2", "declines": declines}
        return type("VendorTest", (pk.testing.ConformanceTest,), members)

    return make


def failures(suite):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(suite).run(result)
    assert (result.testsRun, result.errors, result.skipped) == (len(CASES["rms_norm"]) + 2, [], [])
    return "".join(text for _, text in result.failures)


def test_a_vendor_inherits_the_cases_of_its_ops(vendor):
    assert not failures(vendor("right", declines=("does not take scale",)))


def test_a_slightly_wrong_kernel_fails_and_so_does_an_unexpected_refusal(vendor):
    report = failures(vendor("wrong", error=2e-5))
    assert "rms_norm_zero_row_and_epsilon_float32: error 2e-05" in report
    assert "rms_norm_odd_sizes_float32 was declined: it does not take scale" in report


def test_a_kernel_that_declines_everything_fails(vendor):
    suite = vendor("idle", declines=(".",), supports=lambda call: "it is idle")
    assert "declined every case of rms_norm" in failures(suite)


def test_a_wrong_backward_fails_on_the_given_device(vendor):
    vendor("backwards", backward=lambda cotangent, saved, x, epsilon: cotangent)
    outcome = run_case(named("rms_norm", "zero_row_and_epsilon"), "backwards", "cpu:2")
    assert (outcome.passed, outcome.where) == (False, "x's gradient")
    assert jax.tree.leaves(outcome.compiled.output_shardings)[0].device_set == {jax.devices()[2]}


def test_a_narrower_suite_drops_the_inherited_cases():
    wide = type("Wide", (pk.testing.ConformanceTest,), {"kernel": "xla", "device": "cpu"})
    names = unittest.defaultTestLoader.getTestCaseNames(type("Narrow", (wide,), {"ops": ["rope"]}))
    assert len(names) == len(CASES["rope"]) + 2


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"kernel": "xla"}, "needs a device"),
        ({"kernel": "nonesuch", "device": "cpu"}, "already registered"),
        ({"kernel": "xla", "device": "cpu", "ops": "rope"}, "some of .*dot_product_attention"),
        ({"kernel": "xla", "device": "cpu", "declines": "odd"}, "sequence of patterns"),
    ],
)
def test_a_suite_that_would_check_nothing_raises(members, message):
    with pytest.raises(ValueError, match=message):
        type("Suite", (pk.testing.ConformanceTest,), members)


def test_an_op_without_the_kernel_is_declined():
    case = dataclasses.replace(named("rope", "linear"), wrt=())
    assert "no kernel named 'cudnn'" in run_case(case, "cudnn", "cpu").declined
