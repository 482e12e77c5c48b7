"""Lays an adapter's whole tensors over a checkpoint's, which may make it another model.

They may untie the head, add tokens to the vocabulary, or bring a head for another task.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from portakern._checkpoints import peft
from portakern._checkpoints.checkpoint import Entry
from portakern._quant import QuantizedArray
from portakern.models._family import Config
from portakern.models._model import Origin, build
from portakern.models._open import Opened, bare_name, is_ignored, read_settings
from portakern.models._plan import keys_of
from portakern.models._slots import Role, Slot, slots

_CLASSIFIERS = ("classifier.out_proj.weight", "classifier.weight", "qa_outputs.weight")
# An untied head starts from the parameters that stood for it.
_TIED_TO = {"head.kernel": "embed.embedding", "head.bias": "head_bias"}
TABLE_UPDATES = {"lora_embedding_A", "lora_embedding_B", "trainable_tokens_delta"}


@dataclasses.dataclass(frozen=True, eq=False)
class _Table:
    """An entry whose values were worked out."""

    name: str
    path: Path
    values: np.ndarray
    format: None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def check_type(self) -> None:
        """They are floats."""

    def read(self) -> np.ndarray:
        return self.values


def prefixes_of(origin: Origin) -> tuple[str, ...]:
    return *origin.family.prefixes, "language_model"


def read_floats(entry: Entry, shape: tuple[int, ...]) -> np.ndarray:
    if entry.shape != shape:
        raise ValueError(
            f"{entry.path}: tensor {entry.name} has shape {entry.shape}, but the model needs "
            f"{shape}. Is the adapter for another model?"
        )
    entry.check_type()
    value = entry.read()
    return np.array(value.dequantize().mT if isinstance(value, QuantizedArray) else value, "f4")


def read_factors(
    tensors: Mapping[str, Entry], kind: str, inputs: int, outputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """[rank, inputs] and [outputs, rank]."""
    if tensors.keys() != {f"{kind}_A", f"{kind}_B"}:
        first = next(iter(tensors.values()))
        raise ValueError(f"{first.path}: tensor {first.name} lacks its other factor.")
    a, b = tensors[f"{kind}_A"], tensors[f"{kind}_B"]
    rank = max((*a.shape, 1)[0], 1)
    return read_floats(a, (rank, inputs)), read_floats(b, (outputs, rank))


def overlaid(base: Opened, adapter: peft.Adapter) -> Opened:
    """The model that PEFT makes of the two, but for the factors of its dense layers."""
    before = _slots_by_path(base)
    given, is_tied = _whole_tensors(base, before, adapter)
    opened = _refitted(base, adapter, given, is_tied)
    family, prefixes = opened.origin.family, prefixes_of(base.origin)
    given = {key: x for key, x in given.items() if not is_ignored(key, family, opened.settings)}
    overlay = dataclasses.replace(opened, column="transformers", tensors=given, prefixes=prefixes)

    after, tensors = _slots_by_path(opened), dict(base.tensors)
    for key in (key for slot in (*before.values(), *after.values()) for key in keys_of(slot, base)):
        tensors.pop(key, None)
    held = {**base.ignored, **base.tensors}
    for path, slot in after.items():
        if not given.keys().isdisjoint(keys_of(slot, overlay)):
            continue
        if adapter.is_copied(name := family.name_in_transformers(slot.name, opened.settings)):
            raise adapter.config.error(f"modules_to_save names {name}, which {peft.TENSORS} lacks.")
        keys = keys_of(slot, base)
        tensors |= {key: held[key] for key in keys if key in held}
        if path not in before and (tied := before.get(_TIED_TO.get(path, ""))):
            tensors |= dict.fromkeys(keys[:1], _entry_of(tied, base))
    return dataclasses.replace(opened, tensors=tensors, overlay=overlay)


def _slots_by_path(opened: Opened) -> dict[str, Slot]:
    model = build(opened.origin, opened.settings, np.float32)
    return {slot.path: slot for slot in slots(model, opened.table)}


def _entry_of(slot: Slot, opened: Opened) -> Entry:
    for key in (key for key in keys_of(slot, opened) if key in opened.tensors):
        return opened.tensors[key]
    raise ValueError(f"{opened.name}: the weights lack tensor {slot.name}.")


def _whole_tensors(
    base: Opened, before: Mapping[str, Slot], adapter: peft.Adapter
) -> tuple[dict[str, Entry], bool]:
    """By their bare names, and whether the head is still the embedding."""

    def bare(name: str) -> str:
        return bare_name(name, prefixes_of(base.origin))

    copies = {bare(name): x for name, x in adapter.copies.items()}
    given: dict[str, Entry] = {bare(name): x for name, x in adapter.overwritten.items()}
    modules = {bare(f"{module}.weight"): module for module in adapter.updates}
    tables = {
        bare(slot.name): slot
        for slot in before.values()
        if slot.role in (Role.EMBEDDING, Role.POSITIONS, Role.HEAD)
    }
    is_tied = getattr(base.settings, "tied_embeddings", False)
    embed, head = _embed_and_head(base) if is_tied else ("", "")
    if is_tied:
        tables[head] = tables[embed]
        shared = given.get(head) or given.get(embed)
        if adapter.config.flag("ensure_weight_tying") and copies.keys() & {embed, head}:
            shared = copies.get(embed) or copies[head]
            copies = {key: x for key, x in copies.items() if key not in (embed, head)}
        given |= dict.fromkeys((embed, head), shared) if shared else {}
    given |= copies

    # PEFT gives a tied head the embedding's trained tokens, unless it has others of its own.
    shares_tokens = False
    if is_tied and "trainable_tokens_delta" in adapter.updates.get(modules.get(embed, ""), ()):
        its_own = adapter.trained_tokens(modules[head]) if head in modules else ()
        shares_tokens = its_own in ((), adapter.trained_tokens(modules[embed]))
        if shares_tokens and (
            head in copies or "lora_A" in adapter.updates.get(modules.get(head, ""), ())
        ):
            raise adapter.config.error(
                "trainable_token_indices cannot join another change to a tied head."
            )
    for key, module in modules.items():
        if adapter.updates[module].keys() <= TABLE_UPDATES and not (shares_tokens and key == head):
            if key not in tables:
                raise no_place(next(iter(adapter.updates[module].values())))
            given[key] = _updated(given.get(key) or _entry_of(tables[key], base), module, adapter)
    is_tied &= shares_tokens or (given.get(embed) is given.get(head) and head not in modules)
    return {key: x for key, x in given.items() if not (is_tied and key == head)}, is_tied


def _embed_and_head(base: Opened) -> tuple[str, str]:
    """Their bare names, for a model that has a vocabulary."""
    rows = {row.path: row for row in reversed(base.table)}
    embed, head = (
        bare_name(f"{rows[path].forms('transformers')[0].name}.weight", prefixes_of(base.origin))
        if path in rows
        else ""
        for path in ("embed", "head")
    )
    return embed, head


def no_place(entry: Entry) -> ValueError:
    return ValueError(
        f"{entry.path} holds tensor {entry.name}, for which the model has no place. An adapter "
        "must be for this model, and adapt only its dense layers and embeddings."
    )


def _updated(table: Entry, module: str, adapter: peft.Adapter) -> Entry:
    """An embedding's update is added in at once, since its layer takes no factors."""
    tensors = adapter.updates[module]
    count, features = (*table.shape, 0, 0)[:2]
    values = read_floats(table, (count, features))
    if (rows := tensors.get("trainable_tokens_delta")) is not None:
        tokens = adapter.trained_tokens(module)
        if not tokens or not all(0 <= token < count for token in tokens):
            raise adapter.config.error(
                f"trainable_token_indices must name rows of {module}, from 0 to {count - 1}."
            )
        values[list(tokens)] = read_floats(rows, (len(tokens), features))
    else:
        a, b = read_factors(tensors, "lora_embedding", count, features)
        values += adapter.scale(module, len(a)) * (b @ a).T
    return _Table(f"{peft.PREFIX}{module}.weight", next(iter(tensors.values())).path, values)


