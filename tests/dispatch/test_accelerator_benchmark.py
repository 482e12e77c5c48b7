"""benchmarks/accelerator.py, on the CPU at tiny sizes."""

import json
import runpy
from pathlib import Path

import pytest
from device.support import run_python
from dispatch import crashing_worker

import portakern as pk

pytestmark = pytest.mark.thorough
SCRIPT = str(Path(__file__).parents[2] / "benchmarks" / "accelerator.py")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(SCRIPT)


@pytest.mark.parametrize(
    "name",
    [
        "decode attention",
        "padded attention and gradients",
        "int4 matmul, 16 rows",
        "ragged_dot and gradients",
        "loss and gradients",
    ],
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
    assert "(default)" in run_python(SCRIPT, "--tiny", "int4 matmul, 1 row", f"--json={report}")
    (result,) = json.loads(report.read_text()).values()
    assert result["seconds"].keys() - {"PyTorch"} == {"xla", "native", "plain JAX"}


def test_a_model_decodes_or_is_skipped_if_it_does_not_fit(script, monkeypatch):
    result = script["run_workload"]("int4 engine, 1 request", tiny=True)
    assert result["seconds"]["portakern"] > 0
    monkeypatch.setattr(pk.device, "memory_stats", lambda: {"limit": 12 << 30})
    result = script["run_workload"]("bfloat16 engine, 1 request", tiny=False)
    assert (result["skipped"], result["failed"]) == ("its 15 GiB of weights do not fit", False)


def test_a_training_step_has_the_same_loss_in_each_way(script):
    result = script["run_workload"]("training step", tiny=True)
    assert list(result["seconds"]) == ["plain JAX", "accelerated", "accelerated, FP8"]


def test_trouble_costs_only_its_own_workload(script):
    names = ["first", "crash", "second", "wrong", "third"]
    results = dict(script["results_of"](names, True, serve=crashing_worker.serve))
    assert [name for name in names if results[name]["problems"]] == ["crash", "wrong"]
    assert results["crash"]["problems"] == {"the process": "it ended with status 9"}
    first, second, wrong, third = (results[name]["process"] for name in names if name != "crash")
    assert first != second == wrong != third
    ((_, late),) = script["results_of"](["late"], True, seconds=0)
    assert "time was over" in late["problems"]["the process"]


def test_ratios_to_pytorch_to_the_memory_and_between_models(script):
    results = {
        "reading memory": {"seconds": {"plain JAX": 10}, "bytes": 1000},
        "decode attention": {"seconds": {"cuda": 2.5}, "bytes": 200},
        "int4 matmul, 1 row": {"seconds": {"cuda": 2, "PyTorch": 3}},
        "int4 engine, 1 request": {"seconds": {"portakern": 4}},
        "bfloat16 engine, 1 request": {"seconds": {"portakern": 10}},
    }
    assert list(script["ratios"](results)) == [
        "int4 matmul, 1 row: cuda has 1.50 times the speed of PyTorch's int4",
        "int4 engine, 1 request: portakern has 2.50 times the bfloat16 model's speed",
        "decode attention: cuda has 0.80 times the speed of only reading its bytes",
    ]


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
