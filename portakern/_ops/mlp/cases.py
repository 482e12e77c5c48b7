"""Cases for `dense` and `mlp`."""

from typing import Any

from portakern._ops.gated_mlp import ACTIVATIONS
from portakern._ops.mlp import dense, mlp, oracle
from portakern._trials.case import Case, normal


def case(
    name: str, x: tuple[int, ...], *widths: int, activation: str, std: float = 1, **options: Any
) -> Case:
    """Of `dense` for one width, and of `mlp` for two."""
    order = -1 if options.get("transposed") else 1
    arrays = {"x": normal(*x, std=std), "bias": normal(widths[0])}
    for weight, rows, columns in zip(("up", "down"), (x[-1], *widths), widths, strict=False):
        arrays[weight] = normal(*(rows, columns)[::order], std=rows**-0.5)
    arguments = arrays | options | {"activation": activation}
    if widths[1:]:
        return Case("ungated_mlp", name, mlp, oracle.mlp, arguments, tuple(arrays), roundings=6)
    return Case("dense_layer", name, dense, oracle.dense, arguments, tuple(arrays), roundings=6)


CASES = [
    *(case(name, (3, 23, 19), 45, 21, activation=name) for name in ACTIVATIONS),
    *(
        case(f"{name}_far_from_zero", (40, 16), 32, 8, activation=name, std=std)
        for name, std in (("silu", 50), ("gelu", 50), ("gelu_exact", 10))  # past the range of exp
    ),
    case("several_pieces", (310, 270), 600, 290, activation="gelu", transposed=True),
    case("whole_vectors", (310, 40), 528, 272, activation="gelu"),
    case("one_row", (1, 1), 1, 1, activation="silu"),
    *case("plain", (48, 32), 64, 32, activation="gelu").showing(),
    *case("options", (48, 32), 64, 32, activation="silu", transposed=True).showing(
        "activation", "transposed"
    ),
    case("odd_sizes", (3, 23, 19), 45, activation="gelu"),
    case("several_pieces", (310, 270), 290, activation="identity", transposed=True),
    case("whole_vectors", (310, 40), 528, activation="gelu_exact"),
    *case("plain", (48, 32), 64, activation="identity").showing(),
    *case("options", (48, 32), 64, activation="silu", transposed=True).showing(
        "activation", "transposed"
    ),
]
