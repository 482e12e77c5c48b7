"""The calls of `gated_mlp` that are tuned."""

import functools
from collections.abc import Iterator

from portakern._ops.gated_mlp import gated_mlp
from portakern._trials.probe import Floats, Model, Probe, products


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    for kind in products(model, dtype):
        x = Floats((kind.rows, model.width), dtype)
        up, down = kind.weights(model.width, model.hidden), kind.weights(model.hidden, model.width)
        block = functools.partial(gated_mlp, input_format=kind.input_format)
        yield Probe("gated_mlp", block, (x, up, up, down), 4 * kind.trains, kind.typical)
