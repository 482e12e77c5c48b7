"""Cases for `gated_mlp`."""

from typing import Any

import numpy as np

from portakern._ops.gated_mlp import gated_mlp
from portakern.testing._case import Case, Draw, Maker, normal
from portakern.testing._cases.weights import off_ties, quantized
from portakern.testing._oracles import matmul as oracles
from portakern.testing._oracles.quantized import BITS, nearest_level, steps

_WEIGHTS = ("gate", "up", "down")


def case(
    name: str,
    shape: tuple[int, ...],
    weights: tuple[str | None, ...] = (None, None, None),
    input_format: str | None = None,
    *,
    activation: str = "silu",
    group_sizes: tuple[int, ...] = (32, 32, 32),
    gradients: bool = False,
    **arguments: Any,
) -> Case:
    """`shape` is (..., K, F, N). Each weight is a format, a dtype, or None for the case's own."""
    *leading, size, hidden, columns = shape
    shapes = ((size, hidden), (size, hidden), (hidden, columns))
    made: dict[str, Any] = {"activation": activation, "input_format": input_format}
    for role, kind, sizes, group in zip(_WEIGHTS, weights, shapes, group_sizes, strict=True):
        made[role] = (
            quantized(kind, *sizes, group_size=group)
            if kind in BITS
            else normal(*sizes, std=sizes[0] ** -0.5, dtype=kind)
        )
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
        oracles.gated_mlp,
        made | arguments,
        wrt if gradients else (),
        roundings=4,
    )


def _with_hidden_values_off_ties(maker: Maker, input_format: str) -> Maker:
    """Draws a row again while float32's error could change how one of its values rounds."""

    def near_tie(values: np.ndarray, w: Any) -> np.ndarray:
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
            gates, ups = (oracles.matmul(wide, w, input_format)[0].value for w in (gate, up))
            hidden = oracles.activate(draw.made["activation"], gates) * ups
            unsafe = near_tie(hidden, down) | near_tie(wide, up)
            if not unsafe.any():
                return x
            x = np.where(unsafe, maker(draw), x)

    return make


_INT4, _INT8 = ("int4",) * 3, ("int8",) * 3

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
    case("many_float_rows", (271, 65, 300, 45), ("bfloat16", "int4", "float16"), gradients=True),
    case(
        "unlike_groups",
        (6, 200, 200, 19),
        ("int4", "int8", "int4"),
        "int8",
        group_sizes=(32, 64, 96),
    ),
    case("unlike_formats", (3, 64, 50, 19), ("int8", "int4", "int8"), "int8"),
    case("float_down_int8_input", (3, 64, 50, 19), ("int4", "int4", "bfloat16"), "int8"),
    case("fp8_input", (3, 64, 50, 19), _INT8, "fp8"),
    case("groups_of_24", (3, 64, 50, 19), _INT4, group_sizes=(32, 32, 24)),
]
