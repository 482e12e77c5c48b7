"""Cases for `depthwise_conv`."""

from typing import Any

from portakern._ops.depthwise_conv import depthwise_conv, oracle
from portakern._trials.case import Case, normal


def case(
    name: str, x: tuple[int, ...], window: tuple[int, ...], w: str | None = None, **options: Any
) -> Case:
    arguments = {"x": normal(*x), "w": normal(*window, x[-1], dtype=w), **options}
    return Case(
        "depthwise_conv", name, depthwise_conv, oracle.depthwise_conv, arguments, ("x", "w")
    )


_IMAGES = (2, 12, 12, 32)

CASES = [
    *case("odd_sizes", (2, 9, 11, 19), (3, 3)).in_dtypes(),
    case("seven_by_seven", (1, 14, 20, 24), (7, 7)),
    case("stride_2", (2, 10, 11, 16), (3, 3), strides=2),
    case("causal", (2, 150, 35), (4,), padding="CAUSAL"),
    case("causal_with_steps", (1, 40, 8), (3,), strides=2, padding="CAUSAL", dilation=3),
    case("three_axes", (2, 5, 6, 7, 9), (3, 2, 3), strides=(2, 1, 2), dilation=(1, 2, 1)),
    case("even_window", (1, 6, 7, 5), (2, 4)),
    case("gaps_between_windows", (1, 11, 13, 8), (2, 1), strides=(3, 4), padding="VALID"),
    case("far_taps", (1, 400, 3), (3,), dilation=128),
    case("cropped_and_padded", (1, 9, 8, 4), (3, 2), padding=((-2, 5), (3, -1))),
    case("window_beyond_the_input", (3, 2, 1, 17), (5, 5), strides=(1, 3)),
    case("many_channels", (3, 6, 70, 300), (3, 3), padding=1),
    case("long_sums", (3, 1500, 2, 2), (2, 2)),
    case("one_channel", (1, 5, 1), (1,)),
    *case("wide_weights", (2, 8, 8, 16), (3, 3), w="float32").in_dtypes(["bfloat16"]),
    *case("plain", _IMAGES, (3, 3)).showing(),
    *case("strides", _IMAGES, (3, 3), strides=2).showing("strides"),
    *case("padding", _IMAGES, (3, 3), padding="CAUSAL").showing("padding"),
    *case("dilation", _IMAGES, (3, 3), dilation=2).showing("dilation"),
]
