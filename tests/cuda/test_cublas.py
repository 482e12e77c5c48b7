"""The routes for many rows: their values on the CPU, and the programs that they give a GPU."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cuda import calls
from cuda.chips import A100, H100, HAS_MMA, HAS_MOSAIC, lowered_for
from cuda.on_cpu import on_cpu, outcome_of

import portakern as pk
from portakern._ops.gated_mlp import cases as gated_mlp
from portakern._ops.matmul import cases as matmul
from portakern._ops.ragged_dot import cases as ragged_dot
from portakern._trials.case import edited, normal
from portakern._trials.weights import Quantized, off_ties
from portakern.testing._cases import CASES

T4, L4 = "Tesla T4", "NVIDIA L4"
SLAB = 8192  # so that most of the cases have several
UP = (4096, 14336)


def is_taken(case):
    made = case.draw().made
    weights = [made[name] for name in ("w", "rhs", "gate", "up", "down") if name in made]
    sizes = [*weights[0].shape, *made.get("x", made.get("lhs")).shape]
    return all(isinstance(w, pk.QuantizedArray) for w in weights) and 0 not in sizes


def shared_cases():
    cases = [case for op in ("matmul", "gated_mlp", "ragged_dot") for case in CASES[op]]
    return [
        pytest.param(case, id=repr(case), marks=[pytest.mark.thorough] if i % 40 else [])
        for i, case in enumerate(cases)
    ]


@pytest.mark.parametrize("case", shared_cases())
def test_conformance(case):
    outcome = outcome_of(case, "cublas", H100, slab=1 << 18)
    assert outcome.passed if is_taken(case) else outcome.declined, outcome


def product(name, kind, inputs, dtype, **more):
    case = matmul.case(name, (2, 20, 100, 150), kind, inputs, gradients=True, **more)
    return dataclasses.replace(case, dtype=dtype)


def whole(format, **more):
    return Quantized(format, 4096, **more)


EIGHT_BIT = [
    product("int8", whole("int8"), "int8", "bfloat16"),
    product("zero_points", whole("int4", shift="zero_points", outer=True), "int8", "float32"),
    product("offsets", whole("int3", shift="offsets", scales="uint8"), "int8", "float16"),
    product("int1", whole("int1"), "int8", "float32"),
    product("e4m3", whole("fp8_e4m3"), "fp8", "bfloat16"),
    product("e5m2", whole("fp8_e5m2"), "fp8", "float16"),
    product("fp6", whole("fp6_e3m2"), "fp8", "float16"),
    product("int5", whole("int5", shift="zero_points"), "fp8", "float16"),
    product(
        "nan_and_zero_rows",
        whole("int8"),
        "int8",
        "float32",
        x=edited(edited(off_ties(2, 20, 100, input_format="int8"), (0, 1, 40), np.nan), (1, 2), 0),
    ),
    gated_mlp.case("int8", (37, 64, 100, 33), (whole("int8"), whole("int4"), "int4"), "int8"),
    ragged_dot.case("int8", (90, 70, 45), (1, 0, 50, 37), whole("int8", shift="offsets"), "int8"),
]


@pytest.mark.parametrize("case", EIGHT_BIT, ids=repr)
def test_eight_bit_products(case):
    def program(arrays):
        return case.function(**made | arrays, implementation="cublas")

    made = case.draw().made
    arrays = {name: value for name, value in made.items() if not isinstance(value, str)}
    operand = "i8" if made["input_format"] == "int8" else "f8E4M3FN"
    assert dots(lowered_for(H100, program, arrays))[0][0].endswith(f"x{operand}")
    outcome = outcome_of(case, "cublas", H100, slab=SLAB)
    assert outcome.passed, outcome


def scaled(kind, factor, *shape):
    def make(draw):
        w = kind.maker(*shape)(draw)
        return dataclasses.replace(w, scales=w.scales * np.float32(factor))

    return make


_WIDE = Quantized("int4", scales="float32", shift="zero_points")
SLABS = [
    product("slabs", Quantized("nvfp4", 16), None, "bfloat16"),
    product("groups_of_24", Quantized("int3", 24, shift="offsets"), "int8", "float16"),
    # No weight here is a normal float16, though every result is.
    dataclasses.replace(
        product(
            "tiny",
            _WIDE,
            None,
            "float16",
            w=scaled(_WIDE, 2**-20, 100, 150),
            x=normal(40, 100, std=2**12),
        ),
        wrt=(),
    ),
    dataclasses.replace(
        product(
            "huge",
            _WIDE,
            None,
            "float16",
            w=scaled(_WIDE, 2**22, 100, 150),
            x=normal(40, 100, std=2**-12),
        ),
        wrt=(),
    ),
    *gated_mlp.case(
        "large_hidden_values",
        (33, 64, 150, 19),
        ("int4", "int4", _WIDE),
        x=normal(33, 64, std=300),
        down=scaled(_WIDE, 1e-3, 150, 19),
        gradients=True,
    ).in_dtypes(["float16"]),
    *gated_mlp.case("slabs", (33, 64, 150, 19), ("nf4",) * 3, gradients=True).in_dtypes(
        ["bfloat16"]
    ),
    # Several slabs of one expert, and then several experts in a slab.
    *ragged_dot.case("slabs", (200, 100, 150), (130, 0, 61), "int4").in_dtypes(["float16"]),
    ragged_dot.case(
        "nan_past_the_last_group",
        (99, 32, 40),
        (0, 70, 3, 0, 0, 0, 1, 16, 0, 2, 0, 0),
        "int4",
        lhs=edited(normal(99, 32), np.s_[92:], np.nan),
    ),
]


@pytest.mark.parametrize("case", SLABS, ids=repr)
def test_expanded_products(case):
    outcome = outcome_of(case, "cublas", T4, slab=SLAB)
    assert outcome.passed, outcome


def test_a_scale_that_is_not_finite_spoils_only_its_own_column():
    w = pk.quantize(np.ones((64, 16), np.float32), "int8")
    w = dataclasses.replace(w, scales=w.scales.at[0, 1, 3].set(jnp.nan))
    with on_cpu("cublas", T4) as name:
        out = pk.matmul(np.ones((40, 64), np.float16), w, implementation=name)
    np.testing.assert_allclose(out[7], np.where(np.arange(16) == 3, np.nan, 64), rtol=0.01)


def dots(text):
    """The types of each product's operands and result."""
    return re.findall(r"dot_general .*: \(tensor<(\w+)>, tensor<(\w+)>\) -> tensor<(\w+)>", text)


