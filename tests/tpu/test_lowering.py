"""Choosing and lowering the kernels, which needs no TPU and no libtpu."""

import dataclasses
import json
import re
import subprocess
import sys

import jax
import pytest
from tpu import calls
from tpu.calls import F32, MODELS, kernels_in, of

import portakern as pk
from portakern._backends.tpu.chips import NAMES


def mesh_of(kind="TPU v6 lite"):
    chip = jax.sharding.AbstractDevice(kind, num_cores=1, platform="tpu")
    return jax.sharding.AbstractMesh((), (), abstract_device=chip)


def lowered_text(example):
    with jax.sharding.use_abstract_mesh(mesh_of()):
        traced = jax.jit(lambda arrays: example(arrays)).trace(example.arrays)
        return traced.lower(lowering_platforms=("tpu",)).as_text()


def explain(example, chip="TPU v6 lite"):
    return pk.explain(lambda arrays: example(arrays), example.arrays, platform="tpu", chip=chip)


def test_choosing_a_kernel_imports_no_pallas():
    script = """
import sys, jax, portakern as pk
q = jax.ShapeDtypeStruct((1, 128, 2, 64), "bfloat16")
(record,) = pk.explain(pk.dot_product_attention, q, q, q, platform="tpu", chip="TPU7x")
assert record.kernel == "mosaic_tpu", record
assert not [name for name in sys.modules if "pallas" in name]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", MODELS)
def test_every_chip_takes_a_models_calls(name):
    for kind, chip in NAMES.items():
        records = explain(MODELS[name], kind)
        assert {(r.kernel, r.settings["chip"]) for r in records} == {("mosaic_tpu", chip)}


@pytest.mark.parametrize("name", MODELS)
def test_a_models_call_lowers_with_cost_estimates(name):
    text = lowered_text(MODELS[name])
    assert kernels_in(text) == MODELS[name].kernels
    costs = re.findall(r'"cost_estimate": (\{.*?\})', text.replace("\\22", '"').replace("\\0A", ""))
    assert len(costs) == text.count("@tpu_custom_call")
    assert all(cost["flops"] > 0 and cost["bytes_accessed"] > 0 for cost in map(json.loads, costs))


_MATMUL = calls.matmul((4, 256, 128), "int4")


@pytest.mark.parametrize(
    ("example", "reason"),
    [
        (calls.attention((1, 8, 8, 1, 1, 513)), "head sizes up to 512"),
        (calls.attention((1, 8, 8, 1, 1, 8), "float16"), "not float16"),
        (calls.attention((1, 8, 0, 1, 1, 8)), "no empty array"),
        (calls.attention((40_000, 1, 8, 1, 1, 8)), "scalar memory"),
        (calls.attention((1, 1, 1 << 30, 2, 2, 8)), "at most 2**30 keys"),
        (calls.paged((8, 8, 4, 256, 16, 1024), F32, F32, page_size=256), "VMEM"),
        (calls.matmul((4, 256, 128), F32), "leaves float ones to XLA"),
        (calls.matmul((4, 256, 128), "int3"), "formats of 4 and 8 bits"),
        (calls.matmul((4, 256, 128), "int4", group_size=12), "multiple of 8 rows"),
        (dataclasses.replace(_MATMUL, precision="high"), "highest precision, not high"),
        (calls.ragged_dot((64, 40_000, 8, 8)), "scalar memory"),
        (calls.ragged_dot((2, 8, 64, 64), "int4"), "would copy every weight"),
        (calls.loss((4, 8, 16), "float16"), "not float16"),
    ],
)
def test_what_cannot_run_is_declined_with_a_reason(example, reason):
    record = explain(example)[0]
    assert record.kernel == "xla"
    assert reason in record.rejected["mosaic_tpu"]


@pytest.mark.parametrize(("chip", "reason"), [("TPU v4", "not 'TPU v4'"), (None, "unknown chip")])
def test_other_chips_get_the_portable_form(chip, reason):
    (record,) = explain(_MATMUL, chip)
    assert record.kernel == "xla"
    assert reason in record.rejected["mosaic_tpu"]


@pytest.mark.parametrize("rows", ["4", "rows"])
def test_an_exported_module_has_the_kernel_unless_a_size_is_symbolic(rows):
    x = of("bfloat16", *jax.export.symbolic_shape(f"{rows}, 256"))
    with jax.sharding.use_abstract_mesh(mesh_of()):
        export = jax.export.export(jax.jit(pk.matmul), platforms=("tpu", "rocm"))
        text = export(x, _MATMUL.arrays["w"]).mlir_module()
    assert kernels_in(text) == ({"matmul"} if rows == "4" else set())
