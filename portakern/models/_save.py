"""Saves a decoder so that it loads with the same logits, on any device."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from portakern._checkpoints.checkpoint import open_checkpoint
from portakern._checkpoints.saved.folder import replacing
from portakern._checkpoints.saved.writer import write_model
from portakern._checkpoints.source import one_line
from portakern._quant import QuantizedArray
from portakern.models._decoder import Decoder
from portakern.models._plan import Role, plan, slots
from portakern.models._save_structure import check_structure, weighted_layers

_Values = Iterator[tuple[str, Any, str | None]]


def save(model: Decoder, folder: str | os.PathLike[str]) -> None:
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


def save_with_dtype(model: Decoder, folder: str | os.PathLike[str], dtype: str | None) -> None:
    """With None, the loaded model computes in its device's usual dtype."""
    values = _values(model)
    if all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(model)):
        _write(model, folder, dtype, values)
        return
    failure = None
    try:
        if jax.process_index() == 0:
            _write(model, folder, dtype, values)
    except Exception as error:
        failure = error
    for _ in values:  # Every process takes part in every gather, or the others would hang.
        pass
    if multihost_utils.broadcast_one_to_all(np.int32(failure is not None)):
        raise failure or OSError(f"Process 0 could not save {folder}.")


def _write(model: Decoder, folder: Any, dtype: str | None, values: _Values) -> None:
    with replacing(folder) as draft:
        try:
            write_model(draft, model._config, dtype, values, _tokenizer_of(model))
        except OSError as error:
            raise OSError(f"{folder} could not be written, and is unchanged: {error}") from error
        # What would not load again must not replace what does.
        with contextlib.ExitStack() as files:
            checkpoint = open_checkpoint(draft, files)
            plan(Decoder(checkpoint.config, model.dtype, None), checkpoint)
        if checkpoint.config != model._config:
            raise ValueError("model has a setting that the saved format cannot hold.")


def _tokenizer_of(model: Decoder) -> dict[str, str]:
    try:
        return model._tokenizer.texts()
    except (OSError, ValueError) as error:
        warnings.warn(f"The model is saved without a tokenizer: {one_line(error)}", stacklevel=5)
        return {}


def _values(model: Decoder) -> _Values:
    layers = weighted_layers(model)
    for name, parameter, role in slots(model):
        value = jax.tree.map(_on_host, parameter.get_value())
        if not isinstance(value, QuantizedArray) and role not in (Role.VECTOR, Role.EMBEDDING):
            value = value.mT
        yield name, value, layers[name].input_format if name in layers else None


def _on_host(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, jax.Array):
        return np.asarray(leaf)
    if not leaf.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(leaf, tiled=True))
    # An array keeps its host copy for as long as it lives, so the copy is made of a stand-in.
    shards = [shard.data for shard in leaf.addressable_shards]
    return np.asarray(jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards))