def lowered_product(chip, dtype, format, group_size=None, input_format=None):
    w = calls.weight((256, 128), format, group_size)()
    x = calls.of(640, 256, dtype=dtype)
    return lowered_for(chip, lambda x, w: pk.matmul(x, w, input_format=input_format), x, w)


@pytest.mark.parametrize(
    ("arguments", "types"),
    [
        ((T4, "float16", "int4"), "f16 f16 f32"),
        ((A100, "bfloat16", "nf4"), "bf16 bf16 bf16"),
        ((T4, "float16", "int8", "channel", "int8"), "i8 i8 i32"),
        ((A100, "bfloat16", "int4", "tensor", "int8"), "i8 i8 i32"),
        ((A100, "bfloat16", "int8", 128, "int8"), "bf16 bf16 bf16"),
        ((A100, "bfloat16", "fp8", "channel", "int8"), "bf16 bf16 bf16"),
        ((A100, "bfloat16", "fp8", "channel", "fp8"), "bf16 bf16 bf16"),
        ((L4, "bfloat16", "fp8", "channel", "fp8"), "f8E4M3FN f8E4M3FN f32"),
        ((H100, "float16", "fp8_e5m2", "tensor", "fp8"), "f8E4M3FN f8E5M2 f32"),
        ((H100, "bfloat16", "int8", "channel", "fp8"), "bf16 bf16 bf16"),
        ((H100, "bfloat16", "nf4", "channel", "fp8"), "bf16 bf16 bf16"),
        ((H100, "float32", "fp8", "channel", "fp8"), "f32 f32 f32"),
        (("NVIDIA Graphics Device", "float16", "fp8", "channel", "fp8"), "f16 f16 f32"),
    ],
)
def test_the_route_follows_the_scales_and_the_chip(arguments, types):
    (dot,) = dots(lowered_product(*arguments))
    assert " ".join(tensor.split("x")[-1] for tensor in dot) == types


def test_each_slab_is_expanded_once_for_all_the_rows_and_again_for_the_gradient():
    def both(x, w):
        out, pullback = jax.vjp(lambda x: pk.matmul(x, w), x)
        return out, pullback(out)

    found = dots(lowered_for(A100, both, calls.of(2048, UP[0]), calls.weight(UP, "int4")()))
    forward = ("2048x4096xbf16", "4096x3584xbf16", "2048x3584xbf16")
    backward = ("2048x3584xbf16", "4096x3584xbf16", "2048x4096xf32")
    assert found == [forward] * 4 + [backward] * 4


@pytest.mark.parametrize("chip", [T4, A100, H100])
@pytest.mark.parametrize("rows", [32, 33, 512, 513])
def test_is_chosen_for_more_rows_than_another_kernel_takes_unexpanded(chip, rows):
    has_mosaic = {T4: False, A100: HAS_MMA, H100: HAS_MOSAIC}[chip]
    for call, most in (
        (calls.matmul(rows, UP, "int3"), 32),
        (calls.gated_mlp(rows, *UP, "int4"), 512 if has_mosaic else 32),
        (calls.ragged_dot(8 * rows, (8, *UP), "mxfp4"), 512 if has_mosaic else 32),
    ):
        records = pk.explain(*call.build(None), platform="cuda", chip=chip)
        assert (records[0].kernel == "cublas") == (rows > most), records
