"""Finds a model's layers, and says of each whether it can run on the kernels."""

import dataclasses
import inspect
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern.nnx import _arguments
from portakern.nnx._attention import MultiHeadAttention
from portakern.nnx._embed import Embed
from portakern.nnx._linear import Linear, LinearGeneral, LoRALinear
from portakern.nnx._moe import MoE
from portakern.nnx._norms import LayerNorm, RMSNorm

# Subclasses come before their bases.
_COUNTERPARTS: dict[type, type] = {
    nnx.LoRALinear: LoRALinear,
    nnx.Linear: Linear,
    nnx.LinearGeneral: LinearGeneral,
    nnx.Embed: Embed,
    nnx.RMSNorm: RMSNorm,
    nnx.LayerNorm: LayerNorm,
    nnx.MultiHeadAttention: MultiHeadAttention,
    MoE: MoE,
}


@dataclasses.dataclass(frozen=True)
class Layer:
    """A module that has a counterpart here, or parameters of its own.

    Attributes:
      ours: the class that it would become, if there is one.
      objection: why it must stay as it is, or None.
      parents: the modules around it by their paths, outermost first.
    """

    path: str
    module: Any
    ours: Any
    objection: str | None
    parents: dict[str, Any]


def survey(model: Any) -> list[Layer]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be a flax.nnx.Module, got {type(model).__name__}. A Linen model takes "
            "the layers of portakern.linen."
        )
    nodes = nnx.iter_graph(model, graph=True)
    modules = {keys: node for keys, node in nodes if isinstance(node, nnx.Module)}
    layers, refused = [], set[str]()
    for keys in sorted(modules, key=lambda keys: [(isinstance(k, str), k) for k in keys]):
        module, path = modules[keys], _dotted(keys)
        parents = {_dotted(keys[:n]): modules.get(keys[:n]) for n in range(len(keys))}
        ours = next((new for old, new in _COUNTERPARTS.items() if isinstance(module, old)), None)
        objection: str | None
        if ours is None:
            if not any(isinstance(value, nnx.Param) for value in vars(module).values()):
                continue
            objection = f"there is no kernel for {type(module).__name__}"
        elif owner := next((f"{p or 'the model'}" for p in parents if p in refused), None):
            objection = f"it is part of {owner}"
        elif objection := _objection(module, ours):
            refused.add(path)
        layers.append(Layer(path, module, ours, objection, parents))
    return layers


def _dotted(keys: tuple[Any, ...]) -> str:
    return ".".join(map(str, keys))


def _objection(module: Any, ours: type) -> str | None:
    def is_ours(cls: type) -> bool:
        return cls.__module__ == "portakern.nnx._lora"

    for cls in type(module).__mro__:
        if cls not in ours.__mro__ and not is_ours(cls) and (methods := _behaviour(cls)):
            return f"{cls.__name__} defines its own {', '.join(methods)}"
    for name, value in vars(module).items():
        leaves = jax.tree.leaves(value) if isinstance(value, nnx.Param) else ()
        if any(jnp.iscomplexobj(leaf) for leaf in leaves):
            return f"{name} is complex"
        held = value.get_raw_value() if leaves else None
        if isinstance(held, jax.Array | np.ndarray) and held.dtype not in _arguments.FLOATS:
            return f"{name} holds {held.dtype}"
    if not isinstance(module, ours):
        for name in ("input_format", "compute_format"):
            if getattr(module, name, None) is not None:
                return f"it has its own {name}, which would round its inputs"
        if ours in (LayerNorm, RMSNorm) and not isinstance(module.epsilon, numbers.Real):
            return f"epsilon must be a number, got {type(module.epsilon).__name__}"
    return _arguments.objection(vars(module))


def _behaviour(cls: type) -> list[str]:
    """A subclass that only constructs, say to fix some arguments, behaves as its base does."""
    harmless = ("__init__", "__reduce__", "__repr__", "__annotate__", "__annotate_func__")
    return [
        name
        for name, value in vars(cls).items()
        if name not in harmless and (inspect.isroutine(value) or isinstance(value, property))
    ]
