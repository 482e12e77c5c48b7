"""Cases for `ragged_dot`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from portakern._ops.matmul.rounded_cases import in_every_format, rounded, showing_every_format
from portakern._ops.ragged_dot import oracle, ragged_dot
from portakern._trials.case import FLOATS, Case, edited, normal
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
    shape: tuple[int, int, int],
    sizes: Sequence[int],
    weight: Kind = None,
    input_format: str | None = None,
    **arguments: Any,
) -> Case:
    """`shape` is (M, K, N)."""
    rows, depth, columns = shape
    lhs = normal(rows, depth)
    if input_format:
        lhs = off_ties(rows, depth, input_format=input_format, weight="rhs")
    made = {
        "rhs": weight_of(weight, len(sizes), depth, columns),
        "lhs": lhs,
        "group_sizes": np.array(sizes, np.int32),
        "input_format": input_format,
    }
    wrt = ("lhs", "rhs") if weight in (None, "float32") else ("lhs",)
    return Case("ragged_dot", name, ragged_dot, oracle.ragged_dot, made | arguments, wrt, 2)


# Groups of no rows, one, a few and many, which kernels multiply in different ways.
_UNEVEN = (1, 0, 3, 37, 2)
_KINDS = (
    Quantized("int2", 16, "float16", "offsets"),
    Quantized("int4", 64, "float16", "zero_points"),
    Quantized("int5", 32, "uint8"),
    Quantized("fp8_e4m3", 128, "float32"),
    Quantized("mxfp4"),
    Quantized("nvfp4", 16),
    Quantized("nf4", 64),
)


def _small() -> Iterator[Case]:
    def sizes(rows: int) -> tuple[int, ...]:
        return rows // 4, 0, rows - rows // 4

    for rows in USUAL_ROWS:
        yield from case(f"{rows}_rows", (rows, 256, 128), sizes(rows)).showing()
    for name, rows, kind, inputs in rounded_inputs():
        made = case(name, (rows, 256, 128), sizes(rows), kind, inputs)
        yield from made.showing(f"input_format={inputs}")
    yield from showing_every_format(case("128_rows", (128, 128, 128), (64, 0, 64)))


CASES = [
    *case("gradients", (45, 24, 19), _UNEVEN).in_dtypes(),
    *case("int4", (45, 70, 19), _UNEVEN, "int4").in_dtypes(),
    *case("int8_input", (45, 70, 19), _UNEVEN, "int8", "int8").in_dtypes(),
    *case("wide_weight", (45, 24, 19), _UNEVEN, "float32").in_dtypes(FLOATS[1:2]),
    case("narrow_weight", (45, 24, 19), _UNEVEN, "bfloat16"),
    case("fp8_input", (45, 70, 19), _UNEVEN, "int4", "fp8"),
    case("float_weight_int8_input", (45, 24, 19), _UNEVEN, None, "int8"),
    case("empty_groups", (16, 24, 19), (8, 0, 8, 0)),
    case("only_empty_groups", (16, 24, 19), (0, 0, 0, 0)),
    case("sizes_beyond_the_rows", (16, 24, 19), (-3, 5, 2**31 - 1, 2**31 - 1)),
    dataclasses.replace(
        case(
            "nan_past_the_last_group",
            (16, 24, 19),
            (3, 0, 2, 4),
            lhs=edited(normal(16, 24), np.s_[9:], np.nan),
            rhs=edited(normal(4, 24, 19), 1, np.nan),
        ),
        padding=np.s_[9:],
    ),
    case("one_row_among_many_groups", (1, 70, 130), [0] * 30 + [1, 0], "int4", "int8"),
    case("one_large_group", (700, 130, 257), (3, 600, 0, 90)),
    case("large_int4", (300, 256, 520), (70, 1, 200, 29), "int4", "int8"),
    case("no_rows", (0, 24, 19), (0, 0)),
    case("no_groups", (4, 24, 19), ()),
    case("groups_of_24", (45, 100, 19), _UNEVEN, Quantized("int4", 24)),
    *(
        case(f"{kind}_{inputs or 'float'}_input", (45, 150, 45), _UNEVEN, kind, inputs)
        for kind in _KINDS
        for inputs in (None, "int8")
    ),
    case("rotated", (45, 96, 19), _UNEVEN, Quantized("int4", rotation=32)),
    case("reordered", (45, 70, 19), _UNEVEN, dataclasses.replace(_KINDS[1], reordered=True)),
    # No group is longer than a tile of the portable form, whose rows share their scales.
    *in_every_format(case("gradients", (45, 24, 19), (1, 0, 16, 11, 13))),
    rounded(case("large_groups", (512, 130, 257), (250, 256)), "int8"),
    *_small(),
]
