"""A dense convolution, for `pk.accelerate`. It is not exported.

The portable form is XLA's own convolution, so a platform with no kernel loses nothing.
"""

import functools
import math
from typing import Any

import jax

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._ops.define import op
from portakern._ops.depthwise_conv import Padding, Steps

_OPTIONS = "strides", "padding", "dilation", "input_dilation"


@functools.partial(jax.jit, static_argnames=(*_OPTIONS, "implementation"), inline=True)
def conv(
    x: jax.Array,
    w: jax.Array,
    *,
    strides: Steps,
    padding: Padding,
    dilation: Steps,
    input_dilation: Steps | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x` is [B, *space, C] and `w` [*window, C, N], of one dtype, with 1 to 3 spatial axes.

    `input_dilation` spreads `x` out with zeros, as a transposed convolution does.
    """
    options = dict(zip(_OPTIONS, (strides, padding, dilation, input_dilation), strict=True))
    return dispatch(CONV, implementation, x=x, w=w, **options)[0]


def _conv(
    x: jax.Array,
    w: jax.Array,
    *,
    strides: Steps = (),
    padding: Padding = (),
    dilation: Steps = (),
    input_dilation: Steps | None = None,
) -> jax.Array:
    space = "DHW"[-len(strides) :]
    layouts = f"N{space}C", f"{space}IO", f"N{space}C"
    return jax.lax.conv_general_dilated(x, w, strides, padding, input_dilation, dilation, layouts)


def _result_types(x: jax.Array, w: jax.Array, **options: Any) -> list[jax.ShapeDtypeStruct]:
    steps = (options[name] for name in ("strides", "padding", "input_dilation", "dilation"))
    space = jax.lax.reduce_window_shape_tuple(x.shape[1:-1], w.shape[:-2], *steps)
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
    work=lambda x, w, strides, **_: x.size // x.shape[-1] * w.size // math.prod(strides),
    probes=f"{__name__}.probes:probes",
    result_types=_result_types,
)
