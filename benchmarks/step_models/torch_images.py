"""The twins in PyTorch of the models in images.py. Images are stored with their channels last."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .images import SHIFT, WINDOW, relative_positions, shift_mask
from .torch_layers import (
    Attention,
    Weights,
    conv,
    conv_norm,
    each,
    group_norm,
    layer_norm,
    layers,
    linear,
    mlp,
    parameter,
)


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


class ViT(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.patches, self.head = conv(weights["Conv_0"], 16), linear(weights["Dense_0"])
        self.first, self.positions = parameter(weights["first"]), parameter(weights["positions"])
        self.attentions = layers(Attention, weights, "MultiHeadAttention")
        self.mlps = layers(mlp, weights, "MLP")
        self.norms = layers(layer_norm, weights, "LayerNorm")

    def forward(self, images: Tensor) -> Tensor:
        x, norms = self.patches(_channels_first(images)).flatten(2).mT, iter(self.norms)
        x = torch.cat([self.first.expand(len(x), -1, -1), x], 1) + self.positions
        for attention, feed in zip(self.attentions, self.mlps, strict=True):
            x = x + attention(next(norms)(x))
            x = x + feed(next(norms)(x))
        return self.head(next(norms)(x)[:, 0])


class WindowAttention(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.joined, self.out = layers(linear, weights, "Dense")
        self.table, self.index = parameter(weights["table"]), torch.tensor(relative_positions())

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        batch, side, _, width = x.shape
        heads, count = self.table.shape[1], side // WINDOW
        bias = self.table[self.index].permute(2, 0, 1)[None]
        if mask is not None:
            x = x.roll((-SHIFT, -SHIFT), (1, 2))
            bias = (bias + mask[:, None]).repeat(batch, 1, 1, 1)
        x = x.reshape(batch, count, WINDOW, count, WINDOW, width).transpose(2, 3)
        x = self.joined(x.reshape(-1, WINDOW**2, width)).unflatten(-1, (3, heads, -1))
        x = functional.scaled_dot_product_attention(*x.transpose(1, 3).unbind(2), bias)
        x = self.out(x.transpose(1, 2).flatten(2)).view(batch, count, count, WINDOW, WINDOW, width)
        x = x.transpose(2, 3).reshape(batch, side, side, width)
        return x if mask is None else x.roll((SHIFT, SHIFT), (1, 2))


class Swin(nn.Module):
    def __init__(self, weights: Weights, side: int) -> None:
        super().__init__()
        self.patches, self.head = conv(weights["Conv_0"], 4), linear(weights["Dense_0"])
        self.attentions = layers(WindowAttention, weights, "WindowAttention")
        self.mlps, self.mask = layers(mlp, weights, "MLP"), torch.tensor(shift_mask(side // 4))
        self.norms = layers(layer_norm, weights, "LayerNorm")

    def forward(self, images: Tensor) -> Tensor:
        norms = iter(self.norms)
        x = next(norms)(_channels_last(self.patches(_channels_first(images))))
        for layer, (attention, feed) in enumerate(zip(self.attentions, self.mlps, strict=True)):
            x = x + attention(next(norms)(x), self.mask if layer % 2 else None)
            x = x + feed(next(norms)(x))
        return self.head(next(norms)(x).mean((1, 2)))


class ConvNeXt(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        convs, self.mlps = each(weights, "Conv"), layers(mlp, weights, "MLP")
        self.patches = nn.ModuleList(conv(w, len(w["kernel"])) for w in convs[::2])
        self.depthwise = nn.ModuleList(map(conv, convs[1::2]))
        self.gains = nn.ParameterList(map(parameter, each(weights, "gain")))
        self.norms, self.head = layers(layer_norm, weights, "LayerNorm"), linear(weights["Dense_0"])

    def forward(self, x: Tensor) -> Tensor:
        norms = iter(self.norms)
        for layer, feed in enumerate(self.mlps):
            x = next(norms)(_channels_last(self.patches[layer](_channels_first(x))))
            y = next(norms)(_channels_last(self.depthwise[layer](_channels_first(x))))
            x = x + feed(y) * self.gains[layer]
        return self.head(next(norms)(x.mean((1, 2))))


class MobileNet(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        first, *middle, last = each(weights, "ConvNorm")
        self.first, self.last = conv_norm(first, 2), conv_norm(last)
        self.blocks, self.head = nn.ModuleList(), linear(weights["Dense_0"])
        for layer in range(len(middle) // 3):
            up, depthwise, down = middle[3 * layer : 3 * layer + 3]
            steps = conv_norm(up), nn.ReLU6(True), conv_norm(depthwise, 2 - layer % 2)
            self.blocks.append(nn.Sequential(*steps, nn.ReLU6(True), conv_norm(down)))

    def forward(self, images: Tensor) -> Tensor:
        x = functional.relu6(self.first(_channels_first(images)), inplace=True)
        for layer, block in enumerate(self.blocks):
            x = x + block(x) if layer % 2 else block(x)
        return self.head(functional.relu6(self.last(x), inplace=True).mean((2, 3)))


class ResNet(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        convs = each(weights, "ConvNorm")
        self.stem = nn.Sequential(conv_norm(convs.pop(0), 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.blocks, self.skips = nn.ModuleList(), nn.ModuleList()
        while convs:
            stride = 2 if self.blocks else 1
            first, second = conv_norm(convs.pop(0), stride), conv_norm(convs.pop(0))
            self.blocks.append(nn.Sequential(first, nn.ReLU(True), second))
            self.skips.append(conv_norm(convs.pop(0), 2) if stride == 2 else nn.Identity())
        self.head = linear(weights["Dense_0"])

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(_channels_first(images))
        for block, skip in zip(self.blocks, self.skips, strict=True):
            x = (block(x) + skip(x)).relu_()
        return self.head(x.mean((2, 3)))


class TimedBlock(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        convs, norms = layers(conv, weights, "Conv"), layers(group_norm, weights, "GroupNorm")
        self.first = nn.Sequential(norms[0], nn.SiLU(), convs[0])
        self.second = nn.Sequential(norms[1], nn.SiLU(), nn.Dropout(0.1), convs[1])
        self.time, self.skip = linear(weights["Dense_0"]), nn.Sequential(*convs[2:])

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.second(self.first(x) + self.time(time)[..., None, None]) + self.skip(x)


class UNet(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.first, self.last = layers(conv, weights, "Conv")
        self.middle_norm, self.last_norm = layers(group_norm, weights, "GroupNorm")
        self.blocks, self.time = (
            layers(TimedBlock, weights, "TimedBlock"),
            linear(weights["Dense_0"]),
        )
        self.attention = Attention(weights["MultiHeadAttention_0"])

    def forward(self, images: Tensor, times: Tensor) -> Tensor:
        angles = times[:, None] * 2.0 ** torch.arange(8)
        time = functional.silu(self.time(torch.cat([angles.sin(), angles.cos()], -1)))
        x, skips, blocks = self.first(_channels_first(images)), [], iter(self.blocks)
        for _ in range(len(self.blocks) // 2):
            skips.append(next(blocks)(x, time))
            x = functional.avg_pool2d(skips[-1], 2)
        x = x + self.attention(self.middle_norm(x).flatten(2).mT).mT.unflatten(2, x.shape[2:])
        for skip in reversed(skips):
            x = next(blocks)(torch.cat([functional.interpolate(x, scale_factor=2), skip], 1), time)
        return _channels_last(self.last(functional.silu(self.last_norm(x))))
