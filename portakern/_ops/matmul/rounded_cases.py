"""Cases with a `compute_format`, for `matmul` and for the ops that are built on it."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from portakern._ops.matmul import oracle
from portakern._ops.matmul.kept import kept_matmul
from portakern._ops.matmul.rounding import COMPUTE_FORMATS
from portakern._trials.case import Case, Draw, Maker, normal

# float32's own error may move a value to int8's next level, which is then this many times the
# usual tolerance. Leaving an operand as it is would be three times as wrong.
_ONE_LEVEL = 600


def rounded(base: Case, compute_format: str) -> Case:
    return dataclasses.replace(
        base,
        name=f"{base.name}_in_{compute_format}",
        arguments={**base.arguments, "compute_format": compute_format},
        condition=base.condition * (_ONE_LEVEL if compute_format == "int8" else 1),
    )


def in_every_format(*bases: Case) -> Iterator[Case]:
    return (rounded(base, format) for base in bases for format in COMPUTE_FORMATS)


def _coarse(base: Case, format: str) -> Case:
    """With operands whose rounding shows even within bfloat16's tolerance.

    For int8, `x` has an offset that sets its scale and that `w` cancels. For FP8, every value
    rounds towards zero.
    """

    def altered(name: str) -> Maker:
        def make(draw: Draw) -> np.ndarray:
            given = base.arguments[name](draw)
            if draw.dtype.name != "bfloat16":
                return given  # type: ignore[no-any-return]
            values = np.asarray(given, np.float64)
            if format == "fp8":
                values = np.sign(values) * 2 ** np.round(np.log2(abs(values) + 1e-3)) * 135 / 128
            elif name == "x":
                values = np.round(4 * values) / 4 + 32
            else:
                values = np.round(64 * values) / 64
                values[..., 1::2, :] = -values[..., ::2, :]
            return values.astype(given.dtype)

        return make

    names = () if format == "bfloat16" else base.arguments.keys() & {"x", "w"}
    return dataclasses.replace(base, arguments={**base.arguments, **{n: altered(n) for n in names}})


def showing_every_format(base: Case) -> Iterator[Case]:
    for format in COMPUTE_FORMATS:
        for case in rounded(_coarse(base, format), format).showing(f"compute_format={format}"):
            if case.dtype != format:  # That would round nothing.
                yield case


def _kept(name: str, rows: int, depth: int, columns: int, transposed: bool = False) -> Case:
    w = normal(*(depth, columns)[:: -1 if transposed else 1])
    arguments = {"x": normal(rows, depth), "w": w, "transposed": transposed}
    return Case("kept_matmul", name, kept_matmul, oracle.kept_matmul, arguments, ("w",), 2)


KEPT_CASES = [
    *in_every_format(_kept("odd_sizes", 71, 45, 19), _kept("transposed", 9, 19, 45, True)),
    *rounded(_kept("small", 128, 128, 128, True), "int8").showing(
        "scales", "compute_format", "transposed", "dtype"
    ),
]
