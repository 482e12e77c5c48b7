"""Which calls the Mosaic GPU kernels take, and the reasons for the others."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from cuda import calls
from cuda.chips import CARDS, H100, HAS_MMA, HAS_MOSAIC, T4, lowered_for

import portakern as pk

needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason="the kernels need jax 0.11.2")
needs_mma = pytest.mark.skipif(not HAS_MMA, reason="the kernels need jax 0.12.1")
ONE_OF_EACH = [calls.MODELS[name] for name in ("decode", "int4_row", "int4_mlp", "experts")]


def _powers():
    return lambda score, *_: abs(score) ** 0.3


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


@needs_mma
@pytest.mark.parametrize("sm", [80, 89, 90, 100, 120])
@pytest.mark.parametrize(
    "name",
    [
        *("every_option", "dropout", "alibi", "buckets_in_documents"),
        *("paged_prompt", "int8_rows", "int4_batch", "experts"),
    ],
)
def test_it_is_the_default_for_what_no_other_kernel_does_well(name, sm):
    function, types = (calls.MODELS | calls.AWKWARD)[name].build(None)
    records = pk.explain(function, types, platform="cuda", chip=CARDS[sm])
    assert {record.kernel for record in records} == {"mosaic_gpu"}


def test_declines_older_chips():
    for call in ONE_OF_EACH:
        assert reasons(call, T4) == {f"it needs an Ampere or later GPU, not {T4} (sm_75)"}


@needs_mosaic
@pytest.mark.parametrize(
    ("call", "why"),
    [
        (calls.attention((1, 8, 8, 1, 1, 64), (), "float32"), "not float32"),
        (calls.attention((1, 8, 8, 1, 1, 257), ()), "heads of at most 256"),
        (calls.attention((1, 8, 8, 1, 1, 64), (), scale=0.0), "positive scale"),
        (calls.attention((1, 8, 8, 1, 1, 64), (), score_mod=calls.Mod(_powers)), "pow"),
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


@pytest.mark.parametrize(("sm", "is_taken"), [(75, False), (80, HAS_MMA), (90, HAS_MOSAIC)])
def test_lowers_for_a_chip_that_is_absent(sm, is_taken):
    call = calls.attention((1, 64, 64, 2, 2, 64), (), sinks=calls.of(2), bias=calls.of(64, 64))
    text = lowered_for(CARDS[sm], *call.build(None))
    assert ("custom_call" in text) == ("mosaic_gpu" in text) == is_taken


@needs_mma
def test_a_warpgroups_sums_lie_as_mma_takes_its_left_factor():
    """So `as_left_factor` moves nothing between threads or registers."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def places(layout):
        """For each element, its warp and lane, and then its place among that thread's values."""
        tiled = layout.tiling.tile_shape((64, 64))
        every = np.array([layout.tiling.tile_indices(index) for index in np.ndindex(64, 64)]).T
        threads = [d for d in (*layout.warp_dims, *layout.lane_dims) if isinstance(d, int)]
        own = [d for d in range(-len(tiled), 0) if d not in threads]
        return [np.ravel_multi_index(every[ds], [tiled[d] for d in ds]) for ds in (threads, own)]

    left = plgpu.Layout.MMA_LHS(jax.numpy.bfloat16).to_mgpu()
    np.testing.assert_array_equal(places(plgpu.Layout.WGMMA.to_mgpu()), places(left))
