"""The calls of `hadamard` that are tuned."""

import functools
from collections.abc import Iterator

from portakern._ops.hadamard import hadamard
from portakern._trials.probe import Floats, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    transform = functools.partial(hadamard, block_size=32)
    for rows in model.rows:
        x = Floats((rows, model.width), dtype)
        yield Probe("hadamard", transform, (x,), rows == model.rows[-1])
