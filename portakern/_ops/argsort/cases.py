"""Cases for `argsort`, whose oracle is NumPy's."""

from typing import Any

import numpy as np

from portakern._ops.argsort import argsort
from portakern._trials.case import Case, Draw
from portakern._trials.sums import Sum


def _oracle(keys: np.ndarray) -> Any:
    return Sum(np.argsort(keys, kind="stable"), np.zeros(keys.shape)), None


def _case(name: str, *shape: int, low: int = -(2**31), high: int = 2**31, times: int = 1) -> Case:
    def keys(draw: Draw) -> np.ndarray:
        return (draw.rng.integers(low, high, shape) * times).astype(np.int32)

    return Case("argsort", name, argsort, _oracle, {"keys": keys}, result_dtypes=("int32",))


CASES = [
    _case("long_rows", 3, 5003),
    _case("short_rows", 7, 90, 37),
    _case("short_rows_of_ties", 9, 61, low=-2, high=2),
    _case("one_key", 5, 1),
    _case("few_values", 3001, low=0, high=8),
    _case("both_signs", 3001, low=-3, high=3),
    _case("only_high_bits", 2, 1000, low=-(2**11), high=2**11, times=2**20),
    _case("three_digits", 2, 1000, low=0, high=2**20),
    _case("all_equal", 1000, low=-5, high=-4),
    *_case("rows", 4, 256).showing(),
]
