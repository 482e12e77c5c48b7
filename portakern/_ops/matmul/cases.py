"""Cases for `matmul`. The sizes straddle those at which kernels change their method or tiles."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from portakern._ops.matmul import matmul, matmul_transposed, oracle
from portakern._ops.matmul.rounded_cases import in_every_format, rounded, showing_every_format
from portakern._trials.case import FLOATS, Case, edited, normal
from portakern._trials.quantized import BITS, LEVELS
from portakern._trials.weights import (
    USUAL_ROWS,
    Kind,
    Quantized,
    off_ties,
    rounded_inputs,
    weight_of,
)


def case(
    name: str,
    shape: tuple[int, ...],
    weight: Kind,
    input_format: str | None = None,
    *,
    transposed: bool = False,
    gradients: bool = False,
    **arguments: Any,
) -> Case:
    """`shape` is (..., K, N)."""
    *leading, rows, columns = shape
    w = weight_of(weight, *((columns, rows) if transposed else (rows, columns)))
    x = normal(*leading, rows)
    if input_format:
        x = off_ties(*leading, rows, input_format=input_format)
    # A weight's gradient has the weight's dtype, whose rounding the tolerance does not allow for.
    wrt = ("x", "w") if weight in (None, "float32") else ("x",)
    return Case(
        "matmul",
        name,
        _transposed if transposed else matmul,
        oracle.matmul_transposed if transposed else oracle.matmul,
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
_INPUTS = (None, "int8")
_FLOAT_SHAPES = ((1, 1031, 1029), (4, 77, 35), (5, 300, 257), (271, 65, 130))


def _sweep() -> list[Case]:
    """Every shape with every kind of product. The activations' dtypes take turns."""
    cases = []
    for i, (*shape, size) in enumerate(_QUANTIZED_SHAPES):
        for j, (weight, inputs) in enumerate(itertools.product(("int4", "int8"), _INPUTS)):
            name = "{}x{}x{}".format(*shape) + f"_{weight}_by_{size}_{inputs or 'float'}_input"
            dtype = (*FLOATS, "float32")[(i + j) % 4]
            gradients = j == 2 * (i % 2)  # one a shape, in each format by turns
            made = case(name, tuple(shape), Quantized(weight, size), inputs, gradients=gradients)
            cases += made.in_dtypes([dtype])
    for i, sizes in enumerate(_FLOAT_SHAPES):
        for j, (weight, flip) in enumerate((w, t) for w in FLOATS for t in (False, True)):
            name = "{}x{}x{}".format(*sizes) + f"_{weight}_weight" + "_transposed" * flip
            dtype = weight if (i + j) % 2 else "float32"
            cases += case(name, sizes, weight, transposed=flip).in_dtypes([dtype])
    return cases


def _of(
    kind: Quantized, shape: tuple[int, ...], inputs: str | None, *, gradients: bool = False
) -> Case:
    name = "x".join(map(str, shape)) + f"_{kind}_{inputs or 'float'}_input"
    return case(name, shape, kind, inputs, gradients=gradients)


