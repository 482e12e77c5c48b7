"""The calls of `rope` that are tuned."""

from collections.abc import Iterator

from portakern._ops.rope import rope
from portakern._trials.probe import Floats, Integers, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    for rows in model.rows:
        x = Floats((1, rows, model.heads, model.width // model.heads), dtype)
        yield Probe("rope", rope, (x, Integers(rows, model.context)), rows == model.rows[-1])
