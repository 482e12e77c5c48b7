"""A model's weights as Transformers names and shapes them."""

import collections
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from portakern._quant import QuantizedArray
from portakern.models._family import Stored
from portakern.models._model import Model
from portakern.models._save import as_stored
from portakern.models._slots import Slot, slots

Parts = Sequence[tuple[Slot, Stored]]  # the weights that one tensor holds


def architecture_of(model: Model) -> str:
    """Transformers' class."""
    known = model._origin.family.architectures
    named = json.loads(model._origin.config).get("architectures")
    return next((name for name in known if named == [name]), known[0])


def by_tensor(model: Model, *, as_modules: bool = False) -> dict[str, Parts]:
    """The weights by Transformers' names: those in its files, or those of its modules."""
    parts = collections.defaultdict(list)
    for slot in slots(model):
        forms = slot.forms("transformers")
        form = next((form for form in forms if as_modules and form.is_module), forms[0])
        name = model._origin.family.name_in_transformers(form.name, model._config)
        parts[name].append((slot, form))
    return dict(parts)


def in_file(value: np.ndarray, form: Stored, settings: Any) -> np.ndarray:
    value = value if form.write is None else form.write(value, settings)
    return np.ascontiguousarray(value.mT if form.transposed else value)


def joined(values: list[np.ndarray], parts: Parts, settings: Any) -> np.ndarray:
    if parts[0][1].rows is None:
        return values[0]
    if len({value.dtype for value in values}) > 1:
        values = [value.astype(np.float32) for value in values]
    axis = parts[0][0].output_axis
    whole = np.concatenate(values, axis)
    for value, (_, form) in zip(values, parts, strict=True):
        assert form.rows is not None
        whole.swapaxes(0, axis)[form.rows(settings)] = value.swapaxes(0, axis)
    return whole


def floats(slot: Slot, dtype: DTypeLike) -> np.ndarray:
    if isinstance(value := as_stored(slot), QuantizedArray):
        return np.asarray(value.dequantize(dtype)).mT
    return value.astype(dtype, copy=False)
