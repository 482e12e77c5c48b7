"""ViT: an encoder over an image's patches, bare or with a head for classes."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from portakern.models.extend import (
    Config,
    EncoderBlock,
    EncoderSettings,
    Family,
    Model,
    Parts,
    Stored,
    Weight,
    as_array,
    block_rows,
    count_labels,
    describe,
    head_named,
    read_encoder,
)

_HAS_POOLER = "add_pooling_layer"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(EncoderSettings):
    image: tuple[int, ...]
    patch: tuple[int, ...]
    channels: int
    labels: int | None
    pooler_features: int | None

    @property
    def grid(self) -> tuple[int, int]:
        return self.image[0] // self.patch[0], self.image[1] // self.patch[1]


def _height_and_width(config: Config, key: str, default: int) -> tuple[int, ...]:
    sizes = config.integers(key) or (default,)
    if len(sizes) > 2 or min(sizes) < 1:
        raise config.error(f"{key} must be a positive number or two; got {list(sizes)!s:.200}.")
    return sizes * (2 // len(sizes))


def read(config: Config) -> Settings:
    is_bare, features = head_named(config) is None, config.count("hidden_size", 768)
    has_pooler = is_bare and config.flag(_HAS_POOLER, True)
    settings = read_encoder(
        config,
        Settings,
        head_dim=config.count("head_dim", features // config.count("num_attention_heads", 12)),
        biases=(config.flag("qkv_bias", True),) * 3,
        image=_height_and_width(config, "image_size", 224),
        patch=_height_and_width(config, "patch_size", 16),
        channels=config.count("num_channels", 3),
        labels=None if is_bare else count_labels(config),
        pooler_features=config.count("pooler_output_size", features) if has_pooler else None,
    )
    if not all(settings.grid):
        raise config.error("patch_size must be no larger than image_size.")
    return settings


class ViT(Model):
    def __init__(self, settings: Settings, make: Parts) -> None:
        super().__init__(settings, make)
        features, (height, width), (rows, columns) = (
            settings.features,
            settings.patch,
            settings.grid,
        )
        self.patches = make.linear(settings.channels * height * width, features, use_bias=True)
        self.class_token = make.parameter(1, 1, features)
        self.positions = make.parameter(1, rows * columns + 1, features)
        self.layers = nnx.List([EncoderBlock(settings, make) for _ in range(settings.layers)])
        self.norm = make.layer_norm(features, settings.epsilon)
        if settings.labels:
            self.classifier = make.linear(features, settings.labels, use_bias=True)
        if settings.pooler_features:  # Only `export` has a use for it.
            self.pooler = make.linear(features, settings.pooler_features, use_bias=True)

    def __call__(self, pixels: Any) -> jax.Array:
        """The logits [B, classes] for floats [B, H, W, C], or else the last hidden states."""
        x = self.patches(self._in_patches(as_array("pixels", pixels)))
        # One for each image, placed as the images are.
        first = jnp.where(True, self.class_token.get_value().astype(x.dtype), x[:, :1])
        x = jnp.concatenate([first, x], 1) + self.positions.get_value().astype(x.dtype)
        for block in self.layers:
            # The classifier reads only the class token, so the last layer computes no other.
            x = block(x, 1 if self._config.labels and block is self.layers[-1] else None)
        return self.classifier(self.norm(x[:, 0])) if self._config.labels else self.norm(x)

    def _in_patches(self, pixels: Any) -> Any:
        settings = self._config
        (height, width), (rows, columns), channels = (
            settings.patch,
            settings.grid,
            settings.channels,
        )
        shape = (*settings.image, channels)
        if pixels.shape[1:] != shape or not jnp.issubdtype(pixels.dtype, jnp.floating):
            raise ValueError(
                f"pixels must be floats [batch, {', '.join(map(str, shape))}], with the channels "
                f"last; got {describe(pixels)}. Transformers' image processor gives such "
                "values, after .transpose(0, 2, 3, 1)."
            )
        whole = pixels[:, : rows * height, : columns * width]
        grid = whole.reshape(len(pixels), rows, height, columns, width, channels)
        patches = grid.transpose(0, 1, 3, 5, 2, 4)
        return patches.reshape(len(pixels), rows * columns, channels * height * width)


def _fit(config: Config, names: Collection[str]) -> dict[str, Any]:
    return {} if head_named(config) or "pooler.dense.weight" in names else {_HAS_POOLER: False}


def _ignored(settings: Settings) -> str:
    return r"\.mask_token$" + ("" if settings.pooler_features else r"|(^|\.)pooler\.")


# Each layer's name in a file, and that of its module since Transformers 5.
_BLOCK = {
    **{
        f"attention.{name}": (f"attention.attention.{name}", f"attention.{name[0]}_proj")
        for name in ("query", "key", "value")
    },
    "attention.out": ("attention.output.dense", "attention.o_proj"),
    "attention_norm": ("layernorm_before", "layernorm_before"),
    "mlp.up": ("intermediate.dense", "mlp.fc1"),
    "mlp.down": ("output.dense", "mlp.fc2"),
    "mlp_norm": ("layernorm_after", "layernorm_after"),
}
_NAMES = {
    ours: (f"vit.encoder.layer.*.{saved}", Stored(f"vit.layers.*.{module}", is_module=True))
    for ours, (saved, module) in _BLOCK.items()
}
_PATCHES = Stored(
    "vit.embeddings.patch_embeddings.projection",
    read=lambda kernel, _: kernel.reshape(len(kernel), -1),
    write=lambda kernel, settings: kernel.reshape(len(kernel), -1, *settings.patch),
)

FAMILY = Family(
    "vit",
    ["ViTModel", "ViTForImageClassification"],
    read,
    ViT,
    (
        Weight("patches", _PATCHES, quantize=False),
        Weight("class_token", "vit.embeddings.cls_token"),
        Weight("positions", "vit.embeddings.position_embeddings"),
        *block_rows("layers.*", _NAMES),
        Weight("norm", "vit.layernorm"),
        Weight("pooler", "vit.pooler.dense", quantize=False),
        Weight("classifier", "classifier", quantize=False),
    ),
    prefixes=("vit",),
    ignored=_ignored,
    files=("preprocessor_config.json",),
    fit=_fit,
    is_headless=lambda settings: settings.labels is None,
)
