"""`conv`, `dense` and `mlp` on the CPU, in float32."""

from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.cpu import library, weights
from portakern._backends.cpu.weights import as_rows
from portakern._backends.cpu.windows import Steps, Windows
from portakern.extend import ACTIVATIONS, Call, Kernel, Slower

# As the columns of a product, this many would leave most of a vector idle.
_FEW_CHANNELS = 4


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _windows(w: Any, input_dilation: Steps | None, **options: Any) -> Windows:
    """For a transposed convolution, those of the one whose input's gradient it is."""
    window, dilation = w.shape[:-2], options["dilation"]
    if input_dilation is None:
        return Windows(window, **options)
    axes = zip(window, dilation, options["padding"], strict=True)
    padding = tuple(((n - 1) * d - before, (n - 1) * d - after) for n, d, (before, after) in axes)
    return Windows(window, input_dilation, padding, dilation)


def _reversed(w: jax.Array) -> jax.Array:
    return jnp.flip(w, range(w.ndim - 2)).swapaxes(-1, -2)


def _convolve(x: jax.Array, w: jax.Array, **options: Any) -> jax.Array:
    steps = (options[name] for name in ("strides", "padding", "input_dilation", "dilation"))
    space = jax.lax.reduce_window_shape_tuple(x.shape[1:-1], w.shape[:-2], *steps)
    windows, out = _windows(w, **options), _floats(x.shape[0], *space, w.shape[-1])
    if options["input_dilation"]:
        return windows.call("conv_input_gradient", out, as_rows(_reversed(w)), x)
    return windows.call("conv", out, x, as_rows(w))


def _convolve_backward(
    cotangent: jax.Array, saved: Any, x: jax.Array, w: jax.Array, **options: Any
) -> tuple[jax.Array | None, jax.Array]:
    windows = _windows(w, **options)
    if options["input_dilation"]:
        taps = as_rows(other := _reversed(w))
        d_other = windows.call("conv_weight_gradient", taps, cotangent, x).reshape(other.shape)
        return windows.call("conv", x, cotangent, taps), _reversed(d_other)
    d_w = windows.call("conv_weight_gradient", as_rows(w), x, cotangent).reshape(w.shape)
    if x.shape[-1] <= _FEW_CHANNELS and max(windows.strides) == 1:
        return None, d_w
    return windows.call("conv_input_gradient", x, as_rows(w), cotangent), d_w


def _forward(
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    *down: jax.Array,
    return_hidden: bool,
    **options: Any,
) -> list[jax.Array]:
    """Of `mlp` if there is a second weight, and else of `dense`."""
    rows, keeps = as_rows(x), return_hidden and options["activation"] != "identity"
    columns = weights.columns(down[0] if down else up, options["transposed"])
    types = _floats(rows.shape[0], columns), _floats(rows.shape[0] if keeps else 0, len(bias))
    results = library.call("mlp", types, rows, up, bias, *down, **options)
    return [each.reshape(*x.shape[:-1], each.shape[1]) for each in results[: 1 + keeps]]


def _first_layer_backward(
    d_hidden: jax.Array, x: jax.Array, up: jax.Array, transposed: bool
) -> tuple[jax.Array, ...]:
    """In separate calls, so that XLA drops those that are not needed."""
    d_x = weights.product(d_hidden, up, None, transposed=not transposed).reshape(x.shape)
    return d_x, weights.weight_gradient(x, d_hidden, up, None, transposed), d_hidden.sum(0)


def _dense_backward(
    cotangent: jax.Array,
    saved: tuple[jax.Array, ...],
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    *,
    activation: str,
    transposed: bool,
    return_hidden: bool,
) -> tuple[jax.Array, ...]:
    if activation != "identity":  # XLA fuses this with what gives the cotangent.
        (cotangent,) = jax.vjp(ACTIVATIONS[activation], saved[1])[1](cotangent)
    return _first_layer_backward(as_rows(cotangent), x, up, transposed)


def _mlp_backward(
    cotangent: jax.Array,
    saved: tuple[jax.Array, jax.Array],
    x: jax.Array,
    up: jax.Array,
    bias: jax.Array,
    down: jax.Array,
    *,
    return_hidden: bool,
    **options: Any,
) -> tuple[jax.Array, ...]:
    known = hidden, d_out = as_rows(saved[1]), as_rows(cotangent)
    d_down = library.call(
        "mlp_down_gradient", _floats(len(bias), d_out.shape[1]), *known, **options
    )
    d_hidden = library.call("mlp_hidden_gradient", _floats(*hidden.shape), *known, down, **options)
    transposed = options["transposed"]
    return *_first_layer_backward(d_hidden, x, up, transposed), d_down.T if transposed else d_down


def _objection(call: Call) -> str | None:
    if others := [array.dtype for array in call.arrays if array.dtype != jnp.float32]:
        return f"it takes float32, not {others[0]}"
    return weights.objection(call, call.arrays[0], call.arrays[1:])


def _convolution_objection(call: Call) -> str | None:
    w, is_transposed = call.arrays[1], call.options["input_dilation"] is not None
    if reason := _objection(call) or _windows(w, **call.options).objection():
        return reason
    if is_transposed and max(call.options["strides"]) > 1:
        return "it takes strides or a dilated input, but not both"
    if w.shape[-1] <= (1 if is_transposed else _FEW_CHANNELS):  # XLA multiplies the zeros too.
        return Slower("XLA is faster for a few outputs")
    return None


KERNELS = [
    Kernel(
        "dense_conv",
        name="native",
        forward=_convolve,
        backward=_convolve_backward,
        options=("strides", "padding", "dilation", "input_dilation"),
        supports=_convolution_objection,
    ),
    *(
        Kernel(
            op,
            name="native",
            forward=_forward,
            backward=backward,
            options=("activation", "transposed", "return_hidden"),
            supports=_objection,
        )
        for op, backward in (("dense_layer", _dense_backward), ("ungated_mlp", _mlp_backward))
    ),
]
