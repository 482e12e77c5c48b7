"""The calls of `pool` that are tuned."""

import functools
from collections.abc import Iterator

from portakern._ops.pool import pool
from portakern._trials.probe import Floats, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    """That of a ResNet's first layers."""
    padding = (0, 0), (0, 1), (0, 1), (0, 0)
    largest = functools.partial(
        pool, reduction="max", window=(1, 3, 3, 1), strides=(1, 2, 2, 1), padding=padding
    )
    yield Probe("pool", largest, (Floats((model.rows[-1] // 128, 56, 56, 64), dtype),), 1)
