"""Which calls the Mosaic GPU kernels take, and the reasons for the others."""

import subprocess
import sys

import jax
import pytest
from cuda import calls
from cuda.chips import A100, H100, HAS_MOSAIC, lowered_for

import portakern as pk

needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason="the kernels need jax 0.11.2")
ONE_OF_EACH = [calls.MODELS[name] for name in ("decode", "int4_row", "int4_mlp", "experts")]


def reasons(call, chip=H100):
    function, types = call.build(None)
    with pk.use("mosaic_gpu"):
        records = pk.explain(function, types, platform="cuda", chip=chip)
    return {r.rejected["mosaic_gpu"] if r.kernel != "mosaic_gpu" else None for r in records}


def test_loading_and_explaining_import_no_pallas():
    script = """
import sys, jax, portakern as pk
x = jax.ShapeDtypeStruct((1, 64, 2, 64), "bfloat16")
print(pk.explain(pk.dot_product_attention, x, x, x, platform="cuda", chip="NVIDIA H200"))
print([name for name in sys.modules if "pallas" in name and "mosaic" in name])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "mosaic_gpu" in output
    assert output.endswith("[]\n")


@pytest.mark.parametrize("call", ONE_OF_EACH)
def test_takes_a_call_on_hopper_if_jax_is_new_enough(call):
    too_old = f"it needs jax 0.11.2 or later, not {jax.__version__}"
    assert reasons(call) == {None if HAS_MOSAIC else too_old}


@needs_mosaic
@pytest.mark.parametrize(("chip", "sm"), [(A100, 80), ("NVIDIA L40S", 89), ("NVIDIA B200", 100)])
def test_declines_other_chips(chip, sm):
    for call in ONE_OF_EACH:
        assert reasons(call, chip) == {f"it needs a Hopper GPU, not {chip} (sm_{sm})"}


@needs_mosaic
@pytest.mark.parametrize(
    ("call", "why"),
    [
        (calls.attention((1, 8, 8, 1, 1, 64), (), "float32"), "not float32"),
        (calls.attention((1, 8, 8, 1, 1, 257), ()), "heads of at most 256"),
        (calls.attention((1, 8, 8, 1, 1, 64), (), scale=0.0), "positive scale"),
        (calls.attention((1, 8, 8, 1, 1, 64), (), bias=calls.of(8, 8)), "not take bias"),
        (calls.attention((2**18, 1, 1, 1, 1, 1), ()), "2^31 elements"),
        (calls.matmul(1, (64, 64), "int3"), "4 or 8 bits"),
        (calls.matmul(1, (96, 64), "int4", 24), "multiple of 16 rows"),
        (calls.matmul(2**25, (64, 64), "int4"), "2^31 elements"),
        (calls.ragged_dot(8, (2, 8, 8), dtype="float32"), "not float32"),
    ],
)
def test_declines(call, why):
    (reason,) = reasons(call)
    assert why in reason


@needs_mosaic
def test_declines_a_precision_that_it_cannot_follow():
    with jax.default_matmul_precision("F32_F32_F32"):
        assert reasons(ONE_OF_EACH[1]) == {"it multiplies as BF16_BF16_F32, not as F32_F32_F32"}


@pytest.mark.parametrize("chip", [H100, A100])
def test_only_hopper_gets_a_custom_call(chip):
    text = lowered_for(
        chip, *calls.attention((1, 64, 64, 2, 2, 64), (), sinks=calls.of(2)).build(None)
    )
    assert ("custom_call" in text) == ("mosaic_gpu" in text) == (HAS_MOSAIC and chip == H100)
