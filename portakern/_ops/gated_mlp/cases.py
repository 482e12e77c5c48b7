"""Cases for `gated_mlp`."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from portakern._ops.gated_mlp import gated_mlp, oracle
from portakern._ops.matmul.rounded_cases import in_every_format
from portakern._trials.case import Case, Draw, Maker, normal
from portakern._trials.quantized import mixed, nearest_level, steps
from portakern._trials.weights import (
    USUAL_KINDS,
    USUAL_ROWS,
    Kind,
    Quantized,
    off_ties,
    rounded_inputs,
    weight_of,
)

_WEIGHTS = ("gate", "up", "down")


def case(
    name: str,
    shape: tuple[int, ...],
    weights: tuple[Kind, ...] = (None, None, None),
    input_format: str | None = None,
    *,
    activation: str = "silu",
    gradients: bool = False,
    **arguments: Any,
) -> Case:
    """`shape` is (..., K, F, N)."""
    *leading, size, hidden, columns = shape
    shapes = ((size, hidden), (size, hidden), (hidden, columns))
    made: dict[str, Any] = {"activation": activation, "input_format": input_format}
    for role, kind, sizes in zip(_WEIGHTS, weights, shapes, strict=True):
        made[role] = weight_of(kind, *sizes, std=sizes[0] ** -0.5)
    made["x"] = normal(*leading, size)
    if input_format:
        # The groups of `gate` must be the finest, for those of `up` to have their largest too.
        x = off_ties(*leading, size, input_format=input_format, weight="gate")
        made["x"] = _with_hidden_values_off_ties(x, input_format)
    wrt = ("x", *(role for role, kind in zip(_WEIGHTS, weights, strict=True) if kind is None))
    return Case(
        "gated_mlp",
        name,
        gated_mlp,
        oracle.gated_mlp,
        made | arguments,
        wrt if gradients else (),
        roundings=4,
    )


def _with_hidden_values_off_ties(maker: Maker, input_format: str) -> Maker:
    """Draws a row again while float32's error could change how one of its values rounds."""

    def near_tie(values: np.ndarray, w: Any) -> np.ndarray:
        values = mixed(values, w)
        scaled = values / steps(values, w, input_format)
        margin = 2e-4 if input_format == "int8" else 2e-5 * scaled
        below, above = (nearest_level(scaled + d, input_format) for d in (-margin, margin))
        return (below != above).any(-1, keepdims=True)

    def make(draw: Draw) -> np.ndarray:
        gate, up, down = (
            w.astype(np.float64) if isinstance(w, np.ndarray) else w
            for w in map(draw.made.get, _WEIGHTS)
        )
        x = maker(draw)
        while True:
            wide = x.astype(np.float64)
            gates, ups = (oracle.matmul(wide, w, input_format)[0].value for w in (gate, up))
            hidden = oracle.activate(draw.made["activation"], gates) * ups
            unsafe = near_tie(hidden, down) | near_tie(wide, up)
            if not unsafe.any():
                return x
            x = np.where(unsafe, maker(draw), x)

    return make


_INT4, _INT8 = ("int4",) * 3, ("int8",) * 3
_REORDERED = Quantized("int4", shift="zero_points", reordered=True)
_OFFSETS = Quantized("int4", 32, "float32", "offsets")
_KINDS: dict[str, tuple[Kind, ...]] = {
    "zero_points": (Quantized("int3", 64, "float16", "zero_points"),) * 3,
    "offsets_and_int6": (_OFFSETS, _OFFSETS, Quantized("int6", 16, "float32")),
    "nvfp4": (Quantized("nvfp4", 16),) * 3,
    "three_families": ("mxfp4", "nf4", Quantized("fp8_e4m3", 128, "float32")),
    "groups_of_16_and_32": (Quantized("int2", 16, outer=True), "int1", "fp6_e3m2"),
}


def _small() -> Iterator[Case]:
    for rows in (1, *USUAL_ROWS):
        yield from case(f"{rows}_rows", (rows, 256, 128, 128), gradients=True).showing()
    for name, rows, kind, inputs in rounded_inputs():
        made = case(name, (rows, 128, 128, 128), (kind,) * 3, inputs)
        yield from made.showing(f"input_format={inputs}")
    others = ("gelu", "gelu_exact", "relu")
    for name, rows, kind in itertools.product(others, USUAL_ROWS, USUAL_KINDS):
        title, shape = f"{name}_{rows}_rows_{kind or 'float'}", (rows, 128, 128, 128)
        # Rounding can carry a gate across zero, where relu's slope jumps.
        made = case(title, shape, (kind,) * 3, activation=name, gradients=name != "relu")
        yield from made.showing(f"activation={name}")


CASES = [
    *case("gradients", (2, 3, 24, 50, 19), gradients=True).in_dtypes(),
    *case("int4", (2, 70, 100, 33), _INT4).in_dtypes(),
    *case("int8_input", (7, 70, 100, 33), _INT4, "int8").in_dtypes(),
    *(
        case(activation, (5, 24, 50, 19), activation=activation, gradients=True)
        for activation in ("gelu", "gelu_exact", "relu")
    ),
    *(
        case(f"saturated_{name}", (3, 24, 50, 19), activation=name, x=normal(3, 24, std=100))
        for name in ("silu", "gelu")
    ),
    # The hidden values pass 65504, though the result does not.
    *case(
        "large_hidden_values",
        (3, 24, 50, 19),
        x=normal(3, 24, std=300),
        down=normal(50, 19, std=1e-3),
    ).in_dtypes(["float16"]),
    case("straight_through", (3, 70, 100, 33), _INT8, "int8", gradients=True),
    case("vector", (576, 1030, 523), _INT4, "int8"),
    case("many_rows", (271, 64, 257, 45), _INT8, "int8"),
    *case("many_narrow_rows", (271, 65, 531, 45), gradients=True).in_dtypes(["bfloat16"]),
    case("many_wide_rows", (271, 65, 300, 45), ("bfloat16", "int4", "float16"), gradients=True),
    case("many_float_rows", (535, 65, 150, 45), ("bfloat16", "int4", "float16"), gradients=True),
    case(
        "unlike_groups",
        (6, 200, 200, 19),
        ("int4", Quantized("int8", 64), Quantized("int4", 96)),
        "int8",
    ),
    case("unlike_formats", (3, 64, 50, 19), ("int8", "int4", "int8"), "int8"),
    case("float_down_int8_input", (3, 64, 50, 19), ("int4", "int4", "bfloat16"), "int8"),
    case("float_gate_quantized_up", (1, 70, 50, 19), (None, "int4", None)),
    case("fp8_input", (3, 64, 50, 19), _INT8, "fp8"),
    case("groups_of_24", (3, 64, 50, 19), ("int4", "int4", Quantized("int4", 24))),
    *(
        case(f"{name}_{rows}_rows", (rows, 128, 80, 33), kinds, inputs, gradients=not inputs)
        for name, kinds in _KINDS.items()
        for rows, inputs in ((1, "int8"), (5, None), (37, "int8"))
    ),
    case("rotated", (5, 64, 96, 19), (Quantized("int4", rotation=32),) * 3, gradients=True),
    *case("reordered", (5, 70, 50, 19), (_REORDERED, _REORDERED, "int8")).in_dtypes(),
    case("reordered_down_int8_input", (3, 64, 50, 19), ("int4", "int4", _REORDERED), "int8"),
    *in_every_format(case("gradients", (5, 24, 50, 19), gradients=True)),
    *_small(),
]
