"""`depthwise_conv` and `pool` on the CPU."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends.cpu import library
from portakern.extend import Call, Kernel, Slower

Steps = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
_AXES = 3
_FEW_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class Windows:
    """Each field has an entry for each spatial axis of arrays [B, *space, C]."""

    window: Steps
    strides: Steps
    padding: Padding
    dilation: Steps

    @property
    def numbers(self) -> list[int]:
        before = (pair[0] for pair in self.padding)
        axes = zip(self.window, self.strides, self.dilation, before, strict=True)
        return [number for axis in axes for number in axis]

    def objection(self) -> str | None:
        if all(isinstance(n, int) and abs(n) < 2**31 for n in self.numbers):
            return None
        return "its windows must be given by 32-bit integers"

    def result(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        space = jax.lax.reduce_window_shape_tuple(
            x.shape[1:-1], self.window, self.strides, self.padding, None, self.dilation
        )
        return jax.ShapeDtypeStruct((x.shape[0], *space, x.shape[-1]), x.dtype)

    def call(self, handler: str, result: Any, *operands: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct(result.shape, result.dtype)
        return library.call(handler, result, *operands, windows=np.array(self.numbers, np.int32))


def _as_taps(w: jax.Array) -> jax.Array:
    return w.reshape(math.prod(w.shape[:-1]), w.shape[-1])


def _convolve(x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
    windows = Windows(w.shape[:-1], **options)
    return windows.call("depthwise_conv", windows.result(x), x, _as_taps(w))


def _convolve_backward(
    cotangent: jax.Array, saved: Any, x: jax.Array, w: jax.Array, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """In two calls, so that XLA drops the one that is not needed."""
    windows, taps = Windows(w.shape[:-1], **options), _as_taps(w)
    sums = jax.ShapeDtypeStruct(taps.shape, jnp.float32)
    d_w = windows.call("depthwise_weight_gradient", sums, x, cotangent)
    d_x = windows.call("depthwise_input_gradient", x, cotangent, taps)
    return d_x, d_w.reshape(w.shape).astype(w.dtype)


def _convolution_objection(call: Call) -> str | None:
    windows = Windows(call.arrays[1].shape[:-1], **call.options)
    return library.objection(call, call.arrays) or windows.objection()


class _Pooling:
    """Sees an array of any layout as [B, *space, C]."""

    def __init__(self, x: Any, window: Steps, strides: Steps, padding: Padding) -> None:
        each = enumerate(zip(window, strides, padding, strict=True))
        pooled = [axis for axis, entries in each if entries != (1, 1, (0, 0))] or [0]
        self.space = space = slice(pooled[0], pooled[-1] + 1)
        self.windows = Windows(
            window[space], strides[space], padding[space], (1,) * len(window[space])
        )
        self._leading, self._trailing = x.shape[: space.start], x.shape[space.stop :]
        self.is_channels_first = bool(self._leading) and not self._trailing
        if self.is_channels_first:
            self._batch, self.channels = math.prod(self._leading[:-1]), self._leading[-1]
        else:
            self._batch, self.channels = math.prod(self._leading), math.prod(self._trailing)

    @property
    def has_few_channels(self) -> bool:
        return isinstance(self.channels, int) and self.channels < _FEW_CHANNELS

    def arranged(self, array: jax.Array) -> jax.Array:
        space = array.shape[self.space]
        if self.is_channels_first:
            array = jnp.moveaxis(array, self.space.start - 1, -1)
        return array.reshape(self._batch, *space, self.channels)

    def restored(self, array: jax.Array) -> jax.Array:
        space = array.shape[1:-1]
        if self.is_channels_first:
            array = jnp.moveaxis(array, -1, 1)
        return array.reshape(*self._leading, *space, *self._trailing)

    def ones(self) -> jax.Array:
        """A sum is a depthwise convolution with these."""
        return jnp.ones((math.prod(self.windows.window), self.channels), jnp.float32)


def _pool(x: jax.Array, *, reduction: str, **geometry: Any) -> jax.Array:
    pooling = _Pooling(x, **geometry)
    if pooling.is_channels_first or pooling.has_few_channels:
        # Only the gradient is slow enough in XLA to repay a transpose, or idle lanes.
        start, combine = (-np.inf, jax.lax.max) if reduction == "max" else (0, jax.lax.add)
        sizes = geometry["window"], geometry["strides"], geometry["padding"]
        return jax.lax.reduce_window(x, np.array(start, x.dtype), combine, *sizes)
    windows, images = pooling.windows, pooling.arranged(x)
    if reduction == "sum":
        out = windows.call("depthwise_conv", windows.result(images), images, pooling.ones())
    else:
        images = images.astype(jnp.float32)
        out = windows.call("max_pool", windows.result(images), images)
    return pooling.restored(out).astype(x.dtype)


def _pool_backward(
    cotangent: jax.Array, saved: Any, x: jax.Array, *, reduction: str, **geometry: Any
) -> jax.Array:
    pooling = _Pooling(x, **geometry)
    images, d_out = pooling.arranged(x), pooling.arranged(cotangent)
    if reduction == "sum":
        d_x = pooling.windows.call("depthwise_input_gradient", images, d_out, pooling.ones())
    else:
        images, d_out = images.astype(jnp.float32), d_out.astype(jnp.float32)
        d_x = pooling.windows.call("max_pool_backward", images, images, d_out)
    return pooling.restored(d_x).astype(x.dtype)


def _pool_objection(call: Call) -> str | None:
    geometry = dict(call.options)
    is_sum, pooling = geometry.pop("reduction") == "sum", _Pooling(call.arrays[0], **geometry)
    windows = pooling.windows
    if len(windows.window) > _AXES:
        return f"it pools over at most {_AXES} neighbouring axes"
    if reason := library.objection(call, call.arrays) or windows.objection():
        return reason
    is_apart = all(size <= step for size, step in zip(windows.window, windows.strides, strict=True))
    is_across_channels = pooling.is_channels_first and len(windows.window) == 1
    if is_sum and (is_apart or pooling.has_few_channels or is_across_channels):
        return Slower("XLA is as fast for sums with no overlap, few channels or only the last axis")
    return None


KERNELS = [
    Kernel(
        "depthwise_conv",
        name="native",
        forward=_convolve,
        backward=_convolve_backward,
        options=("strides", "padding", "dilation"),
        supports=_convolution_objection,
    ),
    Kernel(
        "pool",
        name="native",
        forward=_pool,
        backward=_pool_backward,
        options=("reduction", "window", "strides", "padding"),
        supports=_pool_objection,
    ),
]
