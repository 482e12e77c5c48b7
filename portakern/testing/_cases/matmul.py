"""Cases for `matmul`. The sizes straddle those at which kernels change their method or tiles."""

import dataclasses
from typing import Any

import numpy as np

from portakern._ops.matmul import matmul, matmul_transposed
from portakern.testing._case import FLOATS, Case, edited, normal
from portakern.testing._cases.weights import off_ties, quantized
from portakern.testing._oracles import matmul as oracles
from portakern.testing._oracles.quantized import BITS


def case(
    name: str,
    shape: tuple[int, ...],
    weight: str | None,
    input_format: str | None = None,
    *,
    group_size: int = 32,
    transposed: bool = False,
    gradients: bool = False,
    **arguments: Any,
) -> Case:
    """`shape` is (..., K, N). `weight` is a format, a dtype, or None for the case's own."""
    *leading, rows, columns = shape
    if weight in BITS:
        w = quantized(weight, rows, columns, group_size=group_size)
    else:
        w = normal(*((columns, rows) if transposed else (rows, columns)), std=0.1, dtype=weight)
    x = normal(*leading, rows)
    if input_format:
        x = off_ties(*leading, rows, input_format=input_format)
    # A weight's gradient has the weight's dtype, whose rounding the tolerance does not allow for.
    wrt = ("x", "w") if weight in (None, "float32") else ("x",)
    return Case(
        "matmul",
        name,
        _transposed if transposed else matmul,
        oracles.matmul_transposed if transposed else oracles.matmul,
        {"w": w, "x": x, "input_format": input_format} | arguments,
        wrt if gradients else (),
        roundings=2,  # the dequantized weight and the result
    )


def _transposed(implementation: str | None, **arguments: Any) -> Any:
    return matmul_transposed(**arguments)  # it follows `use`, which the runner sets and checks


# Rows, K, N and the group size. N gives tiles of 16, 32, 64 and 128 columns, with and without
# padding; the largest are worth several threads.
_QUANTIZED_SHAPES = (
    (1, 1056, 1030, 32),
    (2, 200, 523, 64),
    (3, 333, 257, 96),
    (4, 77, 3, 77),
    (5, 300, 512, 128),
    (13, 1100, 1024, 1100),
    (70, 257, 288, 96),
    (271, 96, 45, 64),
)
_FLOAT_SHAPES = ((1, 1031, 1029), (4, 77, 35), (5, 300, 257), (271, 65, 130))


def _sweep() -> list[Case]:
    """Every shape with every kind of product. The activations' dtypes take turns."""
    cases = []
    for i, (*shape, size) in enumerate(_QUANTIZED_SHAPES):
        for j, (weight, inputs) in enumerate((w, x) for w in BITS for x in (None, "int8")):
            name = "{}x{}x{}".format(*shape) + f"_{weight}_by_{size}_{inputs or 'float'}_input"
            dtype = (*FLOATS, "float32")[(i + j) % 4]
            gradients = j == 2 * (i % 2)  # one a shape, in each format by turns
            made = case(name, tuple(shape), weight, inputs, group_size=size, gradients=gradients)
            cases += made.in_dtypes([dtype])
    for i, sizes in enumerate(_FLOAT_SHAPES):
        for j, (weight, flip) in enumerate((w, t) for w in FLOATS for t in (False, True)):
            name = "{}x{}x{}".format(*sizes) + f"_{weight}_weight" + "_transposed" * flip
            dtype = weight if (i + j) % 2 else "float32"
            cases += case(name, sizes, weight, transposed=flip).in_dtypes([dtype])
    return cases


def _extremes(weight: str, code: int, rows: int) -> Case:
    """The largest integer products, all of one sign, which overflow a narrow sum."""
    w = quantized(weight, 2048, 16, group_size=2048, code=code)
    x = np.outer((-1) ** np.arange(rows), np.ones(2048)).astype(np.float32)
    return case(f"{weight}_all_codes_{code}", (rows, 2048, 16), weight, "int8", w=w, x=x)


def _with_input(base: Case, index: Any, value: float) -> Case:
    x = edited(base.arguments["x"], index, value)
    return dataclasses.replace(base, arguments={**base.arguments, "x": x})


CASES = [
    *case("gradients", (2, 3, 45, 19), None, gradients=True).in_dtypes(),
    *case("int4_gradient", (2, 3, 70, 19), "int4", gradients=True).in_dtypes(),
    *case("straight_through", (6, 70, 19), "int8", "int8", gradients=True).in_dtypes(),
    *case("fp8_input", (6, 70, 19), "int4", "fp8").in_dtypes(),
    *case("wide_weight", (7, 45, 19), "float32", gradients=True).in_dtypes(FLOATS[1:]),
    case("transposed_gradients", (6, 45, 19), None, transposed=True, gradients=True),
    case("long_int8_gradient", (3, 2100, 1024), "int8", gradients=True),
    case("float_weight_int8_input", (6, 45, 19), None, "int8", gradients=True),
    case("transposed_fp8_input", (2, 45, 19), "bfloat16", "fp8", transposed=True),
    case("vector", (45, 1), "int4"),
    case("groups_of_24", (3, 100, 19), "int4", "int8", group_size=24),
    case("no_inputs", (3, 0, 19), "int4", "int8"),
    _extremes("int4", 0, 2),
    _extremes("int4", 15, 7),
    _extremes("int8", 0, 7),
    _extremes("int8", 255, 2),
    *(
        _with_input(case(f"zero_block_as_{inputs}", (2, 64, 19), "int4", inputs), np.s_[0], 0)
        for inputs in ("int8", "fp8")
    ),
    *(
        _with_input(
            case(f"nan_in_one_of_{rows}_rows", (rows, 64, 19), "int8", "int8"), (1, 40), np.nan
        )
        for rows in (3, 7)
    ),
    *_sweep(),
]