def _every_format() -> list[Case]:
    """Each format with one row, a few and many, and both kinds of input. The rest takes turns."""
    shapes = ((1, 300, 130), (3, 200, 45), (37, 150, 257))
    cases = []
    for i, format in enumerate(LEVELS):
        for j, (shape, inputs) in enumerate(itertools.product(shapes, _INPUTS)):
            # With these strides, each format has every size, shift and type of scale.
            size = (32, 16, 64, 48, 128, 512)[(i + j) % 6]
            scales = ("bfloat16", "float32", "float16", "uint8")[(i + j + j // 4) % 4]
            shift = (None, "zero_points", "offsets")[(i + j) % 3] if "int" in format else None
            kind = Quantized(format, size, scales, shift, outer=(i + j) % 5 == 0)
            made = _of(kind, shape, inputs, gradients=j in (i % 2, 4 + i % 2))
            cases += made.in_dtypes([(*FLOATS, "float32", "float32")[(2 * i + j) % 5]])
    return cases


def _one_row_of_integers() -> list[Case]:
    """Each width of code, with every width of tile, size of group and type of scale by turns."""
    cases = []
    for bits in range(1, 9):
        size = (32, 96, 256, 512)[bits // 2 % 4]
        kind = Quantized(f"int{bits}", size, FLOATS[bits % 3])
        cases.append(_of(kind, (1, 300, (1140, 130, 285, 512)[bits % 4]), "int8"))
    return cases


def _checkpoint_kinds() -> list[Case]:
    """What GGUF, GPTQ, AWQ and FP8 files hold, at sizes that are worth several threads."""
    kinds = (
        Quantized("int4", 32, "float16"),
        Quantized("int4", 32, "float32", "offsets"),
        Quantized("int4", 128, "float16", "zero_points"),
        Quantized("int5", 32, "float16", "offsets"),
        Quantized("int6", 16, "float32"),
        Quantized("int8", 32, "float16"),
        Quantized("fp8_e4m3", 128, "float32"),
        Quantized("mxfp4"),
        Quantized("nvfp4", 16),
    )
    shapes = ((1, 1024, 1024), (70, 256, 520))
    return [_of(kind, shape, "int8") for kind in kinds for shape in shapes]


def _k_types() -> Iterator[Case]:
    """GGUF's Q4_K, Q5_K and Q6_K, as `models.load` keeps them on a CPU."""
    yield _of(Quantized("int4", 32, "units", "offsets"), (1, 512, 130), "int8")
    yield _of(Quantized("int5", 32, "units", "offsets"), (7, 512, 45), None, gradients=True)
    yield _of(Quantized("int6", 16, "units"), (3, 768, 19), None)


def _smallest_levels(format: str, rows: int) -> Case:
    """Subnormals and their neighbours, whose errors would be lost beside the large levels."""
    codes = [sign + code for sign in (0, 2 ** (BITS[format] - 1)) for code in range(12)]
    return case(f"smallest_{format}_{rows}_rows", (rows, 64, 19), Quantized(format, codes=codes))


def _extremes(weight: str, code: int, rows: int, shift: str | None = None) -> Case:
    """The largest integer products, all of one sign, which overflow a narrow sum."""
    kind = Quantized(weight, 2048, shift=shift, codes=[code])
    x = np.outer((-1) ** np.arange(rows), np.ones(2048)).astype(np.float32)
    name = f"{weight}_all_codes_{code}" + (f"_{shift}" if shift else "")
    return case(name, (rows, 2048, 16), kind, "int8", x=x)


def _with_input(base: Case, index: Any, value: float) -> Case:
    x = edited(base.arguments["x"], index, value)
    return dataclasses.replace(base, arguments={**base.arguments, "x": x})


_ROTATED = Quantized("int4", rotation=64)
_REORDERED = Quantized("int4", scales="float16", shift="zero_points", reordered=True)


def _small() -> Iterator[Case]:
    for rows in (1, *USUAL_ROWS):
        yield from case(f"{rows}_rows", (rows, 256, 256), None, gradients=True).showing()
    for name, rows, kind, inputs in rounded_inputs():
        made = case(name, (rows, 256, 128), kind, inputs, gradients=True)
        yield from made.showing(f"input_format={inputs}")
    for rows in USUAL_ROWS:
        made = case(f"{rows}_rows_tied", (rows, 128, 128), None, transposed=True, gradients=True)
        yield from made.showing("transposed")
    yield from showing_every_format(case("128_rows", (128, 128, 128), None, gradients=True))


def _compute_formats() -> Iterator[Case]:
    def plain(name: str, *shape: int, **arguments: Any) -> Case:
        return case(name, shape, None, gradients=True, **arguments)

    odd = plain("odd_sizes", 2, 7, 45, 19)
    spread = np.float32(10.0) ** np.linspace(-25, 0, 7, dtype=np.float32)
    yield from in_every_format(
        odd,
        plain("transposed", 37, 70, 130, transposed=True),
        plain("tiny_rows", 7, 45, 19, x=lambda draw: normal(7, 45)(draw) * spread[:, None]),
        _with_input(plain("nan", 7, 45, 19), (1, 40), np.nan),
    )
    for base in (
        plain("vector", 45, 19),
        plain("no_inputs", 3, 0, 19),
        plain("no_rows", 0, 45, 19),
        plain("several_pieces", 535, 1100, 288),
        plain("vocabulary", 5, 24, 2100),
        plain("deep", 3, 16700, 3),
        plain("many_rows", 16384, 5, 3),
        _with_input(plain("infinity", 7, 45, 19), (1, 40), np.inf),
        *odd.in_dtypes(FLOATS[1:]),
    ):
        yield rounded(base, "int8")
    yield rounded(plain("several_pieces", 271, 531, 131), "bfloat16")
    yield rounded(case("quantized", (6, 70, 19), "int4", gradients=True), "int8")


def _many_int8_rows() -> Iterator[Case]:
    yield _of(Quantized("int4", 128), (259, 1100, 130), "int8")
    yield _of(Quantized("int8", 128, "float32", outer=True), (257, 333, 45), "int8")
    yield _of(Quantized("int8", 2100, "float16"), (256, 2100, 48), "int8")
    yield _of(Quantized("int3", 256), (256, 300, 19), "int8")
    yield dataclasses.replace(_extremes("int8", 0, 256), name="int8_all_codes_0_256_rows")


CASES = [
    *case("gradients", (2, 3, 45, 19), None, gradients=True).in_dtypes(),
    *case("int4_gradient", (2, 3, 70, 19), "int4", gradients=True).in_dtypes(),
    *case("straight_through", (6, 70, 19), "int8", "int8", gradients=True).in_dtypes(),
    *case("fp8_input", (6, 70, 19), "int4", "fp8").in_dtypes(),
    *case("wide_weight", (7, 45, 19), "float32", gradients=True).in_dtypes(FLOATS[1:]),
    *case("large_gradients", (535, 1030, 40), None, gradients=True).in_dtypes(["bfloat16"]),
    *case("large_odd_gradients", (271, 531, 131), None, gradients=True).in_dtypes(["bfloat16"]),
    case("few_rows_small_weight", (34, 77, 144), None, gradients=True),
    case("transposed_gradients", (6, 45, 19), None, transposed=True, gradients=True),
    case("long_int8_gradient", (3, 2100, 1024), "int8", gradients=True),
    case("float_weight_int8_input", (6, 45, 19), None, "int8", gradients=True),
    case("transposed_fp8_input", (2, 45, 19), "bfloat16", "fp8", transposed=True),
    case("many_rows_small_weight", (867, 45, 130), None, gradients=True),
    case("many_rows_small_weight_int8_input", (865, 70, 130), "int4", "int8"),
    # Deep enough to be cut in two, in the middle of a group.
    *(
        case(f"deep_{rows}_rows_{inputs or 'float'}_input", (rows, 16700, 19), kind, inputs)
        for rows, kind, inputs in (
            (1, Quantized("int4", 96), "int8"),
            (2, Quantized("int4", 96, shift="zero_points"), "int8"),
            (3, Quantized("int3", 48, shift="offsets"), None),
            (4, None, None),
            (5, "int8", None),
        )
    ),
    case("deep_transposed", (2, 16700, 3), None, transposed=True),
    case("vector", (45, 1), "int4"),
    case("groups_of_24", (3, 100, 19), Quantized("int4", 24), "int8"),
    case("no_inputs", (3, 0, 19), "int4", "int8"),
    _extremes("int4", 0, 2),
    _extremes("int4", 15, 7),
    _extremes("int8", 0, 7),
    _extremes("int8", 255, 2),
    _extremes("int5", 31, 7),
    _extremes("int6", 63, 2),
    _extremes("int7", 127, 7),
    _extremes("int8", 255, 7, "zero_points"),
    *(_smallest_levels(name, rows) for name in ("fp8_e4m3", "fp8_e5m2") for rows in (1, 37)),
    _of(_ROTATED, (2, 3, 192, 19), None, gradients=True),
    *_of(_REORDERED, (6, 100, 19), "int8", gradients=True).in_dtypes(FLOATS[:2]),
    # The rotated input is rounded too.
    *dataclasses.replace(_of(_ROTATED, (5, 192, 19), None), roundings=3).in_dtypes(FLOATS[1:]),
    _of(_ROTATED, (5, 192, 19), "int8"),
    _of(Quantized("nf4", reordered=True, rotation=16), (1, 80, 19), None, gradients=True),
    _of(Quantized("fp8_e4m3", 128), (6, 200, 19), "fp8", gradients=True),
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
    *_every_format(),
    *_one_row_of_integers(),
    *_checkpoint_kinds(),
    *_k_types(),
    *_compute_formats(),
    *_many_int8_rows(),
    *_small(),
]
