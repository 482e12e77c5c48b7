"""The twins in PyTorch of the models in sequences.py."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from .sequences import CHOSEN, DROPOUT
from .torch_layers import (
    Attention,
    CausalConv,
    Weights,
    embedding,
    layer_norm,
    layers,
    linear,
    mlp,
    parameter,
    rms_norm,
)


class GPT(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.embed, self.positions = embedding(weights["Embed_0"]), parameter(weights["positions"])
        attention = functools.partial(Attention, dropout=DROPOUT, causal=True)
        self.attentions = layers(attention, weights, "MultiHeadAttention")
        self.mlps, self.dropout = layers(mlp, weights, "MLP"), nn.Dropout(DROPOUT)
        self.norms = layers(layer_norm, weights, "LayerNorm")

    def forward(self, tokens: Tensor) -> Tensor:
        x, norms = self.dropout(self.embed(tokens) + self.positions), iter(self.norms)
        for attention, feed in zip(self.attentions, self.mlps, strict=True):
            x = x + self.dropout(attention(next(norms)(x)))
            x = x + self.dropout(feed(next(norms)(x)))
        return functional.linear(next(norms)(x), self.embed.weight)


class BERT(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.embed, self.positions = embedding(weights["Embed_0"]), parameter(weights["positions"])
        self.attentions = layers(lambda w: Attention(w, DROPOUT), weights, "MultiHeadAttention")
        self.mlps = layers(lambda w: mlp(w, "none"), weights, "MLP")
        self.norms, self.dropout = layers(layer_norm, weights, "LayerNorm"), nn.Dropout(DROPOUT)
        self.pool, self.head = layers(linear, weights, "Dense")

    def forward(self, tokens: Tensor) -> Tensor:
        norms, mask = iter(self.norms), (tokens > 0)[:, None, None]
        x = self.dropout(next(norms)(self.embed(tokens) + self.positions))
        for attention, feed in zip(self.attentions, self.mlps, strict=True):
            x = next(norms)(x + self.dropout(attention(x, mask)))
            x = next(norms)(x + self.dropout(feed(x)))
        return self.head(self.dropout(self.pool(x[:, 0]).tanh()))


class Experts(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.router = linear(weights["Dense_0"])
        self.experts = nn.ModuleList(
            GatedMLP({f"Dense_{i}": {"kernel": w} for i, w in enumerate(kernels)}, nn.SiLU())
            for kernels in zip(weights["gate"], weights["up"], weights["down"], strict=True)
        )

    @torch.compiler.disable  # Its shapes depend on the data.
    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        logits, chosen = self.router(rows).topk(CHOSEN)
        order = chosen.ravel().argsort()
        sizes = chosen.ravel().bincount(minlength=len(self.experts)).tolist()
        groups = zip(self.experts, rows[order // CHOSEN].split(sizes), strict=True)
        outputs = torch.cat([expert(group) for expert, group in groups])[order.argsort()]
        mixed = logits.softmax(-1)[..., None] * outputs.unflatten(0, (-1, CHOSEN))
        return mixed.sum(1).view_as(x)


class GatedMLP(nn.Module):
    def __init__(self, weights: Weights, activation: nn.Module) -> None:
        super().__init__()
        self.gate, self.up, self.down = layers(linear, weights, "Dense")
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x))


@torch.compiler.disable  # It would unroll the loop, and take minutes.
def scan(decay: Tensor, inputs: Tensor) -> Tensor:
    """PyTorch has no stock scan with a gradient, so this is a loop, as in Transformers."""
    states = [torch.zeros_like(inputs[:, 0])]
    for factor, added in zip(decay.unbind(1), inputs.unbind(1), strict=True):
        states.append(torch.addcmul(added, factor, states[-1]))
    return torch.stack(states[1:], 1)


class MambaBlock(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.into, self.select, self.step, self.out = layers(linear, weights, "Dense")
        self.conv = CausalConv(weights["Conv_0"])
        self.log_a, self.skip = parameter(weights["log_a"]), parameter(weights["skip"])

    def forward(self, x: Tensor) -> Tensor:
        x, gate = self.into(x).chunk(2, -1)
        x, count = functional.silu(self.conv(x)), self.log_a.shape[1]
        step, b, c = self.select(x).split([self.step.in_features, count, count], -1)
        step = functional.softplus(self.step(step))
        decay = (step[..., None] * -self.log_a.exp()).exp()
        states = scan(decay, (step * x)[..., None] * b[:, :, None])
        y = (states @ c[..., None]).squeeze(-1) + x * self.skip
        return self.out(y * functional.silu(gate))


class RecurrentBlock(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.gate, self.into, self.forget, self.admit, self.out = layers(linear, weights, "Dense")
        self.conv, self.rate = CausalConv(weights["Conv_0"]), parameter(weights["rate"])

    def forward(self, x: Tensor) -> Tensor:
        gate, x = functional.gelu(self.gate(x), approximate="tanh"), self.conv(self.into(x))
        decay = (-8 * functional.softplus(self.rate) * self.forget(x).sigmoid()).exp()
        return self.out(scan(decay, x * self.admit(x).sigmoid() * (1 - decay**2).sqrt()) * gate)


class Decoder(nn.Module):
    """Residual blocks, each behind an RMSNorm. With no head of its own, it ties the embedding."""

    def __init__(self, weights: Weights, *kinds: nn.ModuleList) -> None:
        super().__init__()
        self.embed, self.norms = embedding(weights["Embed_0"]), layers(rms_norm, weights, "RMSNorm")
        self.blocks = nn.ModuleList(block for layer in zip(*kinds, strict=True) for block in layer)
        self.head = parameter(weights["Dense_0"]["kernel"].T) if "Dense_0" in weights else None

    def forward(self, tokens: Tensor) -> Tensor:
        x, norms = self.embed(tokens), iter(self.norms)
        for block in self.blocks:
            x = x + block(next(norms)(x))
        head = self.embed.weight if self.head is None else self.head
        return functional.linear(next(norms)(x), head)


def mixture_of_experts(weights: Weights) -> Decoder:
    attentions = layers(lambda w: Attention(w, causal=True), weights, "MultiHeadAttention")
    return Decoder(weights, attentions, layers(Experts, weights, "Experts"))


def mamba(weights: Weights) -> Decoder:
    return Decoder(weights, layers(MambaBlock, weights, "MambaBlock"))


def hawk(weights: Weights) -> Decoder:
    mlps = layers(lambda w: GatedMLP(w, nn.GELU("tanh")), weights, "GatedMLP")
    return Decoder(weights, layers(RecurrentBlock, weights, "RecurrentBlock"), mlps)
