"""Low-rank adapters for the dense layers of any NNX model."""

import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern._ops import arguments as check
from portakern._quant import QuantizedArray
from portakern._quant.selection import checked_patterns, matches
from portakern.nnx._convert import convert, revert
from portakern.nnx._functional import resharded
from portakern.nnx._linear import Linear, LinearGeneral
from portakern.nnx._moe import MoE
from portakern.nnx._placement import home_of
from portakern.nnx._report import Report
from portakern.nnx._survey import Layer, survey

_FACTORS = ("lora_a", "lora_b", "lora_scale")


def _with_update(layer: Any, y: jax.Array, inputs: Any, out_sharding: Any) -> jax.Array:
    shape = np.ravel(layer.in_features)
    a, b = (factor.get_value().astype(y.dtype) for factor in (layer.lora_a, layer.lora_b))
    x = jnp.asarray(inputs, y.dtype)
    x = x.reshape(*x.shape[: -len(shape)], len(a))
    sharding = jax.typeof(x).sharding
    # The inputs may be split along the axis that is summed over.
    summed = sharding.update(spec=(*sharding.spec[:-1], None)) if any(sharding.spec) else None
    narrow = jnp.matmul(x, a, out_sharding=summed) * layer.lora_scale
    return resharded(y + (narrow @ b).reshape(y.shape), out_sharding)


class AdaptedLinear(Linear):
    """It adds `lora_scale * x @ lora_a @ lora_b` to its result."""

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        return _with_update(self, super().__call__(inputs), inputs, out_sharding)


class AdaptedLinearGeneral(LinearGeneral):
    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        return _with_update(self, super().__call__(inputs), inputs, out_sharding)


_ADAPTED = {Linear: AdaptedLinear, LinearGeneral: AdaptedLinearGeneral}


def is_adapted(layer: Any) -> bool:
    return isinstance(layer, AdaptedLinear | AdaptedLinearGeneral)


def adapt(layer: Any, a: Any, b: Any, scale: float) -> None:
    """Gives a dense layer the factors `a` [inputs, rank] and `b` [rank, outputs]."""
    ours = Linear if isinstance(layer, nnx.Linear) else LinearGeneral
    home = home_of(layer)
    convert(layer, _ADAPTED[ours])
    layer.lora_a, layer.lora_b = (nnx.LoRAParam(jax.device_put(x, home)) for x in (a, b))
    layer.lora_scale = scale


