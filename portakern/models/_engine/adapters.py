"""Many LoRA adapters in one batch.

A layer's factors stand side by side, as those of one adapter of the summed rank. Each token keeps
only the columns of its own.
"""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portakern._checkpoints.checkpoint import Entry
from portakern._checkpoints.source import Source
from portakern._ops.matmul import matmul
from portakern._quant import QuantizedArray, quantize
from portakern.models._adapters import dense_factors, open_adapter
from portakern.models._blocks.decoder import Decoder
from portakern.models._overlay import TABLE_UPDATES, read_floats
from portakern.models._slots import Role, slots

_Module = TypeVar("_Module", bound=nnx.Module)


class Factors(NamedTuple):
    a: Any  # [inputs, rank]
    b: Any  # [rank, outputs], scaled
    owners: Any  # [rank]: the number of each column's adapter


def joined(
    factors: Mapping[str, Factors], number: int, source: str | os.PathLike[str], model: Decoder
) -> dict[str, Factors]:
    """With one more adapter's, by their layers' paths."""
    with contextlib.ExitStack() as files:
        adapter = open_adapter(Source(source), files)
        tables = (name for name, x in adapter.updates.items() if x.keys() <= TABLE_UPDATES)
        changed = (
            name for name, x in adapter.overwritten.items() if not _is_the_head(x, name, model)
        )
        for name in (*adapter.copies, *changed, *tables):
            raise ValueError(
                f"{source} changes {name}, and an adapter for single requests may have only the "
                "factors of dense layers. Give it to pk.models.load as `adapter`."
            )
        found = dense_factors(adapter, model)
    result = dict(factors)
    for path, (a, b, scale) in found.items():
        new = Factors(
            a.astype(model.dtype),
            (b * scale).astype(model.dtype),
            np.full(len(b), number, np.int32),
        )
        if not (np.isfinite(new.a).all() and np.isfinite(new.b).all()):
            raise ValueError(f"{source}: the factors of {path} hold NaN or infinity.")
        if (old := result.get(layer := path.removesuffix(".kernel"))) is not None:
            new = Factors(
                *(np.concatenate(x, axis) for *x, axis in zip(old, new, (1, 0, 0), strict=True))
            )
        result[layer] = new
    return result


def _is_the_head(entry: Entry, name: str, model: Decoder) -> bool:
    """PEFT saves a head's own weight beside its factors."""
    for slot in (slot for slot in slots(model) if slot.role is Role.HEAD and slot.name == name):
        ours = slot.parameter.get_value()
        theirs = read_floats(entry, ours.shape[::-1]).T
        if isinstance(ours, QuantizedArray):
            again = quantize(theirs, ours.format, group_size=ours.group_size)
            return bool((again.dequantize() == ours.dequantize()).all())
        return bool((ours == theirs.astype(ours.dtype)).all())
    return False


class _Adapted(nnx.Module):
    def __init__(self, layer: nnx.Module, factors: Factors, adapters: jax.Array) -> None:
        self.layer, self.factors, self.adapters = layer, nnx.data(factors), nnx.data(adapters)

    def __call__(self, x: jax.Array) -> jax.Array:
        y, (a, b, owners) = self.layer(x), self.factors
        narrow = matmul(x.reshape(-1, x.shape[-1]).astype(y.dtype), a)
        narrow = jnp.where(self.adapters[:, None] == owners[None], narrow, 0)
        return y + matmul(narrow, b).reshape(y.shape)


def adapted(module: _Module, factors: Mapping[str, Factors], adapters: jax.Array) -> _Module:
    """Changes the module. `adapters` has a number for each row of its layers' inputs, or one."""

    def child(parent: Any, name: str) -> Any:
        return parent[int(name)] if name.isdigit() else getattr(parent, name)

    for path, own in factors.items():
        *parents, name = path.split(".")
        parent = functools.reduce(child, parents, module)
        setattr(parent, name, _Adapted(child(parent, name), own, adapters))
    return module
