"""The calls of `ragged_dot` that are tuned."""

import functools
from collections.abc import Iterator

from portakern._ops.ragged_dot import ragged_dot
from portakern._trials.probe import Floats, GroupSizes, Model, Probe, products

_EXPERTS = 8


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    for kind in products(model, dtype):
        x, sizes = Floats((kind.rows, model.width), dtype), GroupSizes(kind.rows, _EXPERTS)
        experts = kind.weights(_EXPERTS, model.width, model.hidden // 4)
        multiply = functools.partial(ragged_dot, input_format=kind.input_format)
        yield Probe("ragged_dot", multiply, (x, experts, sizes), 2 * kind.trains, kind.typical)
