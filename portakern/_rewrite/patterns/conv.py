"""A dense convolution in float32, transposed or not, in any layout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops.conv import conv
from portakern._ops.depthwise_conv import MOST_AXES
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Role
from portakern._rewrite.match import Match, Operands, Pattern, is_on_mesh, precision_of, type_name
from portakern._rewrite.patterns.depthwise_conv import channels_last
from portakern._rewrite.patterns.narrowed import convolution_choice
from portakern._rewrite.terms import Term


def _find(term: Term) -> Match:
    node, params = term.node, term.node.params
    image, kernel = node.inputs
    # Each of these lists the batch or the outputs, then the channels, then the spatial axes.
    ours, theirs, result = params["dimension_numbers"]
    ones = params["feature_group_count"], params["batch_group_count"]
    if (
        any(count != 1 for count in ones)
        or not 1 <= len(ours) - 2 <= MOST_AXES
        or any(value.dtype != jnp.float32 for value in (image, kernel, term.value))
        or not all(isinstance(n, int | np.integer) for pair in params["padding"] for n in pair)
        or kernel.role == Role.QUANTIZED
        or is_on_mesh(image, kernel)
        or (choice := convolution_choice(node)).format
    ):
        raise Mismatch
    padding = tuple((int(before), int(after)) for before, after in params["padding"])
    names = "window_strides", "rhs_dilation", "lhs_dilation"
    strides, dilation, spread = (tuple(map(int, params[name])) for name in names)
    options: dict[str, Any] = {"strides": strides, "padding": padding, "dilation": dilation}
    precision = precision_of(node)

    def compute(operands: Operands) -> jax.Array:
        x = jnp.transpose(operands[image], channels_last(ours))
        w = jnp.transpose(operands[kernel], (*theirs[2:], theirs[1], theirs[0]))
        with precision():
            y = conv(x, w, input_dilation=spread if max(spread) > 1 else None, **options)
        return y.transpose(np.argsort(channels_last(result)).tolist())

    detail = choice.after(f"by {type_name('float32', *kernel.shape)}")
    return Match(term.value, [image, kernel], compute, detail)


CONV = Pattern("dense_conv", ("conv_general_dilated",), _find)
