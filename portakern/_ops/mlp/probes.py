"""The calls of `dense` and `mlp` that are tuned."""

from collections.abc import Iterator

from portakern._ops.mlp import dense, mlp
from portakern._trials.probe import Floats, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    width, hidden = model.width // 4, model.width
    weights = Floats((width, hidden), dtype, width), Floats((hidden, width), dtype, hidden)
    x, bias = Floats((model.rows[-1], width), dtype), Floats((hidden,), dtype)
    yield Probe("dense_layer", dense, (x, weights[0], bias), 3)
    yield Probe("ungated_mlp", mlp, (x, weights[0], bias, weights[1]), 4)
