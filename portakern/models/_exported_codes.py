"""When `load` takes an export's codes in place of its floats."""

import contextlib
from collections.abc import Mapping

import jax.numpy as jnp

from portakern._checkpoints.checkpoint import Entry
from portakern._checkpoints.saved import codes
from portakern._quant import QuantizedArray
from portakern.models._base_weights import base_of
from portakern.models._model import Model
from portakern.models._open import Opened, bare_name
from portakern.models._plan import Item
from portakern.models._slots import Role, Slot, slots


def quantized_slots(model: Model) -> list[Slot]:
    return [x for x in slots(model) if isinstance(x.parameter.get_value(), QuantizedArray)]


def note_on(model: Model) -> dict[str, object] | None:
    """For config.json: the arguments of `load` that ask for this very model, if floats won't do."""
    quantized, quantize = quantized_slots(model), base_of(model).quantize
    if not quantized and quantize is None:
        return None
    matrices = [slot for slot in quantized if slot.role is Role.MATRIX]
    # An embedding's 8 bits say nothing of the format that `load` was asked for.
    telling = matrices if matrices or quantize else quantized
    formats = sorted({slot.parameter.get_value().format for slot in telling} - {quantize})
    return {"quantize": [quantize, *formats], "dtype": jnp.dtype(model.dtype).name}


def exported_codes(
    opened: Opened,
    model: Model,
    items: list[Item],
    quantize: str | None,
    input_format: str | None,
    files: contextlib.ExitStack,
) -> Mapping[str, Entry] | None:
    """The exported model's quantized weights by their paths, if these arguments ask for it."""
    if opened.export is None:
        return None
    (folder, note, tensors), dtype = opened.export, jnp.dtype(model.dtype)
    if quantize not in note.expect("quantize", [], lambda x: isinstance(x, list), "a list"):
        return None
    # Floats can be trained, and in plain float32 arithmetic they give what the codes give.
    is_exact = input_format is None and dtype.itemsize >= 4
    if quantize is None and (is_exact or dtype.name != note.get("dtype")):
        return None
    found = codes.open_codes(folder, lambda x: tensors.get(bare_name(x, opened.prefixes)), files)
    if found is None:
        return None
    for item in items:
        if not item.is_from_adapter and (entry := found.get(item.path)):
            entry.check_type()
            if not entry.format or item.role is Role.VECTOR or entry.shape != item.stored_shape:
                raise ValueError(f"{entry.path}: tensor {entry.name} does not fit the model.")
    return found
