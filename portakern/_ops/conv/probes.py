"""The calls of `conv` that are tuned."""

import functools
from collections.abc import Iterator

from portakern._ops.conv import conv
from portakern._trials.probe import Floats, Model, Probe


def probes(model: Model, dtype: str) -> Iterator[Probe]:
    """That of a ResNet's second stage."""
    centred = functools.partial(conv, strides=(1, 1), padding=((1, 1), (1, 1)), dilation=(1, 1))
    images = Floats((max(model.rows[-1] // 256, 1), 28, 28, 128), dtype)
    yield Probe("dense_conv", centred, (images, Floats((3, 3, 128, 128), dtype, 9 * 128)), 2)