def _refitted(
    base: Opened, adapter: peft.Adapter, given: Mapping[str, Entry], is_tied: bool
) -> Opened:
    """With the config that these tensors and the adapter's task call for."""
    family, values = base.origin.family, json.loads(base.origin.config)
    changes: dict[str, object] = {}
    if getattr(base.settings, "tied_embeddings", False) and not is_tied:
        changes["tie_word_embeddings"] = False
    if (embed := given.get(_embed_and_head(base)[0])) and embed.shape:
        changes["vocab_size"] = embed.shape[0]
    labels = next((given[x].shape[0] for x in _CLASSIFIERS if x in given and given[x].shape), None)
    if labels not in (None, getattr(base.settings, "labels", None)):
        changes |= {"num_labels": labels, "id2label": None, "label2id": None}
    if architecture := _architecture(base, adapter, has_classifier=labels is not None):
        changes["architectures"] = [architecture]
    if all(values.get(key) == value for key, value in changes.items()):
        return base
    values = {
        key: x for key, x in (values | changes).items() if x is not None or key not in changes
    }
    config = Config(adapter.config.path, values, dict(base.origin.texts))
    if family.fit is not None and architecture and base.column == "transformers":
        config = config.under({}, family.fit(config, {*base.tensors, *base.ignored, *given}))
    origin, settings = read_settings(config)
    return dataclasses.replace(base, origin=origin, settings=settings)


def _architecture(base: Opened, adapter: peft.Adapter, *, has_classifier: bool) -> str | None:
    """Transformers' class for the adapter's task, where the family has a choice of them."""
    known, task = base.origin.family.architectures, adapter.config.get("task_type")
    if task is not None:
        adapter.config.one_of("task_type", None, [*peft.TASKS, "SEQ_2_SEQ_LM"])
    # PEFT has no task for images, so such a classifier comes under any.
    endings = ("ForImageClassification",) * has_classifier + peft.TASKS.get(task, ())
    if found := [name for ending in endings for name in known if name.endswith(ending)]:
        return found[0] if len(known) > 1 and task != "CAUSAL_LM" else None
    if task in peft.HEADS:
        raise adapter.config.error(
            f"task_type is {task}, but {base.origin.model_type} loads only as {', '.join(known)}."
        )
    return None
