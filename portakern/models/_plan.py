"""Matches a model's parameters with a checkpoint's tensors, before a weight is read."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from portakern._checkpoints.checkpoint import Entry
from portakern._checkpoints.experts import stack
from portakern._quant import QuantizedArray
from portakern._quant.assemble import take_columns
from portakern.models._family import Stored
from portakern.models._model import Model, build
from portakern.models._open import Opened, bare_name
from portakern.models._slots import Role, Slot, slots

_QUICKLY_BUILT = 256  # layers


@dataclasses.dataclass(frozen=True)
class Item(Slot):
    """A slot, with the entries that fill it: one, or one for each expert."""

    form: Stored
    entries: tuple[Entry, ...]
    settings: Any
    is_from_adapter: bool = False

    def read(self) -> np.ndarray | QuantizedArray:
        """As `Entry.read`."""
        values = [self._part(entry.read()) for entry in self.entries]
        return stack(values, self.entries) if "#" in self.form.name else values[0]

    def _part(self, value: np.ndarray | QuantizedArray) -> np.ndarray | QuantizedArray:
        form = self.form
        rows = None if form.rows is None else form.rows(self.settings)
        if form.inputs is not None:
            value = _with_inputs(value, form.inputs(self.settings))
        if isinstance(value, QuantizedArray):
            if form.read is None:
                return value if rows is None else take_columns(value, rows)
            value = np.asarray(value.dequantize()).mT
        value = value.mT if form.transposed else value
        value = value if form.read is None else form.read(value, self.settings)
        if rows is None:
            return value
        return value[..., rows] if self.output_axis == -1 else value[..., rows, :]


def _with_inputs(value: Any, order: np.ndarray) -> np.ndarray | QuantizedArray:
    """A quantized weight's groups run along its inputs, so it keeps them and notes their order."""
    if np.array_equal(order, np.arange(len(order))):
        return value
    if not isinstance(value, QuantizedArray):
        return value[..., order]
    places = np.argsort(order).astype(np.int32)
    stored = np.broadcast_to(np.arange(len(order)), value.shape[:-1])
    return dataclasses.replace(
        value, row_order=places[stored if value.row_order is None else value.row_order]
    )


def plan(model: Model, opened: Opened) -> list[Item]:
    """Checks every name, shape and type. The model has no values yet."""
    found = slots(model, opened.table)
    _check_covered(model, found)
    if (overlay := opened.overlay) is None:
        return _matched(found, opened)
    given = [x for x in found if not overlay.tensors.keys().isdisjoint(keys_of(x, overlay))]
    items = {x.path: dataclasses.replace(x, is_from_adapter=True) for x in _matched(given, overlay)}
    items |= {x.path: x for x in _matched([x for x in found if x.path not in items], opened)}
    return [items[slot.path] for slot in found]


def keys_of(slot: Slot, opened: Opened) -> list[str]:
    """The keys of `opened.tensors` under which a slot's tensors may stand."""
    return [
        bare_name(form.name.replace("#", str(expert)), opened.prefixes)
        for form in _forms(slot, opened)
        for expert in range(slot.stored_shape[0] if "#" in form.name else 1)
    ]


def _matched(found: list[Slot], opened: Opened) -> list[Item]:
    items = _items(found, opened)
    used = {id(entry) for item in items for entry in item.entries}
    for _, entry in sorted(opened.tensors.items()):
        if id(entry) not in used and not _is_idle_bias(entry):
            raise ValueError(
                f"{entry.path} holds tensor {entry.name}, for which the model that its config "
                "describes has no place."
            )
    return items


def check_layers(opened: Opened) -> None:
    """Layers are slow to build, so the tensors must first bear out a great number of them."""
    layers: Any = getattr(opened.settings, "layers", ())
    is_count = isinstance(layers, int)
    count: int = layers if is_count else len(layers)
    if count <= _QUICKLY_BUILT:
        return

    @functools.cache
    def slots_of(alone: Any) -> list[Slot]:
        model = build(opened.origin, dataclasses.replace(opened.settings, layers=alone), np.float32)
        return [slot for slot in slots(model, opened.table) if slot.path.startswith("layers.0.")]

    for index in range(count):
        moved = (
            dataclasses.replace(
                slot, path=slot.path.replace("0", str(index), 1), indices=(index, *slot.indices[1:])
            )
            for slot in slots_of(1 if is_count else (layers[index],))
        )
        _items(list(moved), opened)


def _items(found: list[Slot], opened: Opened) -> list[Item]:
    forms = [_forms(slot, opened) for slot in found]
    outputs: collections.Counter[str] = collections.Counter()
    for slot, its_forms in zip(found, forms, strict=True):
        outputs.update({x.name: slot.stored_shape[slot.output_axis] for x in its_forms if x.rows})
    return [_item(slot, own, outputs, opened) for slot, own in zip(found, forms, strict=True)]


def _forms(slot: Slot, opened: Opened) -> list[Stored]:
    if opened.column is None:
        return [Stored(slot.path)]
    if not (forms := slot.forms(opened.column)):
        raise ValueError(f"{opened.name}: the family has no {opened.column} name for {slot.path}.")
    return forms


def _check_covered(model: Model, found: Iterable[Slot]) -> None:
    covered = {id(slot.parameter) for slot in found}
    for path, node in nnx.iter_graph(model, graph=True):
        is_empty = isinstance(node, nnx.Variable) and type(node.get_value()) is jax.ShapeDtypeStruct
        if is_empty and id(node) not in covered:
            raise ValueError(
                f"The family {model._origin.model_type!r} has no row in its table of weights for "
                f"{'.'.join(map(str, path))}."
            )


def _item(slot: Slot, forms: list[Stored], outputs: dict[str, int], opened: Opened) -> Item:
    form = next((x for x in forms if opened.find(x.name.replace("#", "0"))), forms[0])
    shape = list(slot.stored_shape)
    if form.rows:
        shape[slot.output_axis] = outputs[form.name]
    count = shape.pop(0) if "#" in form.name else 1
    names = (form.name.replace("#", str(expert)) for expert in range(count))
    entries = tuple(_entry(name, tuple(shape), slot, form, opened) for name in names)
    return Item(**vars(slot), form=form, entries=entries, settings=opened.settings)


def _entry(name: str, shape: tuple[int, ...], slot: Slot, form: Stored, opened: Opened) -> Entry:
    if (entry := opened.find(name)) is None:
        raise ValueError(f"{opened.name}: the weights lack tensor {name}.")
    if entry.format and slot.role is Role.VECTOR:
        raise ValueError(f"{entry.path}: tensor {entry.name} must be floats.")
    if form.write:
        shape = form.write(np.broadcast_to(np.int8(0), shape), opened.settings).shape
    if form.transposed and (form.read or not entry.format):
        shape = (*shape[:-2], shape[-1], shape[-2])
    if entry.shape != shape:
        raise ValueError(
            f"{entry.path}: tensor {entry.name} has shape {entry.shape}, but the config "
            f"implies {shape}."
        )
    entry.check_type()
    return entry


def _is_idle_bias(entry: Entry) -> bool:
    """Some quantizers save a bias of zeros for each layer that has none."""
    return entry.name.endswith(".bias") and not entry.format and not np.any(entry.read())
