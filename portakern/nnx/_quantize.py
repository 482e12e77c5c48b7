"""Quantizes an existing model's weights."""

import collections
import math
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import jax
from flax import nnx

from portakern import _quant
from portakern._quant.inputs import check_input_format
from portakern._quant.quantize import Recipe
from portakern._quant.selection import checked_patterns, matches
from portakern.nnx._convert import convert
from portakern.nnx._moe import MoE
from portakern.nnx._report import Report
from portakern.nnx._survey import Layer, survey

_WEIGHTS: dict[type, tuple[str, ...]] = {
    nnx.Linear: ("kernel",),
    nnx.LinearGeneral: ("kernel",),
    nnx.Embed: ("embedding",),
    MoE: ("gate", "up", "down"),
}


def quantize(
    model: nnx.Module,
    format: str,
    *,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    group_size: int | tuple[int, int] | str | None = None,
    zero_point: str | None = None,
    second_level: bool = False,
    rotation: int | None = None,
    input_format: str | None = None,
) -> Report:
    """Quantizes the dense layers, embeddings and experts of any NNX model, in place.

    Flax's layers among them become portakern's, as in `accelerate`. On any error the model is
    unchanged.

    >>> rngs = nnx.Rngs(0)
    >>> model = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs))
    >>> report = pk.nnx.quantize(model, "int4", exclude="layers.1")
    >>> list(report.changed), report.left
    (['layers.0'], {'layers.1': 'exclude matches it'})

    Args:
      model: an `nnx.Module`.
      format: as in `pk.quantize`.
      include: one or more shell-style patterns over dotted paths, such as "blocks.*.mlp". One that
        matches a module matches all inside it. None is every layer but the routers of `MoE`s.
      exclude: likewise; it wins over `include`.
      group_size, zero_point, second_level, rotation: as in `pk.quantize`.
      input_format: if given, it is set on each layer that is quantized. See `pk.matmul`.

    Returns:
      A printable report. Its `.changed` and `.left` map layers' paths to what was done, or why not.

    Raises:
      ValueError: if a pattern matches no layer with such a weight, if nothing would be quantized,
        or if a weight holds NaN or infinity.
    """
    check_input_format(input_format)
    options = {
        "group_size": group_size,
        "zero_point": zero_point,
        "second_level": second_level,
        "rotation": rotation,
    }
    Recipe.of(format, **options)
    surveyed = survey(model)
    layers = [layer for layer in surveyed if _weights(layer)]
    paths = [layer.path for layer in layers]
    wanted = None if include is None else checked_patterns("include", include, paths, "layer")
    unwanted = [] if exclude is None else checked_patterns("exclude", exclude, paths, "layer")

    report = Report()
    for layer in surveyed:
        if layer.ours is None:
            report.left[layer.path] = str(layer.objection)
        elif _weights(layer) and (reason := _reason_to_leave(layer, wanted, unwanted)):
            report.left[layer.path] = reason
    chosen = [layer for layer in layers if layer.path not in report.left]
    chosen = _without_shared(model, chosen, report)
    if not chosen:
        raise ValueError(f"model has no layer to quantize: {report}")

    # All that can fail comes before the first change.
    values: dict[int, Any] = {}
    for layer in chosen:
        for variable in _weights(layer):
            if id(variable) not in values:
                values[id(variable)] = _quantized(layer, variable.get_value(), format, options)
    dtypes = [_weights(layer)[0].dtype for layer in chosen]

    for layer, dtype in zip(chosen, dtypes, strict=True):
        # Results are promoted as if the weight still had this dtype.
        layer.module.param_dtype = dtype
        convert(layer.module, layer.ours)
        if input_format is not None:
            layer.module.input_format = input_format
        for variable in _weights(layer):
            variable.set_value(values[id(variable)])
            if variable.has_metadata("out_sharding"):  # it names the float weight's dimensions
                variable.del_metadata("out_sharding")
        size = sum(values[id(variable)].nbytes for variable in _weights(layer))
        report.changed[layer.path] = f"{type(layer.module).__name__}, {format}, {size:,} bytes"
    return report


def _weights(layer: Layer) -> list[Any]:
    names = next((names for cls, names in _WEIGHTS.items() if isinstance(layer.module, cls)), ())
    return [getattr(layer.module, name, None) for name in names]


def _reason_to_leave(layer: Layer, include: list[str] | None, exclude: list[str]) -> str | None:
    if matches(layer.path, exclude):
        return "exclude matches it"
    if include is not None and not matches(layer.path, include):
        return "include does not match it"
    if layer.objection:
        return layer.objection
    for parent in layer.parents.values():
        if isinstance(parent, nnx.WeightNorm | nnx.SpectralNorm):
            return f"{type(parent).__name__} rewrites its weight"
        if isinstance(parent, MoE) and not any(fnmatchcase(layer.path, p) for p in include or ()):
            return "rounding a router changes which experts run; name it in include to do so"
    for variable in _weights(layer):
        if not isinstance(variable, nnx.Variable) or variable.ref or variable.hijax:
            return "its weight is not a plain nnx.Variable"
        if isinstance(variable.get_value(), _quant.QuantizedArray):
            return "it is quantized already"
    return None


def _without_shared(model: nnx.Module, chosen: list[Layer], report: Report) -> list[Layer]:
    """A tied weight is quantized only if everything that holds it will read it the same way."""
    holders = collections.defaultdict(list)
    for _, node in nnx.iter_graph(model, graph=True):
        for value in vars(node).values() if isinstance(node, nnx.Pytree) else ():
            if isinstance(value, nnx.Variable):
                holders[id(value)].append(id(node))
    while True:
        kinds = {id(layer.module): layer.ours for layer in chosen}
        tied = {
            layer.path: "its weight is shared with a module that needs it as floats"
            for layer in chosen
            if any(kinds.get(h) is not layer.ours for w in _weights(layer) for h in holders[id(w)])
        }
        if not tied:
            return chosen
        report.left.update(tied)
        chosen = [layer for layer in chosen if layer.path not in tied]


def _quantized(layer: Layer, weight: Any, format: str, options: dict[str, Any]) -> Any:
    """Keeps the leading dimensions that layers stacked by `nnx.vmap` have."""
    module = layer.module
    if isinstance(weight, jax.ShapeDtypeStruct):
        raise ValueError(f"Cannot quantize {layer.path or 'the model'}: its weight has no values.")
    if isinstance(module, nnx.Embed):
        weight = weight.swapaxes(-1, -2)
    elif isinstance(module, nnx.LinearGeneral):
        rows, columns = module.in_features, module.out_features
        stacked = weight.shape[: -len(rows + columns)]
        weight = weight.reshape(*stacked, math.prod(rows), math.prod(columns))
    try:
        return _quant.quantize(weight, format, **options)
    except ValueError as error:
        raise ValueError(f"Cannot quantize {layer.path or 'the model'}: {error}") from None
