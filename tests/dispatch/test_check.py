"""`portakern check`."""

import functools
import re

import pytest
from dispatch.commands import command, register, rms_norm

from portakern.testing._cases import CASES

pytestmark = pytest.mark.usefixtures("restored_registry")
check = functools.partial(command, "check", "--op=rms_norm")


def rows(text):
    """The op, kernel, dtype, cases, error, limit and result of each line of the table."""
    return re.findall(r"^(\w+) +(\w+) +(b?float\d+) +(\d+) +(\S+) +(\S+) +(.*)", text, re.M)


def test_a_right_kernel_passes_on_the_named_device():
    status, text = check("--kernel=native", "--device=cpu:3")
    assert status == 0
    assert "Checking cpu:3" in text
    assert {row[2] for row in rows(text)} == {case.dtype for case in CASES["rms_norm"]}
    for op, kernel, _, _, error, limit, result in rows(text):
        assert (op, kernel, result) == ("rms_norm", "native", "ok")
        assert float(error) <= float(limit)
    assert f"{sum(int(row[3]) for row in rows(text))} passed, 0 failed" in text


def only_float32(call):
    return None if call.arrays[0].dtype == "float32" else "only float32"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"forward": functools.partial(rms_norm, factor=1.001)}, "in result 0"),
        ({"backward": lambda cotangent, saved, x, **_: cotangent}, "in x's gradient"),
        ({"forward": lambda x, **_: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_fails_and_its_case_is_named(fields, cause):
    register("faulty", supports=only_float32, **fields)
    status, text = check("--kernel=faulty")
    assert status == 1
    results = {row[2]: row[6] for row in rows(text)}
    assert (results["float32"], results["bfloat16"]) == ("FAILED", "declined: only float32")
    assert re.search(f"faulty: rms_norm_odd_sizes_float32.*{cause}", text)


def test_checking_nothing_is_not_a_pass():
    register("idle", supports=lambda call: "never")
    status, text = check("--kernel=idle")
    assert status == 1
    assert "nothing was checked" in text


@pytest.mark.parametrize(
    ("argument", "status", "message"),
    [
        ("--device=cpu:9", 1, "cpu:3"),
        ("--kernel=cudnn", 1, "must be one of xla, native"),
        ("--op=convolution", 2, "invalid choice"),
    ],
)
def test_a_bad_argument_gets_one_line(argument, status, message):
    got, text = check(argument)
    assert (got, text.count("\n")) == (status, 1)
    assert message in text


@pytest.mark.thorough
def test_all_runs_every_case():
    status, text = check("--kernel=xla", "--all")
    assert status == 0
    assert f"{len(CASES['rms_norm'])} passed" in text


@pytest.mark.thorough
def test_the_native_kernels_of_every_op_pass():
    status, text = command("check", "--kernel=native")
    assert status == 0, text
    assert {row[0] for row in rows(text) if row[6] == "ok"} >= CASES.keys() - {
        "rope",
        "rope_write",
        "residual_matmul",
        "residual_gated_mlp",
        "hadamard",
    }
