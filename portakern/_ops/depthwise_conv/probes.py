"""The calls of `depthwise_conv` that are tuned."""

import functools
from collections.abc import Iterator

from portakern._ops.depthwise_conv import depthwise_conv
from portakern._trials.probe import Floats, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    causal = functools.partial(depthwise_conv, padding="CAUSAL")
    for rows in model.rows:
        makers = Floats((1, rows, model.width), dtype), Floats((4, model.width), dtype, 4)
        yield Probe("depthwise_conv", causal, makers, 2 * (rows == model.rows[-1]))
