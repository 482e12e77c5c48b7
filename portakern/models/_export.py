"""Writes a model as a folder that Transformers loads."""

import collections
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._checkpoints.saved.folder import check_destination
from portakern._checkpoints.saved.writer import as_text, write_shards, write_tensors, write_texts
from portakern._quant import QuantizedArray
from portakern.models import _adapters
from portakern.models._family import Stored
from portakern.models._model import Model
from portakern.models._save import as_stored, tokenizer_of, write_folder
from portakern.models._save_structure import check_structure
from portakern.models._slots import Slot, slots


def export(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes a folder that Transformers loads: the config, the weights and the source's tokenizer.

    Float weights keep their dtype. Quantized ones become the floats that they stand for, in the
    model's dtype, and input formats are left out. The folder appears in one step. If the model
    spans several processes, each must call this, and process 0 writes.

    A model with adapters gives PEFT's folder of only those, which names the model's source as its
    base. To write the whole model, call `pk.nnx.merge_lora` first.

    Args:
      model: from `load`. Its weights may since have been trained or quantized.
      folder: a new or an empty one.

    Raises:
      ValueError: if layers were added, replaced or given other settings.
      OSError: if `folder` holds anything, or cannot be written. It is then unchanged.
    """
    check_structure(model, "exported", with_adapters=True)
    if model._origin.model_type.startswith("_"):
        raise ValueError("model cannot be exported: no family of Transformers has its settings.")
    if _adapters.has_adapters(model):
        _export_adapters(model, folder)
        return
    family, tensors = model._origin.family, _tensors(model)
    texts = {name: text for name, text in model._origin.texts if name in family.files}

    def write(draft: Path) -> None:
        _check_is_new(folder)
        write_texts(draft, texts | tokenizer_of(model) | {"config.json": as_text(_config(model))})
        write_shards(draft, tensors, {"format": "pt"})

    write_folder(model, folder, write, tensors)


def _export_adapters(model: Model, folder: str | os.PathLike[str]) -> None:
    config, tensors = _adapters.adapter_files(model)

    def write(draft: Path) -> None:
        _check_is_new(folder)
        write_texts(draft, tokenizer_of(model) | {_adapters.CONFIG: as_text(config)})
        write_tensors(tensors, draft / _adapters.TENSORS, {"format": "pt"})

    write_folder(model, folder, write, iter(()), is_whole=False)


def _check_is_new(folder: str | os.PathLike[str]) -> None:
    if (path := check_destination(folder)).exists() and any(path.iterdir()):
        raise FileExistsError("it holds a saved model. Give a new or an empty folder.")


def _config(model: Model) -> dict[str, Any]:
    config, known = json.loads(model._origin.config), model._origin.family.architectures
    config.pop("auto_map", None)  # The code that it names is not in the folder.
    if config.get("architectures") not in [[name] for name in known]:
        config["architectures"] = [known[0]]
    # Transformers casts every weight to this, so it must hold them all.
    dtypes = {_dtype(slot, model) for slot in slots(model) if slot.row.cast}
    dtype = (dtypes.pop() if len(dtypes) == 1 else np.dtype("float32")).name
    return config | {"dtype": dtype}


def _dtype(slot: Slot, model: Model) -> Any:
    value = slot.parameter.get_value()
    dtype = jnp.dtype(model.dtype if isinstance(value, QuantizedArray) else value.dtype)
    return np.dtype("float32") if dtype.itemsize > 4 else dtype


def _tensors(model: Model) -> Iterator[dict[str, np.ndarray]]:
    by_name: dict[str, list[tuple[Slot, Stored]]] = collections.defaultdict(list)
    for slot in slots(model):
        form = slot.forms("transformers")[0]
        name = model._origin.family.name_in_transformers(form.name, model._config)
        by_name[name].append((slot, form))
    for name, parts in by_name.items():
        whole, form = _joined(parts, model), parts[0][1]
        tensors = {}
        for expert, value in enumerate(whole if "#" in name else [whole]):
            value = value if form.write is None else form.write(value, model._config)
            value = value.mT if form.transposed else value
            tensors[name.replace("#", str(expert))] = np.ascontiguousarray(value)
        yield tensors


def _joined(parts: list[tuple[Slot, Stored]], model: Model) -> np.ndarray:
    values = [_floats(slot, _dtype(slot, model)) for slot, _ in parts]
    if parts[0][1].rows is None:
        return values[0]
    if len({value.dtype for value in values}) > 1:
        values = [value.astype(np.float32) for value in values]
    axis = parts[0][0].output_axis
    whole = np.concatenate(values, axis)
    for value, (_, form) in zip(values, parts, strict=True):
        assert form.rows is not None
        whole.swapaxes(0, axis)[form.rows(model._config)] = value.swapaxes(0, axis)
    return whole


def _floats(slot: Slot, dtype: Any) -> np.ndarray:
    if isinstance(value := as_stored(slot), QuantizedArray):
        return np.asarray(value.dequantize(dtype)).mT
    return value.astype(dtype, copy=False)
