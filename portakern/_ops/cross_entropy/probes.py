"""The calls of `linear_cross_entropy` that are tuned."""

from collections.abc import Iterator

from portakern._ops.cross_entropy import linear_cross_entropy
from portakern._trials.probe import Floats, Integers, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    rows = model.rows[-1]
    x, labels = Floats((rows, model.width), dtype), Integers(rows, model.vocabulary)
    head = Floats((model.width, model.vocabulary), dtype, model.width)
    yield Probe("linear_cross_entropy", linear_cross_entropy, (x, head, labels), 2)
