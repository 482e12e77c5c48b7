"""Cases for `pool`."""

import math

import numpy as np

from portakern._ops.pool import Padding, Steps, oracle, pool
from portakern._trials.case import Case, Draw, Maker, normal

_NONE = (0, 0)


def case(
    name: str, x: Maker, reduction: str, window: Steps, strides: Steps, padding: Padding
) -> Case:
    options = {"reduction": reduction, "window": window, "strides": strides, "padding": padding}
    # XLA adds 16-bit values up in their own dtype.
    roundings = math.prod(window)
    return Case("pool", name, pool, oracle.pool, {"x": x, **options}, ("x",), roundings)


def _few_values(draw: Draw) -> np.ndarray:
    return draw.rng.integers(0, 3, (2, 8, 8, 8)).astype(draw.dtype)


def _both(reduction: str) -> list[Case]:
    overlapping = (1, 3, 3, 1), (1, 2, 2, 1), (_NONE, (1, 1), (0, 1), _NONE)
    first = (1, 1, 3, 2), (1, 1, 2, 1), (_NONE, _NONE, (1, 1), _NONE)
    volume = (2, 3, 2, 1), (1, 2, 3, 1), ((1, 0), (2, 2), _NONE, _NONE)
    line = (1, 4, 1), (1, 1, 1), (_NONE, (3, 0), _NONE)
    return [
        *case(f"{reduction}_odd_sizes", normal(2, 9, 10, 19), reduction, *overlapping).in_dtypes(),
        case(f"{reduction}_ties", _few_values, reduction, *overlapping),
        case(f"{reduction}_channels_first", normal(2, 9, 7, 6), reduction, *first),
        case(f"{reduction}_three_axes", normal(4, 6, 9, 5), reduction, *volume),
        case(f"{reduction}_one_long_example", normal(1, 900, 70), reduction, *line),
        *case(reduction, normal(2, 12, 12, 32), reduction, *overlapping).showing(
            "window", "strides", "padding", *["reduction"] * (reduction == "sum")
        ),
    ]


CASES = [*_both("max"), *_both("sum")]
