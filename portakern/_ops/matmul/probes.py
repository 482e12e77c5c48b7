"""The calls of `matmul` that are tuned."""

import functools
from collections.abc import Iterator

from portakern._ops.matmul import matmul, matmul_transposed
from portakern._ops.matmul.kept import kept_matmul
from portakern._trials.probe import Floats, Model, Probe, products


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    for kind in products(model, dtype):
        x, w = Floats((kind.rows, model.width), dtype), kind.weights(model.width, model.hidden)
        multiply = functools.partial(matmul, input_format=kind.input_format)
        yield Probe("matmul", multiply, (x, w), 2 * kind.trains, kind.typical)
        if "float" in kind.weight and kind.rows != model.rows[-1]:  # a tied head, while generating
            embedding = Floats((model.vocabulary, model.width), kind.weight, model.width)
            yield Probe("matmul", matmul_transposed, (x, embedding))


def kept_probes(model: Model, dtype: str) -> Iterator[Probe]:
    x = Floats((model.rows[-1], model.width), dtype)
    w = Floats((model.width, model.hidden), dtype, model.width)
    yield Probe("kept_matmul", lambda w, x: kept_matmul(x, w, compute_format="int8"), (w, x), 1)
