"""benchmarks/accelerator.py, on the CPU at tiny sizes."""

import json
import runpy
from pathlib import Path

import pytest
from device.support import run_python

import portakern as pk

pytestmark = pytest.mark.thorough
SCRIPT = str(Path(__file__).parents[2] / "benchmarks" / "accelerator.py")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(SCRIPT)


@pytest.mark.parametrize(
    "name", ["decode attention", "ragged_dot and gradients", "loss and gradients"]
)
def test_every_rival_is_right(script, name):
    result = script["run_workload"](name, tiny=True)
    assert result["problems"] == {}
    assert result["seconds"].keys() >= {"xla", "native", "plain JAX"}


@pytest.mark.usefixtures("restored_registry")
def test_a_wrong_kernel_fails_and_is_not_timed(script):
    pk.register("matmul", platform="cpu", name="wrong", forward=lambda x, w: -x @ w)
    result = script["run_workload"]("bfloat16 matmul, 1 row", tiny=True)
    assert result["failed"]
    assert result["problems"].keys() == {"wrong"}
    assert "wrong" not in result["seconds"]


def test_the_command(tmp_path):
    report = tmp_path / "report.json"
    assert "(default)" in run_python(SCRIPT, "--tiny", "int4 matmul, 1", f"--json={report}")
    (result,) = json.loads(report.read_text()).values()
    assert result["seconds"].keys() == {"xla", "native", "plain JAX"}


def test_ratios(script):
    times = {
        "causal attention": {"mosaic_gpu": 4, "jax.nn with cuDNN": 3},
        "bfloat16 matmul, 1 row": {"xla": 9, "PyTorch": 6},
        "int4 matmul, 1 row": {"mosaic_gpu": 2, "plain JAX": 20},
    }
    assert list(script["ratios"]({name: {"seconds": each} for name, each in times.items()})) == [
        "causal attention: mosaic_gpu has 0.75 times cuDNN's speed",
        "int4 matmul, 1 row: mosaic_gpu has 3.00 times the fastest bfloat16 matmul's speed",
    ]
