"""Reads and writes PEFT's folders of LoRA adapters."""

import collections
import contextlib
import dataclasses
import math
import os
import re

import numpy as np
from flax import nnx

from portakern._checkpoints.checkpoint import Entry
from portakern._checkpoints.safetensors import open_file
from portakern._checkpoints.settings import Settings
from portakern._checkpoints.source import Source, read_json
from portakern.models._family import Stored
from portakern.models._layout import Layout
from portakern.models._model import Model
from portakern.models._open import bare_name
from portakern.models._slots import Slot, slots
from portakern.nnx import Linear
from portakern.nnx._lora import adapt

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(.*?)(\.lora_[AB]|\.base_layer|\.modules_to_save)?(\.default)?(\.[^.]+)")
# Each of these makes the adapted layer more than its weight plus a product.
_OTHER_METHODS = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "alora_invocation_tokens"),
    *("layer_replication", "target_parameters", "trainable_token_indices"),
    *("arrow_config", "kasa_config"),
)
# These take their first factors out of the base weights, so they fit only the remainder.
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """What a folder adds to a model, by the paths of its parameters."""

    factors: dict[str, tuple[np.ndarray, np.ndarray, float]]
    replaced: dict[str, np.ndarray]

    def apply(self, model: Model, layout: Layout) -> None:
        for slot in slots(model):
            if slot.path in self.replaced:
                value = layout.place(self.replaced[slot.path], slot, model._config)
                # PEFT trains these with the factors.
                setattr(slot.layer, slot.path.rpartition(".")[2], nnx.LoRAParam(value))
            if slot.path in self.factors:
                adapt(slot.layer, *self.factors[slot.path])


def read_adapter(source: str | os.PathLike[str], model: Model) -> Adapter:
    """Checks it against a model that has no values yet."""
    folder = Source(source)
    config = Settings(path := folder.require(CONFIG), read_json(path))
    config.one_of("peft_type", "LORA", ["LORA"])
    config.one_of("bias", "none", ["none"])
    config.refuse(*_OTHER_METHODS)
    if _CHANGES_THE_BASE.match(start := str(config.get("init_lora_weights")).lower()):
        raise config.error(
            f"init_lora_weights is {start:.50}, which changed the base weights. Have PEFT convert "
            "the adapter to a plain one."
        )
    family, adapter = model._origin.family, Adapter({}, {})
    places = collections.defaultdict(list)
    for slot in slots(model):
        for form in slot.forms("transformers"):
            places[bare_name(form.name, family.prefixes)].append((slot, form))

    with contextlib.ExitStack() as files:
        pairs: dict[tuple[str, str], dict[str, Entry]] = collections.defaultdict(dict)
        for name, entry in open_file(folder.require(TENSORS), files).items():
            found = _TENSOR.fullmatch(name.removeprefix(_PREFIX))
            module, kind, _, suffix = found.groups("") if found else (name, "", "", "")
            pairs[module, suffix][kind if "lora" in kind else ""] = entry
        if not pairs:
            raise ValueError(f"{folder.name}: {TENSORS} holds no tensors.")
        for (module, suffix), entries in pairs.items():
            parts = places[bare_name(module + suffix, family.prefixes)]
            if whole := entries.pop("", None):
                adapter.replaced.update(_replacements(whole, parts))
            if entries:
                a, b = _read_pair(entries, parts)
                scale = _scale(config, module, len(a))
                for slot, form in parts:
                    rows = slice(None) if form.rows is None else form.rows(model._config)
                    adapter.factors[slot.path] = a.T, b[rows].T, scale
    return adapter


def _no_place(entry: Entry) -> ValueError:
    return ValueError(
        f"{entry.path} holds tensor {entry.name}, for which the model has no place. An adapter "
        "must be for this model, and adapt only its dense layers."
    )


def _read(entry: Entry, shape: tuple[int, ...]) -> np.ndarray:
    if entry.shape != shape:
        raise ValueError(
            f"{entry.path}: tensor {entry.name} has shape {entry.shape}, but the model needs "
            f"{shape}. Is the adapter for another model?"
        )
    entry.check_type()
    return np.asarray(entry.read(), np.float32)


def _replacements(entry: Entry, parts: list[tuple[Slot, Stored]]) -> dict[str, np.ndarray]:
    if len(parts) != 1 or not (slot := parts[0][0]).suffix or parts[0][1].read:
        raise _no_place(entry)
    flipped = parts[0][1].transposed
    value = _read(entry, slot.stored_shape[:: -1 if flipped else 1])
    return {slot.path: value.T if flipped != slot.role.is_transposed else value}


def _read_pair(
    entries: dict[str, Entry], parts: list[tuple[Slot, Stored]]
) -> tuple[np.ndarray, np.ndarray]:
    """[rank, inputs] and [outputs, rank], for all the weights that one tensor holds."""
    first = next(iter(entries.values()))
    if not parts or not all(type(x.layer) is Linear and not form.read for x, form in parts):
        raise _no_place(first)
    if len(entries) != 2:
        raise ValueError(f"{first.path}: tensor {first.name} lacks its other factor.")
    a, b = entries[".lora_A"], entries[".lora_B"]
    rank, outputs = max((*a.shape, 1)[0], 1), sum(slot.layer.out_features for slot, _ in parts)
    return _read(a, (rank, parts[0][0].layer.in_features)), _read(b, (outputs, rank))


def _scale(config: Settings, module: str, rank: int) -> float:
    alpha, patterns = config.number("lora_alpha", 8, above=0), config.section("alpha_pattern")
    for pattern in patterns.values:
        try:
            matched = re.fullmatch(rf"(.*\.)?({pattern})", module)
        except re.error as error:
            raise patterns.error(f"{pattern!r:.200} is not a pattern: {error}.") from None
        if matched:
            alpha = patterns.number(pattern, alpha, above=0)
            break
    return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)
