"""Saves a model so that it loads with the same logits, on any device."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from portakern._checkpoints.saved.folder import Kind, replacing
from portakern._checkpoints.saved.manifest import Manifest
from portakern._checkpoints.saved.writer import write_model
from portakern._checkpoints.source import one_line
from portakern._quant import QuantizedArray
from portakern.models._model import Model, build
from portakern.models._open import open_model
from portakern.models._plan import plan
from portakern.models._save_structure import check_structure
from portakern.models._slots import Role, Slot, slots


def save(model: Model, folder: str | os.PathLike[str]) -> None:
    """Saves a model's weights, its dtype and its input formats, and its source's tokenizer.

    The folder appears, or is replaced, in one step. If the model spans several processes, each
    must call this, and process 0 writes.

    Args:
      model: from `load`. Its weights may since have been trained or quantized.
      folder: a new or an empty one, or one that holds only a model that this function saved.

    Raises:
      ValueError: if layers were added, replaced or given other settings, as by LoRA.
      OSError: if `folder` holds anything else, or cannot be written. It is then unchanged.
    """
    check_structure(model)
    save_with_dtype(model, folder, np.dtype(model.dtype).name)


def save_with_dtype(model: Model, folder: str | os.PathLike[str], dtype: str | None) -> None:
    """With None, the loaded model computes in its device's usual dtype."""
    origin, values = model._origin, _values(model)
    settings = json.loads(origin.config)
    header = Manifest(origin.model_type, settings, dict(origin.texts), dtype, {}, [])

    def write(draft: Path) -> None:
        write_model(draft, header, values, tokenizer_of(model))

    write_folder(model, folder, write, values)


def write_folder(
    model: Model,
    folder: Any,
    write: Callable[[Path], None],
    gathers: Iterator[Any],
    kind: Kind = "saved",
    is_whole: bool = True,
) -> None:
    """`write` fills a draft as it draws on `gathers`, which brings the weights to the host."""
    if all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(model)):
        _write(model, folder, write, kind, is_whole)
        return
    failure = None
    try:
        if jax.process_index() == 0:
            _write(model, folder, write, kind, is_whole)
    except Exception as error:
        failure = error
    for _ in gathers:  # Every process takes part in every gather, or the others would hang.
        pass
    if multihost_utils.broadcast_one_to_all(np.int32(failure is not None)):
        raise failure or OSError(f"Process 0 could not save {folder}.")


def _write(
    model: Model, folder: Any, write: Callable[[Path], None], kind: Kind, is_whole: bool
) -> None:
    with replacing(folder, kind) as draft:
        try:
            write(draft)
        except OSError as error:
            raise OSError(f"{folder} could not be written, and is unchanged: {error}") from error
        if not is_whole:
            return
        # What would not load again must not replace what does.
        with contextlib.ExitStack() as files, warnings.catch_warnings(action="ignore"):
            opened = open_model(draft, files)
            plan(build(opened.origin, opened.settings, model.dtype), opened)
        if opened.settings != model._config:
            raise ValueError("model has a setting that its config does not hold.")


def tokenizer_of(model: Model) -> dict[str, bytes]:
    """One that cannot even be copied, such as a GGUF file's of an unknown kind, is no loss."""
    try:
        return model._tokenizer.contents()
    except ValueError as error:
        warnings.warn(f"The model is saved without a tokenizer: {one_line(error)}", stacklevel=7)
        return {}


def _values(model: Model) -> Iterator[tuple[str, Any, str | None]]:
    for slot in slots(model):
        is_matrix = slot.role is not Role.VECTOR
        yield (
            slot.path,
            as_stored(slot),
            vars(slot.layer).get("input_format") if is_matrix else None,
        )


def as_stored(slot: Slot) -> np.ndarray | QuantizedArray:
    """A parameter's value on the host, as `Entry.read` would give it."""
    value = jax.tree.map(on_host, slot.parameter.get_value())
    if isinstance(value, QuantizedArray):
        return value._with_float_scales()
    return value.mT if slot.role.is_transposed else value


def on_host(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf)
    if not leaf.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True))
    # An array keeps its host copy for as long as it lives, so the copy is made of a stand-in.
    shards = [shard.data for shard in leaf.addressable_shards]
    return np.asarray(jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards))
