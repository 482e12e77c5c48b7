"""PyTorch's stock layers, each holding the weights of a Flax layer."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .images import GROUPS

Weights = Mapping[str, Any]
_EPSILON = 1e-6


def each(weights: Weights, kind: str) -> list[Weights]:
    """The layers of one class, in the order in which Flax made them."""
    count = sum(name.startswith(f"{kind}_") for name in weights)
    return [weights[f"{kind}_{index}"] for index in range(count)]


def layers(make: Callable[[Weights], nn.Module], weights: Weights, kind: str) -> nn.ModuleList:
    return nn.ModuleList(map(make, each(weights, kind)))


def parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(np.ascontiguousarray(array)))


def _holding(layer: nn.Module, weight: np.ndarray, bias: np.ndarray | None = None) -> nn.Module:
    layer.weight = parameter(weight)
    layer.bias = None if bias is None else parameter(bias.ravel())
    return layer


def linear(weights: Weights) -> nn.Module:
    return _holding(nn.Linear(*weights["kernel"].shape), weights["kernel"].T, weights.get("bias"))


def embedding(weights: Weights) -> nn.Module:
    return nn.Embedding.from_pretrained(torch.tensor(weights["embedding"]), freeze=False)


def layer_norm(weights: Weights) -> nn.Module:
    layer = nn.LayerNorm(len(weights["scale"]), _EPSILON)
    return _holding(layer, weights["scale"], weights["bias"])


def rms_norm(weights: Weights) -> nn.Module:
    return _holding(nn.RMSNorm(len(weights["scale"]), _EPSILON), weights["scale"])


def group_norm(weights: Weights) -> nn.Module:
    layer = nn.GroupNorm(GROUPS, len(weights["scale"]), _EPSILON)
    return _holding(layer, weights["scale"], weights["bias"])


def conv(weights: Weights, stride: int = 1) -> nn.Module:
    """An odd window is padded, and one input to each output means depthwise."""
    window, _, inputs, outputs = weights["kernel"].shape
    groups, padding = outputs if inputs == 1 else 1, window // 2 * (window % 2)
    layer = nn.Conv2d(inputs * groups, outputs, window, stride, padding, groups=groups)
    layer = _holding(layer, weights["kernel"].transpose(3, 2, 0, 1), weights.get("bias"))
    return layer.to(memory_format=torch.channels_last)


def conv_norm(weights: Weights, stride: int = 1) -> nn.Module:
    norm = weights["BatchNorm_0"]
    layer = _holding(nn.BatchNorm2d(len(norm["scale"])), norm["scale"], norm["bias"])
    layer.running_mean, layer.running_var = torch.tensor(norm["mean"]), torch.tensor(norm["var"])
    return nn.Sequential(conv(weights["Conv_0"], stride), layer)


def mlp(weights: Weights, approximate: str = "tanh") -> nn.Module:
    up, down = layers(linear, weights, "Dense")
    return nn.Sequential(up, nn.GELU(approximate), down)


class CausalConv(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        window, _, width = weights["kernel"].shape
        layer = nn.Conv1d(width, width, window, padding=window - 1, groups=width)
        self.conv = _holding(layer, weights["kernel"].T, weights["bias"])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(x.mT)[..., : x.shape[1]].mT


class Attention(nn.Module):
    def __init__(self, weights: Weights, dropout: float = 0, causal: bool = False) -> None:
        super().__init__()
        width, self.heads, _ = weights["query"]["kernel"].shape
        self.dropout, self.causal = dropout, causal
        parts = [weights[name] for name in ("query", "key", "value")]
        joined = {name: np.stack([part[name] for part in parts], -3) for name in parts[0]}
        self.joined = linear(joined | {"kernel": joined["kernel"].reshape(width, -1)})
        self.out = linear(weights["out"] | {"kernel": weights["out"]["kernel"].reshape(-1, width)})

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        arrays = self.joined(x).unflatten(-1, (3, self.heads, -1)).transpose(1, 3).unbind(2)
        dropout = self.dropout if self.training else 0.0
        y = functional.scaled_dot_product_attention(*arrays, mask, dropout, self.causal)
        return self.out(y.transpose(1, 2).flatten(2))
