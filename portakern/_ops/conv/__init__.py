"""A dense convolution, for `pk.accelerate`. It is not exported.

The portable form is XLA's own convolution, so a platform with no kernel loses nothing.
"""

import functools
from typing import Any

import jax

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._ops.define import op
from portakern._ops.depthwise_conv import Padding, Steps


@functools.partial(
    jax.jit, static_argnames=("strides", "padding", "dilation", "implementation"), inline=True
)
def conv(
    x: jax.Array,
    w: jax.Array,
    *,
    strides: Steps,
    padding: Padding,
    dilation: Steps,
    implementation: str | None = None,
) -> jax.Array:
    """`x` is [B, *space, C] and `w` [*window, C, N], of one dtype, with 1 to 3 spatial axes."""
    options = {"strides": strides, "padding": padding, "dilation": dilation}
    return dispatch(CONV, implementation, x=x, w=w, **options)[0]


def _conv(
    x: jax.Array, w: jax.Array, *, strides: Steps = (), padding: Padding = (), dilation: Steps = ()
) -> jax.Array:
    space = "DHW"[-len(strides) :]
    layouts = f"N{space}C", f"{space}IO", f"N{space}C"
    return jax.lax.conv_general_dilated(x, w, strides, padding, None, dilation, layouts)


def _result_types(x: jax.Array, w: jax.Array, **options: Any) -> list[jax.ShapeDtypeStruct]:
    window = w.shape[:-2], options["strides"], options["padding"], None, options["dilation"]
    space = jax.lax.reduce_window_shape_tuple(x.shape[1:-1], *window)
    return [jax.ShapeDtypeStruct((x.shape[0], *space, w.shape[-1]), x.dtype)]


def _axes(x: jax.Array, **_: Any) -> Any:
    space = (None,) * (x.ndim - 2)
    operands = {"x": (BATCH, *space, "depth"), "w": (*space, "depth", "columns")}
    return operands, [(BATCH, *space, "columns")]


CONV = op(
    _conv,
    name="dense_conv",
    interface=conv,
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    result_types=_result_types,
)
