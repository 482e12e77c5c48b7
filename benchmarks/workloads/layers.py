"""Norms, convolutions and pooling. Images have their channels last, in PyTorch too."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch
from timing import PLAIN
from torch.nn import functional

import portakern as pk

from .workload import Workload, beside_pytorch, jax_rivals, normal, with_gradients


def rms_norm(rows: int = 4096, features: int = 4096, backward: bool = True) -> Workload:
    arrays = normal(rows, features), normal(features), normal(rows, features)

    def plain(x: Any, scale: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * scale

    if backward:
        rivals = jax_rivals(with_gradients(pk.rms_norm, 2), with_gradients(plain, 2), [arrays])
    else:
        rivals = jax_rivals(pk.rms_norm, plain, [arrays[:2]])
    passes = 2 if backward else 1
    return Workload(rivals, PLAIN, 5 * passes * rows * features, passes * arrays[0].nbytes)


Shape = tuple[int, ...]


def _channels_first(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x, *others: function(x.movedim(-1, 1), *others).movedim(1, -1)


def group_norm(shape: Shape, backward: bool = False) -> Workload:
    def plain(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        return nn.GroupNorm(32).apply({"params": {"scale": scale, "bias": bias}}, x)

    peer = _channels_first(lambda x, *weights: functional.group_norm(x, 32, *weights, 1e-6))
    forms = lambda x, *weights: pk.group_norm(x, 32, *weights), plain, peer
    arrays = normal(*shape), normal(shape[-1]), normal(shape[-1])
    return beside_pytorch(forms, arrays, 5 * arrays[0].size, backward)


def depthwise_conv(shape: Shape, window: int, stride: int = 1, backward: bool = False) -> Workload:
    """Causal along one axis, and centred along two."""
    count, channels = len(shape) - 2, shape[-1]
    padding = [(window - 1, 0)] if count == 1 else [(window // 2, window // 2)] * 2
    layer = nn.Conv(channels, (window,) * count, stride, padding, 1, 1, channels, use_bias=False)

    def plain(x: jax.Array, w: jax.Array) -> jax.Array:
        return layer.apply({"params": {"kernel": w[..., None, :]}}, x)

    def peer(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        w, conv = w.movedim(-1, 0)[:, None], getattr(functional, f"conv{count}d")
        return conv(x, w, None, stride, padding[0][0], groups=channels)[:, :, : shape[1]]

    ours = functools.partial(pk.depthwise_conv, strides=stride, padding=padding)
    arrays = normal(*shape), normal(*(window,) * count, channels)
    flops = 2 * arrays[0].size * (window / stride) ** count
    return beside_pytorch((ours, plain, _channels_first(peer)), arrays, flops, backward)


def max_pool(shape: Shape, backward: bool = False) -> Workload:
    def plain(x: jax.Array) -> jax.Array:
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))

    peer, x = _channels_first(lambda x: functional.max_pool2d(x, 3, 2, 1)), normal(*shape)
    return beside_pytorch((pk.accelerate(plain), plain, peer), [x], 9 * x.size / 4, backward)


def batch_norm(shape: Shape, backward: bool = False) -> Workload:
    """In training, with the ReLU that follows."""

    def plain(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        averages = dict.fromkeys(("mean", "var"), scale)
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": averages}
        return nn.relu(nn.BatchNorm(False).apply(variables, x, mutable=True)[0])

    peer = _channels_first(lambda x, *w: functional.batch_norm(x, None, None, *w, True).relu_())
    arrays = normal(*shape), normal(shape[-1]), normal(shape[-1])
    work = beside_pytorch((pk.accelerate(plain), plain, peer), arrays, 6 * arrays[0].size, backward)
    # Rounding moves a few of the ReLU's inputs across zero, and their gradients with them.
    return dataclasses.replace(work, tolerance=1e-2) if backward else work
