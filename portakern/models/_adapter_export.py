"""Turns a model's adapters into the files of PEFT's folder."""

import collections
from typing import Any

import numpy as np
from flax import nnx

from portakern._checkpoints import peft
from portakern.models._as_transformers import (
    Parts,
    architecture_of,
    by_tensor,
    floats,
    in_file,
    joined,
)
from portakern.models._base_weights import Base
from portakern.models._model import Model
from portakern.models._save import on_host
from portakern.models._slots import Slot, slots
from portakern.nnx._lora import is_adapted, merged


def has_adapters(model: Model) -> bool:
    return any(is_adapted(node) for _, node in nnx.iter_graph(model, graph=True))


def convolutions_of(model: Model) -> tuple[str, ...]:
    """The dense layers that are no matrices to Transformers, which `add_lora` leaves by default."""
    reshaped = (x for x in slots(model) if any(form.read for form in x.forms("transformers")))
    return tuple(x.row.path for x in reshaped if x.path.endswith(".kernel"))


def adapter_files(model: Model, base: Base) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and the tensors."""
    settings, kind = model._config, base.wrapper or architecture_of(model)
    task = peft.task_of(kind)
    rows = model._origin.family.weights
    heads = {row.tied_to: row for row in rows if getattr(settings, "tied_embeddings", False)}
    tensors: dict[str, np.ndarray] = {}
    sizes: dict[str, tuple[int, float]] = {}
    # For each module, whether each of its tensors is written.
    written: dict[str, list[bool]] = collections.defaultdict(list)
    is_transposed = False
    for name, parts in by_tensor(model, as_modules=True).items():
        name = name.replace("model.", "model.language_model.", 1) if base.wrapper else name
        (slot, form), module = parts[0], name.rpartition(".")[0]
        # PEFT keeps a task's head whole, and gives it no factors.
        is_head = (top := name.partition(".")[0]) in peft.HEADS.get(task, ())
        has_factors = not is_head and any(is_adapted(x.layer) for x, _ in parts)
        is_whole = is_head or any(isinstance(x.parameter, nnx.LoRAParam) for x, _ in parts)
        head = heads.get(slot.row.path)
        written[top if is_head else module].append(
            is_whole and bool(slot.suffix) and not has_factors and head is None
        )
        if is_whole:
            whole = joined([_floats(x, is_head) for x, _ in parts], parts, settings)
            key = f"{module}.base_layer{slot.suffix}" if has_factors else name
            tensors[key] = in_file(whole, form, settings)
            if head is not None:  # Outside modules_to_save, the two stay one tensor.
                tensors[f"{head.forms('transformers')[0].name}.weight"] = tensors[key]
        if has_factors and slot.suffix == ".weight":
            if form.read:
                raise ValueError(
                    f"model cannot be exported as adapters: PEFT cannot adapt {name} as a matrix. "
                    "Call pk.nnx.merge_lora(model) to export the whole model."
                )
            a, b, scale = _factors(parts, settings)
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            sizes[module] = len(a), scale * len(a)
            is_transposed |= form.transposed
    if not sizes:
        raise ValueError(
            "model cannot be exported as adapters: only its head has one, and PEFT keeps that "
            "whole. Call pk.nnx.merge_lora(model) to export the whole model."
        )
    ((rank, alpha), _), *_ = collections.Counter(sizes.values()).most_common()
    config = {
        "peft_type": "LORA",
        "task_type": task,
        "auto_mapping": None
        if task
        else {"base_model_class": kind, "parent_library": "transformers"},
        "base_model_name_or_path": base.text,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: x for name, (x, _) in sizes.items() if x != rank},
        "alpha_pattern": {name: x for name, (_, x) in sizes.items() if x != alpha},
        "target_modules": list(sizes),
        "modules_to_save": sorted(name for name, each in written.items() if all(each)) or None,
        "fan_in_fan_out": is_transposed,
    }
    return config, {peft.PREFIX + name: np.ascontiguousarray(x) for name, x in tensors.items()}


def _floats(slot: Slot, is_merged: bool) -> np.ndarray:
    if is_merged and is_adapted(slot.layer) and slot.suffix == ".weight":
        return on_host(merged(slot.layer)).mT
    return floats(slot, np.float32)


def _factors(parts: Parts, settings: Any) -> tuple[np.ndarray, np.ndarray, float]:
    """Weights that Transformers keeps as one tensor get one adapter, with all their ranks."""
    outputs = sum(slot.layer.out_features for slot, _ in parts)
    adapted = [(slot.layer, form) for slot, form in parts if is_adapted(slot.layer)]
    scale, firsts, seconds = adapted[0][0].lora_scale, [], []
    for layer, form in adapted:
        a, b = (on_host(x.get_value()).T for x in (layer.lora_a, layer.lora_b))
        spread = np.zeros((outputs, len(a)), b.dtype)
        spread[form.rows(settings) if form.rows else slice(None)] = b * (layer.lora_scale / scale)
        firsts.append(a)
        seconds.append(spread)
    return np.concatenate(firsts), np.concatenate(seconds, 1), scale
