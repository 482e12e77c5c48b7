"""The calls of `argsort` that are tuned: a mixture of experts' tokens."""

from collections.abc import Iterator

from portakern._ops.argsort import argsort
from portakern._trials.probe import Integers, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    yield Probe("argsort", argsort, (Integers(8 * model.rows[-1], 64),))
