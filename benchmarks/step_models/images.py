"""Models of images, as Flax's users write them: no portakern, and no thought for its patterns."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .sequences import MLP, heads_of

WINDOW, SHIFT, WINDOW_HEAD_SIZE, GROUPS = 7, 3, 32, 8
_normal = nn.initializers.normal(0.02)


class ViT(nn.Module):
    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.Conv(self.width, (16, 16), 16, "VALID")(images).reshape(len(images), -1, self.width)
        first = self.param("first", _normal, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(first, (len(x), 1, 1)), x], 1)
        x += self.param("positions", _normal, x.shape[1:])
        for _ in range(self.layers):
            x += nn.MultiHeadAttention(heads_of(self.width))(nn.LayerNorm()(x))
            x += MLP()(nn.LayerNorm()(x))
        return nn.Dense(self.classes)(nn.LayerNorm()(x)[:, 0])


def relative_positions() -> np.ndarray:
    """For each pair of places in a window, its row in the table of biases."""
    rows, columns = np.indices((WINDOW, WINDOW)).reshape(2, -1)
    down, across = (p[:, None] - p + WINDOW - 1 for p in (rows, columns))
    return down * (2 * WINDOW - 1) + across


def shift_mask(side: int) -> np.ndarray:
    """For each window, what keeps apart the places that the shift wrapped round."""
    band = np.digitize(np.arange(side), [side - WINDOW, side - SHIFT])
    regions = (3 * band[:, None] + band).reshape(side // WINDOW, WINDOW, -1, WINDOW)
    regions = regions.swapaxes(1, 2).reshape(-1, WINDOW**2)
    return np.where(regions[:, None] == regions[..., None], 0, -100).astype(np.float32)


class WindowAttention(nn.Module):
    shifted: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, side, _, width = x.shape
        heads, count = width // WINDOW_HEAD_SIZE, side // WINDOW
        if self.shifted:
            x = jnp.roll(x, (-SHIFT, -SHIFT), (1, 2))
        x = x.reshape(batch, count, WINDOW, count, WINDOW, width).swapaxes(2, 3)
        x = nn.Dense(3 * width)(x.reshape(-1, WINDOW**2, width))
        query, key, value = x.reshape(len(x), WINDOW**2, 3, heads, -1).transpose(2, 0, 3, 1, 4)
        table = self.param("table", _normal, ((2 * WINDOW - 1) ** 2, heads))
        scores = query * WINDOW_HEAD_SIZE**-0.5 @ key.swapaxes(-1, -2)
        scores += table[relative_positions()].transpose(2, 0, 1)
        if self.shifted:
            masked = scores.reshape(batch, -1, *scores.shape[1:]) + shift_mask(side)[:, None]
            scores = masked.reshape(scores.shape)
        x = (nn.softmax(scores) @ value).swapaxes(1, 2).reshape(-1, WINDOW**2, width)
        x = nn.Dense(width)(x).reshape(batch, count, count, WINDOW, WINDOW, width)
        x = x.swapaxes(2, 3).reshape(batch, side, side, width)
        return jnp.roll(x, (SHIFT, SHIFT), (1, 2)) if self.shifted else x


class Swin(nn.Module):
    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.LayerNorm()(nn.Conv(self.width, (4, 4), 4)(images))
        for layer in range(self.layers):
            x += WindowAttention(shifted=layer % 2 == 1)(nn.LayerNorm()(x))
            x += MLP()(nn.LayerNorm()(x))
        return nn.Dense(self.classes)(nn.LayerNorm()(x).mean((1, 2)))


class ConvNeXt(nn.Module):
    """Each layer is a stage of one block."""

    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for layer in range(self.layers):
            width, patch = self.width << layer, 2 if layer else 4
            x = nn.LayerNorm()(nn.Conv(width, (patch, patch), patch)(x))
            y = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
            x += MLP()(y) * self.param(f"gain_{layer}", _normal, (width,))
        return nn.Dense(self.classes)(nn.LayerNorm()(x.mean((1, 2))))


class ConvNorm(nn.Module):
    width: int
    window: int
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        window, padding = (self.window, self.window), self.window // 2
        x = nn.Conv(
            self.width,
            window,
            self.stride,
            padding,
            feature_group_count=self.groups,
            use_bias=False,
        )(x)
        return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)


class MobileNet(nn.Module):
    """The second version. Every other inverted residual block halves the image."""

    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.relu6(ConvNorm(self.width, 3, 2)(images, train))
        for layer in range(self.layers):
            stride, inner = 2 - layer % 2, 6 * x.shape[-1]
            y = nn.relu6(ConvNorm(inner, 1)(x, train))
            y = nn.relu6(ConvNorm(inner, 3, stride, inner)(y, train))
            y = ConvNorm(stride * x.shape[-1], 1)(y, train)
            x = x + y if stride == 1 else y
        x = nn.relu6(ConvNorm(4 * x.shape[-1], 1)(x, train))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class ResNet(nn.Module):
    """Each layer is a stage of one basic block."""

    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = nn.relu(ConvNorm(self.width, 7, 2)(images, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for layer in range(self.layers):
            width = self.width << layer
            y = nn.relu(ConvNorm(width, 3, 2 if layer else 1)(x, train))
            y = ConvNorm(width, 3)(y, train)
            x = nn.relu(y + (ConvNorm(width, 1, 2)(x, train) if layer else x))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class TimedBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array, train: bool) -> jax.Array:
        y = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(GROUPS)(x)))
        y += nn.Dense(self.width)(time)[:, None, None]
        y = nn.Dropout(0.1, deterministic=not train)(nn.silu(nn.GroupNorm(GROUPS)(y)))
        y = nn.Conv(self.width, (3, 3))(y)
        return y + (x if x.shape == y.shape else nn.Conv(self.width, (1, 1))(x))


class UNet(nn.Module):
    """Predicts an image's noise. Each layer is a level, and the lowest has attention."""

    width: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array, times: jax.Array, train: bool) -> jax.Array:
        angles = times[:, None] * 2.0 ** jnp.arange(8)
        time = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        time = nn.silu(nn.Dense(4 * self.width)(time))
        x, skips = nn.Conv(self.width, (3, 3))(images), []
        for layer in range(self.layers):
            skips.append(TimedBlock(self.width << layer)(x, time, train))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        places = nn.GroupNorm(GROUPS)(x).reshape(len(x), -1, x.shape[-1])
        x += nn.MultiHeadAttention(heads_of(x.shape[-1]))(places).reshape(x.shape)
        for skip in reversed(skips):
            x = jax.image.resize(x, (*skip.shape[:3], x.shape[-1]), "nearest")
            x = TimedBlock(skip.shape[-1])(jnp.concatenate([x, skip], -1), time, train)
        return nn.Conv(self.classes, (3, 3))(nn.silu(nn.GroupNorm(GROUPS)(x)))
