"""A convolution with as many groups as channels, in any layout."""

import math
from typing import Any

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
from portakern._rewrite.platforms import only_on_the_cpu
from portakern._rewrite.terms import Term

_MOST_GROWTH = 4


def _find(term: Term) -> Match:
    node, params = term.node, term.node.params
    image, kernel = node.inputs
    # Each of these lists the batch or the outputs, then the channels, then the spatial axes.
    ours, theirs, _ = params["dimension_numbers"]
    channels, groups = image.shape[ours[1]], params["feature_group_count"]
    if groups == 1 or groups != channels or not 1 <= len(ours) - 2 <= MOST_AXES:
        raise Mismatch
    if any(step != 1 for step in params["lhs_dilation"]):
        raise Leave("it is a transposed convolution, and the op does not dilate its input")
    results, padding = kernel.shape[theirs[0]], params["padding"]
    if results == channels:
        image, padding = _without_zeros(term, image, ours, padding)
    elif math.prod(params["window_strides"]) > _MOST_GROWTH:
        raise Leave("its strides are too long to repeat its input for each of a channel's results")
    if not all(isinstance(size, int | np.integer) for pair in padding for size in pair):
        raise Leave("its padding depends on a symbolic size")
    dtype, precision = float_type(image, kernel, term), precision_of(node)
    window = [kernel.shape[d] for d in theirs[2:]]

    def compute(operands: Operands) -> jax.Array:
        with precision():
            if results != channels:
                return only_on_the_cpu(_convolve, node, operands)
            given = params | {"padding": padding, "preferred_element_type": term.dtype}
            return _convolve(operands[image], operands[kernel], **given)

    detail = f"{type_name(dtype, *image.shape)} by {type_name(kernel.dtype, *window, results)}"
    detail += "" if results == channels else ", on the CPU"
    return Match(term.value, [image, kernel], compute, detail)


def _convolve(image: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array:
    """With a channel multiplier, each channel of the image is repeated for its results."""
    ours, theirs, result = params["dimension_numbers"]
    dtype = params["preferred_element_type"] or image.dtype
    x = jnp.transpose(image, channels_last(ours)).astype(jnp.result_type(image, kernel, dtype))
    w = jnp.transpose(kernel, (*theirs[2:], theirs[0], theirs[1])).squeeze(-1)
    if w.shape[-1] != x.shape[-1]:
        x = jnp.repeat(x, w.shape[-1] // x.shape[-1], -1)
    strides, padding, dilation = (params[n] for n in ("window_strides", "padding", "rhs_dilation"))
    y = depthwise_conv(x, w, strides=strides, padding=padding, dilation=dilation)
    return y.astype(dtype).transpose(np.argsort(channels_last(result)).tolist())


def channels_last(order: tuple[int, ...]) -> tuple[int, ...]:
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
