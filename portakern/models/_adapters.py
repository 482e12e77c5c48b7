"""Adds a LoRA adapter of PEFT's to a model."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from portakern._checkpoints import peft
from portakern._checkpoints.source import Source
from portakern.models._model import Model
from portakern.models._open import Opened, bare_name, open_model
from portakern.models._overlay import TABLE_UPDATES, no_place, overlaid, prefixes_of, read_factors
from portakern.models._plan import check_layers
from portakern.models._slots import slots
from portakern.nnx import Linear

# The parts of a wrapper that are not loaded, and that no text passes through.
_NOT_LOADED = re.compile(r"(^|\.)(vision_tower|multi_modal_projector|visual|mtp)\.")
_Value = TypeVar("_Value")


def open_adapted(
    location: peft.Location, files: contextlib.ExitStack
) -> tuple[Opened, peft.Adapter | None]:
    """As `open_model`, with any adapter's whole tensors in place."""
    check_layers(opened := open_model(location.base, files, location.revision))
    if location.adapter is None:
        return opened, None
    adapter = open_adapter(location.adapter, files)
    return overlaid(opened, adapter), adapter


def open_adapter(source: Source, files: contextlib.ExitStack) -> peft.Adapter:
    """Less its tensors for the parts that are not loaded."""
    whole = peft.open_adapter(source, files)
    return dataclasses.replace(
        whole,
        updates=_loaded(whole.updates),
        copies=_loaded(whole.copies),
        overwritten=_loaded(whole.overwritten),
    )


def _loaded(by_name: Mapping[str, _Value]) -> dict[str, _Value]:
    return {name: x for name, x in by_name.items() if not _NOT_LOADED.search(name)}


def dense_factors(
    adapter: peft.Adapter, model: Model
) -> dict[str, tuple[np.ndarray, np.ndarray, float]]:
    """The arguments of `adapt`, by the paths of the kernels. The model needs no values."""
    prefixes, places, factors = prefixes_of(model._origin), collections.defaultdict(list), {}
    for slot in slots(model):
        for form in slot.forms("transformers"):
            places[bare_name(form.name, prefixes)].append((slot, form))
    for module, tensors in adapter.updates.items():
        if tensors.keys() <= TABLE_UPDATES:
            continue
        parts = places[bare_name(f"{module}.weight", prefixes)]
        if not parts or not all(isinstance(x.layer, Linear) and not form.read for x, form in parts):
            raise no_place(next(iter(tensors.values())))
        outputs = sum(slot.layer.out_features for slot, _ in parts)
        a, b = read_factors(tensors, "lora", parts[0][0].layer.in_features, outputs)
        scale = adapter.scale(module, len(a))
        for slot, form in parts:
            rows = slice(None) if form.rows is None else form.rows(model._config)
            factors[slot.path] = a.T, b[rows].T, scale
    return factors
