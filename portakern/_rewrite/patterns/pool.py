"""Max pooling, and the sums of average pooling."""

import jax

from portakern._ops.pool import pool
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.match import Match, Operands, Pattern, type_name
from portakern._rewrite.terms import FLOATS, Term


def _find(term: Term) -> Match:
    node, params = term.node, term.node.params
    (x,), reduction = node.inputs, node.name.removeprefix("reduce_window_")
    window, strides = tuple(params["window_dimensions"]), tuple(params["window_strides"])
    padding = tuple(map(tuple, params["padding"]))
    is_dilated = any(step != 1 for step in (*params["base_dilation"], *params["window_dilation"]))
    # Average pooling may count each window's values by pooling ones, which XLA can fold.
    if is_dilated or x.dtype not in FLOATS or term.constants.number(x) is not None or not x.shape:
        raise Mismatch

    def compute(operands: Operands) -> jax.Array:
        return pool(
            operands[x], reduction=reduction, window=window, strides=strides, padding=padding
        )

    detail = f"{reduction} of {type_name(x.dtype, *x.shape)} over {'x'.join(map(str, window))}"
    return Match(term.value, [x], compute, detail)


POOL = Pattern("pool", ("reduce_window_max", "reduce_window_sum"), _find)
