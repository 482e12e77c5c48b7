"""A convolution with as many groups as channels, in any layout."""

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops.depthwise_conv import MOST_AXES, Padding, depthwise_conv
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Value
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    float_type,
    precision_of,
    type_name,
)
from portakern._rewrite.terms import Term


def _find(term: Term) -> Match:
    node, params = term.node, term.node.params
    image, kernel = node.inputs
    # Each of these lists the batch or the outputs, then the channels, then the spatial axes.
    ours, theirs, result = params["dimension_numbers"]
    channels, groups = image.shape[ours[1]], params["feature_group_count"]
    if groups == 1 or groups != channels or not 1 <= len(ours) - 2 <= MOST_AXES:
        raise Mismatch
    if kernel.shape[theirs[0]] != channels:
        raise Leave("it gives several results for each channel, and the op gives one")
    if any(step != 1 for step in params["lhs_dilation"]):
        raise Leave("it is a transposed convolution, and the op does not dilate its input")
    image, padding = _without_zeros(term, image, ours, params["padding"])
    if not all(isinstance(size, int | np.integer) for pair in padding for size in pair):
        raise Leave("its padding depends on a symbolic size")
    dtype, precision = float_type(image, kernel, term), precision_of(node)
    window = [kernel.shape[d] for d in theirs[2:]]

    def compute(operands: Operands) -> jax.Array:
        x = jnp.transpose(operands[image], _channels_last(ours)).astype(dtype)
        w = jnp.transpose(operands[kernel], (*theirs[2:], theirs[0], theirs[1])).squeeze(-1)
        strides, dilation = params["window_strides"], params["rhs_dilation"]
        with precision():
            y = depthwise_conv(x, w, strides=strides, padding=padding, dilation=dilation)
        return y.transpose(np.argsort(_channels_last(result)).tolist())

    detail = f"{type_name(dtype, *image.shape)} by {type_name(kernel.dtype, *window, channels)}"
    return Match(term.value, [image, kernel], compute, detail)


def _channels_last(order: tuple[int, ...]) -> tuple[int, ...]:
    return order[0], *order[2:], order[1]


def _without_zeros(
    term: Term, image: Value, order: tuple[int, ...], padding: Padding
) -> tuple[Value, Padding]:
    """Takes in a `pad` that comes first, as that of Flax's causal convolution does."""
    pad = image.node
    if pad is None or pad.name != "pad" or term.constants.number(pad.inputs[1]) != 0:
        return image, padding
    added = [tuple(pad.params["padding_config"][d]) for d in order]
    is_plain = added[:2] == [(0, 0, 0)] * 2 and all(
        isinstance(low + high, int | np.integer) and min(low, high) >= 0 and not between
        for low, high, between in added
    )
    if not is_plain:
        return image, padding
    pairs = zip(padding, added[2:], strict=True)
    return pad.inputs[0], tuple((own[0] + more[0], own[1] + more[1]) for own, more in pairs)


DEPTHWISE_CONV = Pattern("depthwise_conv", ("conv_general_dilated",), _find)
