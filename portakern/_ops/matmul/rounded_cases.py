"""Cases with a `compute_format`, for `matmul` and for the ops that are built on it."""

import dataclasses
from collections.abc import Iterator

from portakern._ops.matmul import oracle
from portakern._ops.matmul.kept import kept_matmul
from portakern._ops.matmul.rounding import COMPUTE_FORMATS
from portakern._trials.case import Case, normal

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


def showing_every_format(base: Case) -> Iterator[Case]:
    for format in COMPUTE_FORMATS:
        for case in rounded(base, format).showing(f"compute_format={format}"):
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
