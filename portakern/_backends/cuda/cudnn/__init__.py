"""Attention and its gradient in cuDNN."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda import attention as mosaic
from portakern._backends.cuda import chips, limits
from portakern._backends.cuda.cudnn import library
from portakern._backends.cuda.cudnn.masks import Masks, bias_shape, masks_of
from portakern.extend import Call, Kernel, Slower

_MOST_BLOCKS = 65_535  # the batch and the heads are axes of CUDA's grid
_MOST_BIAS_ELEMENTS = 1 << 28


def _supports(call: Call) -> str | None:
    if (chip := chips.chip_of(call)).capability < chips.AMPERE:
        return f"it needs an Ampere or later GPU, not {chip}"
    if reason := limits.objection(call, limits.HALVES) or limits.scale_objection(call):
        return reason
    (batch, queries, heads, size), (_, keys, _, value_size) = (a.shape for a in call.arrays[::2])
    if min(queries, keys) == 1:
        return "it takes more than one query and one key"
    if max(batch, heads) > _MOST_BLOCKS:
        return f"it takes at most {_MOST_BLOCKS} sequences and heads"
    if reason := library.objection(chip):
        return reason
    if max(size, value_size) > (largest := library.largest_head(chip)):
        return f"it takes heads of at most {largest} with this chip and cuDNN"
    return _bias_objection(call)


def _bias_objection(call: Call) -> str | None:
    if (shape := bias_shape(call.arrays[0], call.arrays[1], call.options)) is None:
        return None
    if reason := limits.size_objection(shape):
        return reason
    given = [call.options[name].size for name in ("bias", "mask") if call.options[name] is not None]
    if math.prod(shape) > max([_MOST_BIAS_ELEMENTS, *given]):
        return Slower(f"it would write these masks out as a bias of shape {shape}")
    if not given and mosaic.KERNEL.supports and mosaic.KERNEL.supports(call) is None:
        return Slower("it would write these masks out as a bias, which mosaic_gpu does not")
    return None


def _configure(call: Call) -> list[dict[str, Any]]:
    _, key, value = call.arrays
    return [library.head_settings(chips.chip_of(call), key.shape[3], value.shape[3])]


class _Attention:
    """One call, whose arrays are cleared where nothing may count, and padded as cuDNN needs."""

    def __init__(
        self, query: Any, key: Any, value: Any, *, key_size: int, value_size: int, **options: Any
    ) -> None:
        self.arrays, self.scale = (query, key, value), options["scale"]
        self.masks: Masks = masks_of(query, key, options)
        # With a bias, the backward pass takes only even lengths.
        unit = 1 if self.masks.bias is None else 2
        self.queries, self.keys = (round_up(a.shape[1], unit) for a in (query, key))
        self.key_size, self.value_size = key_size, value_size

    def forward(self, *, with_residual: bool) -> tuple[jax.Array, jax.Array | None]:
        """The residual is cuDNN's own, [B, T, N], which lacks the shift of the bias."""
        query, _, value = self.arrays
        out, *stats = self._run("fwd", is_training=with_residual)
        out = _cleared(out[:, : query.shape[1], :, : value.shape[3]], self.masks.blind)
        return out, stats[0].mT[:, : query.shape[1]] if stats else None

    def backward(self, cotangent: Any, out: Any, residual: Any) -> tuple[jax.Array, ...]:
        # A blind query then has finite weights and no gradient in them, so it adds to no key's.
        residual = _cleared(residual, self.masks.blind)
        found = self._run(
            "bwd",
            activation=_padded(residual, self.queries, residual.shape[2]).mT,
            fwd_output=_padded(out, self.queries, self.value_size),
            grad_output=self._by_query(cotangent, self.value_size),
        )
        hidden = self.masks.blind, self.masks.unseen, self.masks.unseen
        return tuple(
            _cleared(gradient[:, : array.shape[1], :, : array.shape[3]], where)
            for gradient, array, where in zip(found, self.arrays, hidden, strict=True)
        )

    def _by_query(self, array: jax.Array, size: int) -> jax.Array:
        return _padded(_cleared(array, self.masks.blind), self.queries, size)

    def _run(self, direction: str, **more: Any) -> Any:
        (query, key, value), masks = self.arrays, self.masks
        # A weight of 0 does not cancel a NaN.
        key = _padded(_cleared(key, masks.unseen), self.keys, self.key_size)
        value = _padded(_cleared(value, masks.unseen), self.keys, self.value_size)
        return library.run(
            direction,
            (self._by_query(query, self.key_size), key, value),
            scale=self.scale,
            is_causal=masks.is_causal,
            window=masks.window,
            lengths=masks.lengths,
            bias=masks.padded_bias(self.queries, self.keys),
            **more,
        )


def _cleared(array: jax.Array, where: Any, fill: float = 0) -> jax.Array:
    """`where` is None, or booleans for the leading axes."""
    if where is None:
        return array
    return jnp.where(jnp.expand_dims(where, range(where.ndim, array.ndim)), fill, array)


def _padded(array: jax.Array, length: int, size: int) -> jax.Array:
    """Zeros fill the second axis to `length`, and the last to `size`."""
    shape = (array.shape[0], length, *array.shape[2:-1], size)
    widths = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
    return array if shape == array.shape else jnp.pad(array, widths)


def _forward(*arrays: Any, return_residual: bool, gradients: bool, **options: Any) -> Any:
    call = _Attention(*arrays, **options)
    out, residual = call.forward(with_residual=return_residual)
    if residual is None:
        return out
    residual = residual if call.masks.shift is None else residual + call.masks.shift
    return out, _cleared(residual, call.masks.blind, -math.inf)


def _backward(cotangent: Any, saved: Any, *arrays: Any, gradients: bool, **options: Any) -> Any:
    """The portable form gives the bias's gradient, and all of them where cuDNN has none."""
    if not gradients:
        return ()
    call = _Attention(*arrays, **options)
    # A large shift has swallowed the rest of the saved residual.
    out, residual = saved if call.masks.shift is None else call.forward(with_residual=True)
    return call.backward(cotangent, out, residual)


KERNEL = Kernel(
    "dot_product_attention",
    name="cudnn",
    forward=_forward,
    backward=_backward,
    options=(
        "bias",
        "mask",
        "scale",
        "is_causal",
        "query_seq_lengths",
        "key_value_seq_lengths",
        "local_window_size",
        "return_residual",
        "query_offset",
        "segment_ids",
    ),
    supports=_supports,
    configure=_configure,
    verify=True,
    sources=library.sources,
)
