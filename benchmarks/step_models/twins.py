"""Each model's steps in PyTorch, from the same weights and data."""

import math
from collections.abc import Callable
from typing import Any

import torch
from flax.traverse_util import flatten_dict, unflatten_dict
from torch import Tensor, nn

from . import LEARNING_RATE, WEIGHT_DECAY, Model, torch_images, torch_sequences

_TWINS: dict[str, Callable[..., nn.Module]] = {
    "GPT": torch_sequences.GPT,
    "BERT": torch_sequences.BERT,
    "ViT": torch_images.ViT,
    "Swin": torch_images.Swin,
    "ConvNeXt": torch_images.ConvNeXt,
    "MobileNet": torch_images.MobileNet,
    "UNet": torch_images.UNet,
    "Mamba": torch_sequences.mamba,
    "ResNet": torch_images.ResNet,
    "MoE": torch_sequences.mixture_of_experts,
    "RG-LRU": torch_sequences.hawk,
}


def _twin(name: str, model: Model) -> tuple[nn.Module, list[Tensor]]:
    merged = {path[1:]: array for path, array in flatten_dict(model.variables).items()}
    side = model.inputs[0].shape[1:2] if name == "Swin" else ()
    return _TWINS[name](unflatten_dict(merged), *side), list(map(torch.tensor, model.inputs))


def inference(name: str, model: Model, compiled: bool) -> Callable[[], Tensor]:
    twin, inputs = _twin(name, model)
    predict = torch.compile(twin.eval(), dynamic=False) if compiled else twin.eval()
    return torch.no_grad()(lambda: predict(*inputs))


def training(name: str, model: Model, compiled: bool, autocast: bool = False) -> Callable[[], Any]:
    twin, inputs = _twin(name, model)
    labels = torch.tensor(model.labels).long()
    optimizer = torch.optim.AdamW(
        twin.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )

    def noise_loss(images: Tensor, times: Tensor) -> tuple[Tensor, None]:
        noise, times = torch.randn_like(images), torch.rand_like(times)
        angles = times[:, None, None, None] * (math.pi / 2)
        predicted = twin(angles.cos() * images + angles.sin() * noise, times)
        return nn.functional.mse_loss(predicted, noise), None

    def label_loss(x: Tensor) -> tuple[Tensor, Tensor]:
        logits = twin(x)
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels.ravel())
        return loss, (logits.argmax(-1) == labels).float().mean()

    metrics_of = noise_loss if model.task == "noise" else label_loss
    metrics_of = torch.compile(metrics_of, dynamic=False) if compiled else metrics_of

    def step() -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            metrics = metrics_of(*inputs)
        metrics[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        return metrics

    return step
