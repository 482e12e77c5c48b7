"""The calls of `rms_norm` and `layer_norm` that are tuned."""

from collections.abc import Iterator

from portakern._ops.norms import layer_norm, rms_norm
from portakern._trials.probe import Floats, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    scale = Floats((model.width,), dtype)
    for rows in model.rows:
        x, trains = Floats((rows, model.width), dtype), rows == model.rows[-1]
        yield Probe("rms_norm", rms_norm, (x, scale), 2 * trains)
        yield Probe("layer_norm", layer_norm, (x, scale, scale), 3 * trains)
