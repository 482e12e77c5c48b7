"""The conformance cases, on the `cuda` kernels' own sources in the emulator."""

import dataclasses
import re
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from cuda import emulator, few_rows
from dispatch.helpers import QUICK as QUICK_COMPILE
from models import steps
from models.checkpoints import loaded, relative_error

import portakern as pk
from portakern._backends.cuda import nvrtc
from portakern._backends.cuda.nvrtc import files
from portakern._dispatch import registry
from portakern._trials.run import run_case
from portakern.testing import _spread
from portakern.testing._cases import CASES

SHARED = {repr(case): case for kernel in nvrtc.KERNELS for case in CASES[kernel.op]}
OWN = {repr(case): case for case in few_rows.CASES}
DECLINES = (
    "it takes bfloat16 and float16( and float32)?, not float(32|64)",
    "it does not take (bias|mask|dropout_rate|segment_ids|transposed|compute_format)",
    "it does not take (score|mask|dropout)_mod",
    "it takes only quantized weights",
    "it takes nf4 only with 16-bit inputs",
    "it takes at most (32 rows|8 queries)",
    "it takes no empty array",
    "it takes a constant scale",
    "it takes a cache of 8 bits or of the query's dtype",
)
PROGRAMS = {
    "dot_product_attention": "decode",
    "paged_attention": "decode",
    "rope_write": "rope_write",
}
PRODUCT = "matmul_2x200x523_int4_by_64_float_input_bfloat16"
ATTENTION = "dot_product_attention_few_queries_causal_offsets_float16"
QUICK = {PRODUCT, ATTENTION, "gated_mlp_int4_float16", "ragged_dot_int4_bfloat16"}


def emulated(name, sources=None):
    """The kernels have no backward. Their settings take turns among the cases."""
    case = dataclasses.replace((SHARED | OWN)[name], wrt=())
    with emulator.emulating(zlib.crc32(name.encode()), sources) as running:
        return run_case(case, emulator.NAME, "cpu", QUICK_COMPILE), running.launched


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK else pytest.mark.thorough) for n in SHARED | OWN],
)
def test_conforms(name):
    outcome, launched = emulated(name)
    if outcome.declined and name not in OWN.keys() | QUICK:
        assert re.match("|".join(DECLINES), outcome.declined), outcome
        return
    assert outcome.passed, outcome
    assert PROGRAMS.get(outcome.case.op, "product") in launched


@pytest.mark.thorough
@pytest.mark.parametrize("op", [kernel.op for kernel in nvrtc.KERNELS])
def test_every_option_is_reached_and_right(op):
    """These are the cases that a GPU must pass before the kernel's first use there."""
    tally = _spread.Tally(op, emulator.NAME, "bfloat16")
    with emulator.emulating():
        _spread.check_options(tally, jax.devices()[0])
    assert tally.ran
    assert (tally.failures, tally.unreached) == ([], [])


def planted(file, right, wrong):
    sources = files.sources()
    assert sources[file].count(right) == 1
    return sources | {file: sources[file].replace(right, wrong)}


def test_catches_a_read_out_of_bounds():
    """The rows that it reads by mistake reach no result."""
    sources = planted("weight.cuh", "min(8 * r + g, rows - 1)", "min(8 * r + g, rows)")
    with pytest.raises(emulator.Fault, match=r"heap-buffer-overflow(.|\n)*READ of size 16"):
        emulated(PRODUCT, sources)


@pytest.mark.parametrize(("name", "file"), [(PRODUCT, "product.cu"), (ATTENTION, "decode.cu")])
def test_catches_a_missing_barrier(name, file):
    with pytest.raises(emulator.Fault, match="depends on the order of the threads"):
        emulated(name, planted(file, "__syncthreads();", ""))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("__syncthreads();", "if (warp) __syncthreads();", "only part of a block"),
        ("if (has_weight) {", "if (lane) {", "only part of a warp"),
        ("if (row < kLiveRows) shares", "shares", "out of bounds"),
        ("[i64{rows.first} * kDepth]", "[i64{rows.first} * kDepth + 1]", "misaligned"),
    ],
)
def test_catches_other_faults(right, wrong, fault):
    with pytest.raises(emulator.Fault, match=fault):
        emulated(PRODUCT, planted("product.cu", right, wrong))


@pytest.mark.thorough
@pytest.mark.parametrize(("family", "dtype"), [("qwen2", "float16"), ("qwen3", "bfloat16")])
def test_a_decoder_gives_the_portable_forms_logits(family, dtype):
    model = loaded(family, quantize="int4", dtype=dtype)
    with pk.use("xla"):
        want = steps.two_steps(model)
    with (
        emulator.emulating() as running,
        mock.patch.object(registry, "is_customised", return_value=False),
        pk.use(emulator.NAME),
    ):
        got = steps.two_steps(model)
    assert running.launched.count("rope_write") == 2 * len(model.layers)
    assert running.launched.count("product") == 2 * (4 * len(model.layers) + 1)
    assert relative_error(got, want.astype(float)) < 8 * jnp.finfo(dtype).eps
