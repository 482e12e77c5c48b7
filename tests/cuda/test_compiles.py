"""Every program compiles for every chip from Ampere on, within its shared memory.

On one chip of each product, so does every setting that a race may try. So does a whole decoder.
"""

import contextlib
import dataclasses
import re

import pytest
from cuda import calls, compiler
from cuda.calls import AWKWARD, MODELS
from cuda.worker import Worker

pytestmark = pytest.mark.compiles


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker(compiler.prepare)) as worker:
        yield worker


ONE_OF_EACH = ("causal", "alibi", "paged_prompt", "decode", "int4_batch", "experts")


def compiled(worker, call, sm, most=None):
    results = worker.on(sm)(compiler.compile_candidates, call, sm, most)
    spills, report = results[0]
    assert set(spills) == call.programs, report
    return results


@pytest.mark.parametrize(
    ("name", "sm", "settings"),
    [
        *((name, sm, None) for sm in (86, 90) for name in MODELS),
        *((name, sm, 1) for sm in (80, 89, 100, 120) for name in ONE_OF_EACH),
    ],
)
def test_model_shapes_spill_no_register(worker, name, sm, settings):
    for spills, report in compiled(worker, MODELS[name], sm, settings):
        assert not any(spills.values()), report
        assert "serialized" not in report  # ptxas's warning that no two wgmmas overlap


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize(("sm", "settings"), [(86, 1), (90, None)])
def test_awkward_shapes(worker, name, sm, settings):
    compiled(worker, AWKWARD[name], sm, settings)


def varied(call, wrt=(), x64=False, **arguments):
    return dataclasses.replace(call, arguments=call.arguments | arguments, wrt=wrt, x64=x64)


def cublas_products(text):
    found = re.findall(r'= \((\w+)\[.*custom_call_target="__cublas\$lt\$matmul(\$f8)?"', text)
    return ["".join(parts) for parts in found]


def by_channel(format, input_format):
    return varied(calls.matmul(256, (4096, 14336), format, "channel"), input_format=input_format)


_PROMPT = calls.matmul(256, (4096, 14336), "int4")


@pytest.mark.parametrize(
    ("call", "products"),
    [
        (_PROMPT, ["bf16"] * 4),
        (varied(_PROMPT, ("x",), x=calls.of(256, 4096, dtype="float16")), ["f32"] * 8),
        (by_channel("int8", "int8"), ["s32"] * 4),
        (by_channel("fp8", "fp8"), ["f32$f8"] * 4),
        (calls.gated_mlp(256, 4096, 14336, "nf4"), ["bf16"] * 12),
        (varied(calls.ragged_dot(8192, (128, 2048, 768), "int4"), x64=True), ["bf16"]),
    ],
)
def test_many_rows_reach_cublas_with_about_one_slab_in_memory(worker, call, products):
    text, temporaries = worker.on(90)(compiler.compile_on_cublas, call)
    assert cublas_products(text) == products
    assert temporaries < 56 << 20  # half of one weight in 16 bits


@pytest.mark.parametrize(
    ("sm", "compute_format", "product"),
    [(90, "fp8", "f32$f8"), (90, "int8", "s32"), (80, "int8", "s32")],
)
def test_training_has_three_8_bit_products_for_each_weight(worker, sm, compute_format, product):
    text = worker.on(sm)(compiler.compile_training, sm, compute_format)
    found = cublas_products(text)
    assert [each for each in found if each != "f32"] == [product] * 6
    widths = re.findall(r'= \(f32\[([\d,]+)\].*custom_call_target="__cublas\$lt\$matmul"', text)
    assert all("64" in shape.split(",") for shape in widths)  # the rotations of int8
    assert " dot(" not in text


def launches(thunks):
    """Each is a line of the one command buffer, which XLA records as a CUDA graph."""
    outer, *inner = filter(str.strip, thunks.splitlines())
    assert "kCommandBuffer" in outer, thunks
    assert all(re.match(r" +\d+: k(CustomCall|CustomKernel|Kernel) ", line) for line in inner), (
        thunks
    )
    return len(inner)


@pytest.mark.parametrize(
    ("sm", "settings", "expected"),
    [
        (80, {}, 7),
        (90, {}, 7),
        (90, {"family": "qwen3", "batch": 4}, 7),
        (80, {"family": "qwen2", "dtype": "float16"}, 8),
    ],
)
def test_an_int4_decoders_layer_is_a_few_launches_in_one_graph(worker, sm, settings, expected):
    two, three = (launches(worker.on(sm)(compiler.compile_step, sm, n, settings)) for n in (2, 3))
    assert three - two == expected <= 10
