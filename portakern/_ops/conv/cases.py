"""Cases for `conv`."""

from typing import Any

from portakern._ops.conv import conv, oracle
from portakern._trials.case import Case, normal


def case(
    name: str, x: tuple[int, ...], window: tuple[int, ...], columns: int, **given: Any
) -> Case:
    ones, centred = (1,) * len(window), tuple((size // 2, size // 2) for size in window)
    options = {"strides": ones, "padding": centred, "dilation": ones} | given
    arguments = {"x": normal(*x), "w": normal(*window, x[-1], columns), **options}
    return Case("dense_conv", name, conv, oracle.conv, arguments, ("x", "w"))


CASES = [
    case("odd_sizes", (2, 9, 11, 19), (3, 3), 21),
    case("first_layer", (2, 20, 23, 3), (7, 7), 16, strides=(2, 2)),
    case("causal", (2, 150, 5), (4,), 3, padding=((3, 0),)),
    case("three_axes", (2, 5, 6, 7, 5), (3, 2, 3), 9, strides=(2, 1, 2), dilation=(1, 2, 1)),
    case("gaps_between_windows", (1, 11, 13, 8), (2, 1), 8, strides=(3, 4)),
    case("cropped_and_padded", (1, 9, 8, 6), (3, 2), 5, padding=((-2, 5), (3, -1))),
    case("window_beyond_the_input", (3, 2, 1, 17), (5, 5), 2, strides=(1, 3)),
    case("many_channels", (2, 20, 300), (3,), 270),
    case("winograd", (3, 13, 15, 32), (3, 3), 48),
    case("winograd_in_slabs", (1, 22, 27, 112), (3, 3), 80, padding=((2, 0), (-1, 3))),
    case("transposed", (2, 5, 6, 7), (4, 3), 9, input_dilation=(2, 3), padding=((2, 2), (-1, 4))),
    *case("transposed", (2, 9, 16), (3,), 16, input_dilation=(2,), dilation=(3,)).showing(
        "input_dilation"
    ),
    *case("steps", (2, 12, 12, 16), (3, 3), 16, strides=(2, 1), dilation=(1, 2)).showing(
        "strides", "padding", "dilation"
    ),
]
