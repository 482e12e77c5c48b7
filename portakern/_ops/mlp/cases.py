"""Cases for `mlp`."""

from portakern._ops.gated_mlp import ACTIVATIONS
from portakern._ops.mlp import mlp, oracle
from portakern._trials.case import Case, normal


def case(
    name: str, x: tuple[int, ...], hidden: int, columns: int, activation: str, std: float = 1
) -> Case:
    arrays = {
        "x": normal(*x, std=std),
        "up": normal(x[-1], hidden, std=x[-1] ** -0.5),
        "bias": normal(hidden),
        "down": normal(hidden, columns, std=hidden**-0.5),
    }
    arguments = arrays | {"activation": activation}
    return Case("mlp", name, mlp, oracle.mlp, arguments, tuple(arrays), roundings=6)


CASES = [
    *(case(name, (3, 23, 19), 45, 21, name) for name in ACTIVATIONS),
    *(case(f"{name}_far_from_zero", (40, 16), 32, 8, name, std=50) for name in ACTIVATIONS),
    case("several_pieces", (310, 270), 600, 290, "gelu"),
    case("one_row", (1, 1), 1, 1, "silu"),
    *case("plain", (48, 32), 64, 32, "gelu").showing(),
    *case("activation", (48, 32), 64, 32, "silu").showing("activation"),
]
