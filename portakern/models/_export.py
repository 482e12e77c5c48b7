"""Writes a model as a folder that Transformers loads."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._checkpoints import peft
from portakern._checkpoints.saved import codes
from portakern._checkpoints.saved.folder import export_metadata
from portakern._checkpoints.saved.writer import as_text, write_shards, write_tensors, write_texts
from portakern._quant import QuantizedArray
from portakern.models import _sentence_files
from portakern.models._adapter_export import adapter_files, has_adapters
from portakern.models._as_transformers import architecture_of, by_tensor, floats, in_file, joined
from portakern.models._base_weights import unchanged_base
from portakern.models._exported_codes import note_on, quantized_slots
from portakern.models._model import Model
from portakern.models._save import as_stored, tokenizer_of, write_folder
from portakern.models._save_structure import check_structure
from portakern.models._slots import Slot, slots


def export(model: Model, folder: str | os.PathLike[str]) -> None:
    """Writes a folder that Transformers loads: the config, the weights and the source's tokenizer.

    Float weights keep their dtype. Quantized ones become the floats that they stand for, in the
    model's dtype, and input formats are left out. Their codes go in a subfolder, so that `load`
    gives the same logits for the same `quantize`, `dtype` and `input_format`. The folder appears in
    one step. If the model spans several processes, each must call this, and process 0 writes.

    A model with adapters gives PEFT's folder of only those, which names the model's source as its
    base. The other weights must be as `load` gave them. To write the whole model, call
    `pk.nnx.merge_lora` first.

    Args:
      model: from `load`. Its weights may since have been trained or quantized.
      folder: a new or an empty one, or one that holds only an earlier export.

    Raises:
      ValueError: if layers were added, replaced or given other settings, or if the model has
        adapters and its other weights have changed.
      OSError: if `folder` holds anything else, or cannot be written. It is then unchanged.
    """
    check_structure(model, "exported", with_adapters=True)
    if model._origin.model_type.startswith("_"):
        raise ValueError("model cannot be exported: no family of Transformers has its settings.")
    if has_adapters(model):
        _export_adapters(model, folder)
        return
    _sentence_files.check_exportable(model)
    note, checksums = note_on(model), dict[str, int]()
    config = _config(model) | ({codes.KEY: note} if note else {})
    quantized = ((slot.path, as_stored(slot)) for slot in quantized_slots(model))
    texts, tensors = dict(model._origin.texts), _tensors(model)

    def summed() -> Iterator[dict[str, np.ndarray]]:
        for group in tensors:
            checksums.update(codes.checksums_of(group) if note else {})
            yield group

    def write(draft: Path) -> None:
        files = dict[str, str | bytes](texts) | tokenizer_of(model)
        files["config.json"] = as_text(config)
        write_texts(draft, files)
        records, shards = codes.write_codes(draft, quantized) if note else ({}, [])
        metadata = export_metadata([*files, *_modules_weights(files), *shards, codes.RECORDS])
        write_shards(draft, _sentence_files.writing_modules(draft, model, summed()), metadata)
        if note:
            codes.write_records(draft, records, shards, checksums)

    write_folder(model, folder, write, itertools.chain(quantized, tensors), "exported")


def _export_adapters(model: Model, folder: str | os.PathLike[str]) -> None:
    base = unchanged_base(model)
    if os.path.realpath(os.path.expanduser(folder)) == os.path.realpath(base.text):
        raise FileExistsError(f"{folder} is the base that the adapters need. Give another folder.")
    config, tensors = adapter_files(model, base)

    def write(draft: Path) -> None:
        files = tokenizer_of(model) | {peft.CONFIG: as_text(config)}
        write_texts(draft, files)
        write_tensors(tensors, draft / peft.TENSORS, export_metadata(files))

    write_folder(model, folder, write, iter(()), "exported", is_whole=False)


def _modules_weights(texts: Iterable[str]) -> list[str]:
    """A sentence model's modules have theirs beside their configs."""
    return [x.replace("/config.json", "/model.safetensors") for x in texts if "/config.json" in x]


def _config(model: Model) -> dict[str, Any]:
    config = json.loads(model._origin.config) | {"architectures": [architecture_of(model)]}
    config.pop("auto_map", None)  # The code that it names is not in the folder.
    # Transformers casts every weight to this, so it must hold them all.
    dtypes = {_dtype(slot, model) for slot in slots(model) if slot.row.cast}
    dtype = (dtypes.pop() if len(dtypes) == 1 else np.dtype("float32")).name
    return config | {"dtype": dtype}


def _dtype(slot: Slot, model: Model) -> Any:
    value = slot.parameter.get_value()
    dtype = jnp.dtype(model.dtype if isinstance(value, QuantizedArray) else value.dtype)
    return np.dtype("float32") if dtype.itemsize > 4 else dtype


def _tensors(model: Model) -> Iterator[dict[str, np.ndarray]]:
    for name, parts in by_tensor(model).items():
        whole = joined([floats(x, _dtype(x, model)) for x, _ in parts], parts, model._config)
        yield {
            name.replace("#", str(expert)): in_file(value, parts[0][1], model._config)
            for expert, value in enumerate(whole if "#" in name else [whole])
        }