def add_lora(
    model: nnx.Module,
    rank: int,
    *,
    rngs: nnx.Rngs,
    alpha: float | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> Report:
    """Adds a low-rank adapter to the dense layers of any NNX model, in place.

    A layer's result gains `alpha / rank * x @ lora_a @ lora_b`. The two factors are float32
    `nnx.LoRAParam`s, and `lora_b` starts as zeros. The layer's own weight may be quantized. On any
    error the model is unchanged.

    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs))
    >>> list(pk.nnx.add_lora(model, 4, rngs=rngs, exclude="layers.1").changed)
    ['layers.0']
    >>> model.layers[0].lora_a.shape
    (64, 4)

    Args:
      model: an `nnx.Module`.
      rank: the size between the factors.
      rngs: for `lora_a`.
      alpha: None is `rank`.
      include: patterns over dotted paths, as in `quantize`. None is every dense layer but the
        routers of `MoE`s, and the output head and convolutions of a model from `pk.models.load`.
      exclude: likewise; it wins over `include`.

    Returns:
      A printable report, as from `quantize`.
    """
    if not check.is_integer(rank) or rank < 1:
        raise ValueError(f"rank must be a positive integer, got {rank!r}.")
    scale = 1.0 if alpha is None else check.as_number("alpha", alpha, minimum=0, strict=True) / rank
    if not isinstance(rngs, nnx.Rngs):
        raise ValueError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {rngs!r:.200}.")
    layers = [x for x in survey(model) if isinstance(x.module, nnx.Linear | nnx.LinearGeneral)]
    paths, what = [layer.path for layer in layers], ("dense layer", "adapted")
    wanted = None if include is None else checked_patterns("include", include, paths, *what)
    unwanted = [] if exclude is None else checked_patterns("exclude", exclude, paths, *what)

    report = Report()
    for layer in layers:
        if reason := _reason_to_leave(layer, wanted, unwanted, model):
            report.left[layer.path] = reason
    if len(report.left) == len(layers):
        raise ValueError(f"model has no layer to adapt: {report}")
    for layer in (layer for layer in layers if layer.path not in report.left):
        inputs, outputs = _sizes(layer.module)
        stacked, bound = _stacked(layer.module), inputs**-0.5  # as PEFT draws them
        a = jax.random.uniform(rngs.params(), (*stacked, inputs, rank), jnp.float32, -bound, bound)
        adapt(layer.module, a, np.zeros((*stacked, rank, outputs), np.float32), scale)
        count = math.prod(stacked) * rank * (inputs + outputs)
        report.changed[layer.path] = f"rank {rank}, {count:,} parameters"
    return report


def merge_lora(model: nnx.Module) -> Report:
    """Adds each adapter from `add_lora` or `pk.models.load` to its layer's weight, in place.

    A quantized weight becomes floats, since most of an update is smaller than the step between two
    codes. `quantize` can then round it again.

    Returns:
      A printable report of the layers that changed.
    """
    layers = [layer for layer in survey(model) if is_adapted(layer.module)]
    if not layers:
        raise ValueError("model has no adapter from add_lora or pk.models.load to merge.")
    report = Report()
    for layer in layers:
        module = layer.module
        module.kernel = module.kernel.replace(merged(module))  # Another layer may share it.
        for name in _FACTORS:
            delattr(module, name)
        revert(module, tuple(_ADAPTED.values()))
        report.changed[layer.path] = f"merged, as {module.kernel.dtype}"
    for layer in survey(model):
        for name in ("kernel", "bias", "scale", "embedding"):
            if type(whole := vars(layer.module).get(name)) is nnx.LoRAParam:
                setattr(layer.module, name, nnx.Param(whole.get_value()))
    return report


def merged(layer: Any) -> jax.Array:
    weight, a, b = (x.get_value() for x in (layer.kernel, layer.lora_a, layer.lora_b))
    update = jnp.matmul(a, b, precision="highest") * layer.lora_scale
    if isinstance(weight, QuantizedArray):
        shape = (*a.shape[:-2], *np.ravel(layer.in_features), *np.ravel(layer.out_features))
        dtype, weight = layer.dtype or layer.param_dtype, weight.dequantize().reshape(shape)
    else:
        # A narrow weight would round much of the update away, where the layer computes in more.
        dtype = jnp.promote_types(weight.dtype, layer.dtype or weight.dtype)
    return (weight + update.reshape(weight.shape)).astype(dtype)


def _sizes(layer: Any) -> tuple[int, int]:
    return int(np.prod(layer.in_features)), int(np.prod(layer.out_features))


def _stacked(layer: Any) -> tuple[int, ...]:
    """The leading dimensions of layers that `nnx.vmap` made."""
    weight = layer.kernel.get_value()
    own = np.size(layer.in_features) + np.size(layer.out_features)
    return tuple(weight.shape[: -2 if isinstance(weight, QuantizedArray) else -own])


def _reason_to_leave(
    layer: Layer, include: list[str] | None, exclude: list[str], model: nnx.Module
) -> str | None:
    if matches(layer.path, exclude):
        return "exclude matches it"
    if include is not None and not matches(layer.path, include):
        return "include does not match it"
    if is_adapted(layer.module) or isinstance(layer.module, nnx.LoRALinear):
        return "it has an adapter already"
    parent = [None, *layer.parents.values()][-1]
    unusual = {
        "a router": isinstance(parent, MoE) and parent.router is layer.module,
        "the head": matches(layer.path, getattr(model, "_unadapted", ())),
        "a convolution": matches(layer.path, getattr(model, "_convolutions", ())),
    }
    if any(unusual.values()) and not any(fnmatchcase(layer.path, x) for x in include or ()):
        what = next(what for what, is_so in unusual.items() if is_so)
        return f"it is {what}; name it in include to adapt it"
    return layer.objection
