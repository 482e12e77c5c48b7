"""The models whose whole steps are timed: their sizes, data, losses and steps in JAX."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from . import images, sequences

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


class Size(NamedTuple):
    batch: int
    length: int  # tokens, or an image's side
    width: int
    layers: int
    classes: int


class Kind(NamedTuple):
    module: Callable[[int, int, int], nn.Module]
    task: str  # "next token", "texts", "images" or "noise"
    tiny: Size  # for the tests
    small: Size
    large: Size


def _kind(module: Any, task: str, *sizes: tuple[int, ...]) -> Kind:
    return Kind(module, task, *(Size(*size) for size in sizes))


# fmt: off
MODELS = {
    "GPT": _kind(sequences.GPT, "next token",
                 (2, 16, 32, 1, 64), (4, 64, 128, 1, 512), (2, 1024, 256, 2, 8192)),
    "BERT": _kind(sequences.BERT, "texts",
                  (2, 16, 32, 1, 3), (4, 64, 128, 1, 3), (8, 256, 256, 2, 3)),
    "ViT": _kind(images.ViT, "images",
                 (2, 32, 32, 1, 10), (4, 96, 128, 1, 10), (8, 224, 384, 2, 1000)),
    "Swin": _kind(images.Swin, "images",
                  (2, 56, 64, 2, 10), (2, 56, 64, 2, 10), (4, 224, 96, 2, 1000)),
    "ConvNeXt": _kind(images.ConvNeXt, "images",
                      (2, 32, 16, 1, 10), (4, 32, 48, 1, 10), (8, 128, 96, 2, 1000)),
    "MobileNet": _kind(images.MobileNet, "images",
                       (2, 16, 8, 1, 10), (4, 32, 16, 2, 10), (8, 128, 16, 2, 1000)),
    "UNet": _kind(images.UNet, "noise",
                  (2, 8, 16, 1, 3), (2, 16, 32, 1, 3), (8, 32, 64, 2, 3)),
    "Mamba": _kind(sequences.Mamba, "next token",
                   (2, 8, 16, 1, 64), (2, 32, 64, 1, 256), (2, 512, 256, 2, 1024)),
    "ResNet": _kind(images.ResNet, "images",
                    (2, 16, 8, 1, 10), (4, 32, 32, 1, 10), (16, 128, 64, 2, 1000)),
    "MoE": _kind(sequences.MixtureOfExperts, "next token",
                 (2, 16, 32, 1, 64), (2, 64, 64, 1, 256), (2, 256, 256, 2, 1024)),
    "RG-LRU": _kind(sequences.Hawk, "next token",
                    (2, 16, 32, 1, 64), (2, 64, 64, 1, 256), (4, 512, 256, 2, 1024)),
}
# fmt: on


@dataclasses.dataclass
class Model:
    """The arrays are NumPy's, so that each rival makes its own copy."""

    module: nn.Module
    task: str
    variables: dict[str, Any]
    inputs: tuple[np.ndarray, ...]
    labels: np.ndarray

    def predict(self, variables: Any, *inputs: jax.Array) -> jax.Array:
        return self.module.apply(variables, *inputs, train=False)

    def loss(self, params: Any, state: Any, inputs: Any, labels: Any, key: jax.Array) -> Any:
        """Also returns an accuracy, and the batch norms' new statistics."""
        key, noise_key, time_key = jax.random.split(key, 3)
        if self.task == "noise":
            noise = jax.random.normal(noise_key, inputs[0].shape)
            times = jax.random.uniform(time_key, inputs[1].shape)
            angles = times[:, None, None, None] * (math.pi / 2)
            inputs = jnp.cos(angles) * inputs[0] + jnp.sin(angles) * noise, times
        out, state = self.module.apply(
            {"params": params, **state}, *inputs, train=True, rngs=key, mutable=list(state)
        )
        if self.task == "noise":
            return jnp.square(out - noise).mean(), (None, state)
        loss = optax.softmax_cross_entropy_with_integer_labels(out, labels).mean()
        return loss, ((out.argmax(-1) == labels).mean(), state)

    def training(self, wrap: Wrapper) -> tuple[Any, tuple[Any, ...]]:
        """A jitted AdamW step and its arguments. It returns a new first one, and its metrics."""
        optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)

        def step(carried: Any, inputs: Any, labels: Any, key: jax.Array) -> Any:
            params, state, moments = carried
            key = jax.random.fold_in(key, moments[0].count)
            differentiated = jax.value_and_grad(wrap(self.loss), has_aux=True)
            (loss, (accuracy, state)), grads = differentiated(params, state, inputs, labels, key)
            updates, moments = optimizer.update(grads, moments, params)
            return (optax.apply_updates(params, updates), state, moments), (loss, accuracy)

        state = dict(self.variables)
        params = state.pop("params")
        shapes = jax.eval_shape(optimizer.init, params)
        moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        arguments = _copied(((params, state, moments), self.inputs, self.labels))
        return jax.jit(step, donate_argnums=0), (*arguments, jax.random.key(0))

    def inference(self, wrap: Wrapper) -> tuple[Any, tuple[Any, ...]]:
        return jax.jit(wrap(self.predict)), _copied((self.variables, *self.inputs))


def _copied(tree: Any) -> Any:
    return jax.device_put(jax.tree.map(np.copy, tree))


def first_step(results: Any) -> Any:
    """The metrics, statistics and gradients of a first step, whose moment is a tenth of those."""
    (_, state, moments), metrics = results
    return jax.tree.map(np.array, [metrics, state, moments[0].mu])


def distance(got: Any, wanted: Any) -> float:
    """The largest relative error of an array. One that should be zero is set against its tree."""
    got, wanted = ([np.asarray(x, np.float64) for x in jax.tree.leaves(t)] for t in (got, wanted))
    floor = 0.01 * max((np.linalg.norm(x) for x in wanted), default=0)
    pairs = zip(got, wanted, strict=True)
    errors = [np.linalg.norm(x - y) / max(np.linalg.norm(y), floor) for x, y in pairs]
    return float(np.max(errors, initial=0))


def make(name: str, size_name: str) -> Model:
    kind, random = MODELS[name], np.random.default_rng(0)
    batch, length, width, layers, classes = getattr(kind, size_name)
    module, labels = kind.module(width, layers, classes), random.integers(classes, size=batch)
    if kind.task == "next token":
        tokens = random.integers(classes, size=(batch, length + 1), dtype=np.int32)
        inputs, labels = (tokens[:, :-1].copy(),), tokens[:, 1:].copy()
    elif kind.task == "texts":
        tokens = random.integers(1, module.vocabulary, (batch, length), dtype=np.int32)
        lengths = np.linspace(length, length // 2, batch)[:, None]
        inputs = (tokens * (np.arange(length) < lengths),)
    else:
        inputs = (random.standard_normal((batch, length, length, 3), np.float32),)
        inputs += (random.random(batch, np.float32),) if kind.task == "noise" else ()

    # Unlike Flax's initial values, these need no compiling and leave no bias at zero.
    def values(path: tuple[Any, ...], array: jax.ShapeDtypeStruct) -> np.ndarray:
        layer, leaf = (key.key for key in path[-2:])
        normal = random.standard_normal(array.shape, np.float32)
        if leaf == "kernel":
            outputs = array.shape[-2:] if layer in ("query", "key", "value") else array.shape[-1:]
            return normal * (math.prod(outputs) / array.size) ** 0.5
        return normal * 0.05 + (leaf in ("scale", "var"))

    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *inputs, train=False))
    return Model(module, kind.task, jax.tree.map_with_path(values, shapes), inputs, labels)
