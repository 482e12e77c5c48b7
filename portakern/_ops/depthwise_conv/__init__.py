"""A convolution of each channel with its own taps."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from portakern._dispatch import dispatch
from portakern._dispatch.op import BATCH
from portakern._ops import arguments as check
from portakern._ops.define import op

Steps = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
MOST_AXES = 3
_PADDINGS = ("SAME", "VALID", "CAUSAL")


def depthwise_conv(
    x: ArrayLike,
    w: ArrayLike,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | Sequence[int]] = "SAME",
    dilation: int | Sequence[int] = 1,
    implementation: str | None = None,
) -> jax.Array:
    """Slides a window over each channel of `x`, and sums it times that channel's taps.

    As in `jax.lax.conv_general_dilated`, the window is not flipped.

    >>> x, w = jnp.arange(1.0, 5.0).reshape(1, 4, 1), jnp.array([[10.0], [1.0]])
    >>> pk.depthwise_conv(x, w, padding="CAUSAL").ravel().tolist()
    [1.0, 12.0, 23.0, 34.0]

    Args:
      x: floats [B, *space, C], with 1 to 3 spatial axes. The result has its dtype.
      w: floats [*window, C].
      strides: the step between windows: an integer, or one for each spatial axis.
      padding: the zeros round `x`. "SAME" and "CAUSAL" give `ceil(size / stride)` results along
        each axis: the first pads both ends, and the second only the start. "VALID" adds none. An
        integer pads every end, and a sequence has an integer or a (before, after) pair for each
        spatial axis. A negative number crops.
      dilation: the step between a window's taps, given as `strides` is.
      implementation: the kernel that must run, or None for the best one.
    """
    image, taps = check.as_array("x", x), check.as_array("w", w)
    count = image.ndim - 2
    if not 1 <= count <= MOST_AXES:
        raise ValueError(
            f"x must have shape [B, *space, C], with 1 to 3 spatial axes; got {image.shape}."
        )
    return _checked(
        check.as_name("implementation", implementation),
        _as_steps("strides", strides, count),
        _as_padding(padding, count),
        _as_steps("dilation", dilation, count),
        image,
        taps,
    )


def _each(value: Any, count: int) -> tuple[Any, ...]:
    """`count` items, of one for all or of a sequence of that many. Otherwise there are none."""
    if not isinstance(value, list | tuple):
        return (value,) * count
    return tuple(value) if len(value) == count else ()


def _as_steps(name: str, value: Any, count: int) -> Steps:
    steps = _each(value, count)
    if not steps or not all(check.is_integer(step) and step > 0 for step in steps):
        raise ValueError(
            f"{name} must be a positive integer, or one for each of x's {count} spatial axes; "
            f"got {value!r}."
        )
    return tuple(map(int, steps))


def _as_padding(value: Any, count: int) -> str | Padding:
    if isinstance(value, str) and value.upper() in _PADDINGS:
        return value.upper()
    pairs = [_each(entry, 2) for entry in _each(value, count)]
    if not pairs or not all(pair and all(map(check.is_integer, pair)) for pair in pairs):
        raise ValueError(
            f"padding must be one of {', '.join(_PADDINGS)}, an integer, or an integer or a pair "
            f"for each of x's {count} spatial axes, as in {[(1, 0)] * count}; got {value!r}."
        )
    return tuple((int(before), int(after)) for before, after in pairs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _checked(
    implementation: str | None,
    strides: Steps,
    padding: str | Padding,
    dilation: Steps,
    x: jax.Array,
    w: jax.Array,
) -> jax.Array:
    check.check_float("x", x)
    check.check_float("w", w)
    if w.ndim != x.ndim - 1 or w.shape[-1] != x.shape[-1] or 0 in w.shape[:-1]:
        raise ValueError(
            f"w must have shape [*window, {x.shape[-1]}], with a positive size for each spatial "
            f"axis of x {x.shape}; got {w.shape}."
        )
    spans, ones = _spans(w, dilation), (1,) * len(strides)

    def pairs(padding: str | Padding) -> Padding:
        if padding == "CAUSAL":
            return tuple((span - 1, 0) for span in spans)
        if isinstance(padding, str):
            return tuple(jax.lax.padtype_to_pads(x.shape[1:-1], spans, strides, padding))
        return padding

    defaults = {"strides": ones, "padding": pairs("SAME"), "dilation": ones}
    options = {"strides": strides, "padding": pairs(padding), "dilation": dilation}
    for size, (before, after) in zip(x.shape[1:-1], pairs(padding), strict=True):
        if isinstance(padded := size + before + after, int) and padded < 0:
            raise ValueError(f"padding must not crop more than x {x.shape} has; got {padding}.")
    return dispatch(DEPTHWISE_CONV, implementation, defaults, x=x, w=w, **options)[0]


def _spans(w: jax.Array, dilation: Steps) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(w.shape[:-1], dilation, strict=True)]


def _depthwise_conv(
    x: jax.Array, w: jax.Array, *, strides: Any = 1, padding: Any = "SAME", dilation: Any = 1
) -> jax.Array:
    if not x.shape[-1]:
        (result,) = _result_types(x, w, strides=strides, padding=padding, dilation=dilation)
        return jnp.zeros(result.shape, result.dtype)
    space, dtype = "DHW"[-len(strides) :], jnp.promote_types(x.dtype, w.dtype)
    y = jax.lax.conv_general_dilated(
        x.astype(dtype),
        w[..., None, :].astype(dtype),
        strides,
        padding,
        rhs_dilation=dilation,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=x.shape[-1],
    )
    return y.astype(x.dtype)


def _result_types(
    x: jax.Array, w: jax.Array, *, strides: Steps, padding: Padding, dilation: Steps
) -> list[jax.ShapeDtypeStruct]:
    axes = zip(x.shape[1:-1], padding, _spans(w, dilation), strides, strict=True)
    space = (
        jax.core.max_dim((size + before + after - span) // stride + 1, 0)
        for size, (before, after), span, stride in axes
    )
    return [jax.ShapeDtypeStruct((x.shape[0], *space, x.shape[-1]), x.dtype)]


def _axes(x: jax.Array, **_: Any) -> Any:
    names = (BATCH, *[None] * (x.ndim - 2), "channels")
    return {"x": names, "w": names[1:]}, [names]


DEPTHWISE_CONV = op(
    _depthwise_conv,
    name="depthwise_conv",
    interface=depthwise_conv,
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    work=lambda x, w, strides, **_: x.size // x.shape[-1] * w.size // math.prod(strides),
    probes=f"{__name__}.probes:probes",
    result_types=_result_types,
)
