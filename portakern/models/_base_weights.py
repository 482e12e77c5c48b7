"""Which checkpoint a model's weights still equal, since PEFT's folder only names its base."""

import contextlib
import dataclasses
import os
import weakref
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from portakern._quant import QuantizedArray
from portakern.models._model import Model, Origin, Remark
from portakern.models._save import on_host
from portakern.models._slots import Slot, slots

_ROW_WORDS = 1021  # a prime, so that these rows do not line up with a matrix's


@dataclasses.dataclass(frozen=True)
class Base(Remark):
    """What `load` read. `text` is its folder or its hub name.

    Attributes:
      wrapper: Transformers' class, if the model is only the language model of that one.
      quantize: the format that `load` was given.
      checksums: of the weights by their paths, after any cast or quantization.
      stamps: of the files that held them.
    """

    revision: str | None = dataclasses.field(default=None, compare=False)
    wrapper: str | None = dataclasses.field(default=None, compare=False)
    quantize: str | None = dataclasses.field(default=None, compare=False)
    checksums: Mapping[str, int] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    stamps: Mapping[str, tuple[int, int]] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )


# Models that share a compiled step come out of it with the remark of the first that it traced.
_LOADED: weakref.WeakKeyDictionary[Model, Base] = weakref.WeakKeyDictionary()
# So the copy that such a step returns is known only by its weights.
_EVERY_BASE: dict[tuple[Origin, str, str | None, int], Base] = {}


def remember(model: Model, base: Base) -> None:
    model._source = _LOADED[model] = base
    weights = hash(tuple(base.checksums.values()))
    _EVERY_BASE[model._origin, base.text, base.revision, weights] = base


def base_of(model: Model) -> Base:
    return _LOADED.get(model, model._source if isinstance(model._source, Base) else Base())


def checksum(value: np.ndarray | QuantizedArray, slot: Slot) -> int:
    """Floats are taken in their file's order, which spares `load` a copy."""
    if not isinstance(value, QuantizedArray) and slot.role.is_transposed:
        value = value.mT
    total = 0
    for leaf in jax.tree.leaves(value):
        array = np.ascontiguousarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        data = array.reshape(-1).view(np.uint8)
        # A CRC of every byte would take as long as the rest of `load`. A change alters the sum of
        # its row or of its column, and those are quick.
        whole = len(data) - len(data) % (8 * _ROW_WORDS)
        words = data[:whole].view(np.uint64).reshape(-1, _ROW_WORDS)
        for part in (words.sum(0), words.sum(1), data[whole:]):
            total = zlib.crc32(part.data, total)
    return total


def stamps_of(files: Iterable[str | Path]) -> dict[str, tuple[int, int]]:
    """The size and the time of each that is there."""
    stamps = {}
    for path in map(os.path.abspath, files):
        with contextlib.suppress(FileNotFoundError):
            stamps[path] = (status := os.stat(path)).st_size, status.st_mtime_ns
    return stamps


def unchanged_base(model: Model) -> Base:
    """The checkpoint that gives every weight that is not an adapter's."""
    checksums = {
        slot.path: checksum(jax.tree.map(on_host, slot.parameter.get_value()), slot)
        for slot in slots(model)
        if not isinstance(slot.parameter, nnx.LoRAParam)
    }
    others = (x for (origin, *_), x in _EVERY_BASE.items() if origin == model._origin)
    bases = [base_of(model), *(() if model in _LOADED else others)]
    base = next((x for x in bases if checksums.items() <= x.checksums.items()), bases[0])
    changed = (path for path, own in checksums.items() if own != base.checksums.get(path))
    if path := next(changed, None):
        cause = f"{path} was trained, merged, cast or quantized after it was loaded"
    elif not stamps_of(base.stamps).items() <= base.stamps.items():
        cause = f"{base.text} was written again after the model was loaded from it"
    else:
        return base
    raise ValueError(
        f"model cannot be exported as adapters: {cause}, and PEFT's folder holds no base weights. "
        "Call pk.nnx.merge_lora(model) to export the whole model. To keep adapters apart, give "
        "`load` the `dtype` and `quantize` that you want, and train only nnx.LoRAParam."
    )
