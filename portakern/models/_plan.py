"""Matches a decoder's parameters with the tensors of a Transformers checkpoint."""

import dataclasses
import enum
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from portakern._checkpoints.checkpoint import Checkpoint, Entry
from portakern._checkpoints.config import Config, Experts, Layer
from portakern._checkpoints.experts import stack
from portakern._quant import QuantizedArray
from portakern.models._decoder import Block, Decoder
from portakern.nnx import MoE

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
_MIXTRAL_EXPERTS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
# Older writers saved these, which follow from the config.
_DERIVED = re.compile(r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)")


class Role(enum.Enum):
    """What a parameter is, which decides how it is stored, quantized and sharded."""

    VECTOR = enum.auto()
    ROUTER = enum.auto()
    EMBEDDING = enum.auto()
    HEAD = enum.auto()
    INTO_HEADS = enum.auto()
    FROM_HEADS = enum.auto()
    INTO_HIDDEN = enum.auto()
    FROM_HIDDEN = enum.auto()


class Slot(NamedTuple):
    name: str  # in Transformers, with a layer's experts stacked
    parameter: Any  # an nnx.Variable
    role: Role


def slots(model: Decoder) -> Iterator[Slot]:
    """Every parameter of a decoder."""
    yield Slot(_EMBEDDING, model.embed.embedding, Role.EMBEDDING)
    for index, block in enumerate(model.layers):
        yield from _block(block, f"model.layers.{index}")
    yield Slot("model.norm.weight", model.norm.scale, Role.VECTOR)
    if model.head is not None:
        yield from _linear(model.head, Role.HEAD, "lm_head")


def _block(block: Block, prefix: str) -> Iterator[Slot]:
    attention = block.attention
    norms = {
        "input_layernorm": block.attention_norm,
        "post_attention_layernorm": block.mlp_norm,
        "self_attn.q_norm": attention.query_norm,
        "self_attn.k_norm": attention.key_norm,
    }
    for name, norm in norms.items():
        if norm is not None:
            yield Slot(f"{prefix}.{name}.weight", norm.scale, Role.VECTOR)
    for ours, theirs in _PROJECTIONS.items():
        role = Role.FROM_HEADS if ours == "out" else Role.INTO_HEADS
        yield from _linear(getattr(attention, ours), role, f"{prefix}.self_attn.{theirs}")
    if isinstance(block.mlp, MoE):
        yield from _linear(block.mlp.router, Role.ROUTER, f"{prefix}.mlp.gate")
    for name in ("gate", "up", "down"):
        role = Role.FROM_HIDDEN if name == "down" else Role.INTO_HIDDEN
        if isinstance(block.mlp, MoE):
            yield Slot(f"{prefix}.mlp.experts.{name}_proj", getattr(block.mlp, name), role)
        else:
            yield from _linear(getattr(block.mlp, name), role, f"{prefix}.mlp.{name}_proj")


def _linear(layer: Any, role: Role, prefix: str) -> Iterator[Slot]:
    yield Slot(f"{prefix}.weight", layer.kernel, role)
    if layer.bias is not None:
        yield Slot(f"{prefix}.bias", layer.bias, Role.VECTOR)


@dataclasses.dataclass(frozen=True)
class Item:
    """A slot, with the entries that fill it."""

    name: str
    parameter: nnx.Variable
    role: Role
    entries: tuple[Entry, ...]
    stacked: bool = False  # there is an entry for each expert
    rows: slice | None = None  # of a float tensor that holds two parameters

    def read(self) -> np.ndarray | QuantizedArray:
        """As `Entry.read`."""
        if self.stacked:
            return stack([entry.read() for entry in self.entries], self.entries)
        value: Any = self.entries[0].read()
        return value if self.rows is None else value[..., self.rows, :]


class _Planner:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tensors, self._source = checkpoint.tensors, checkpoint.name
        self._used: set[str] = set()

    def plan(self, model: Decoder) -> list[Item]:
        items = [self._item(slot, tied=model.head is None) for slot in slots(model)]
        for name in sorted(self._tensors.keys() - self._used - {_HEAD}):
            entry = self._tensors[name]
            if not (_DERIVED.fullmatch(name) or _is_idle_bias(name, entry)):
                raise ValueError(
                    f"{entry.path} holds tensor {entry.name}, for which the model that its config "
                    "describes has no place."
                )
        return items

    def check_layers(self, config: Config) -> None:
        @functools.cache
        def block(experts: Experts | None) -> Block:
            alone = dataclasses.replace(config, layers=(Layer(None, experts),))
            return Decoder(alone, np.float32, None).layers[0]

        for index, layer in enumerate(config.layers):
            for slot in _block(block(layer.experts), f"model.layers.{index}"):
                self._item(slot, tied=False)

    def _item(self, slot: Slot, tied: bool) -> Item:
        name, shape = slot.name, slot.parameter.get_value().shape
        if slot.role not in (Role.VECTOR, Role.EMBEDDING):
            shape = (*shape[:-2], shape[-1], shape[-2])
        # Of a tied pair, either may be the one that was saved.
        if name == _EMBEDDING and tied and name not in self._tensors and _HEAD in self._tensors:
            name = _HEAD
        layer, _, inner = name.partition(".mlp.")
        if f"{layer}.block_sparse_moe.gate.weight" in self._tensors:
            name = f"{layer}.block_sparse_moe.{inner}"
        if len(shape) == 3 and name not in self._tensors:
            return self._experts(slot, name, shape)
        entry = self._entry(name, shape)
        if entry.format and slot.role is Role.VECTOR:
            raise ValueError(f"{entry.path}: tensor {entry.name} must be floats.")
        return Item(*slot, (entry,))

    def _experts(self, slot: Slot, name: str, shape: tuple[int, ...]) -> Item:
        (prefix, _, projection), (count, columns, depth) = name.rpartition("."), shape
        if f"{prefix}.gate_up_proj" in self._tensors and projection != "down_proj":
            fused = self._entry(f"{prefix}.gate_up_proj", (count, 2 * columns, depth))
            half = slice(columns) if projection == "gate_proj" else slice(columns, None)
            return Item(*slot, (fused,), rows=half)
        projection = _MIXTRAL_EXPERTS[projection] if "block_sparse_moe" in prefix else projection
        names = (f"{prefix}.{expert}.{projection}.weight" for expert in range(count))
        return Item(*slot, tuple(self._entry(name, shape[1:]) for name in names), stacked=True)

    def _entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        if (entry := self._tensors.get(name)) is None:
            raise ValueError(f"{self._source}: the weights lack tensor {name}.")
        if entry.shape != shape:
            raise ValueError(
                f"{entry.path}: tensor {entry.name} has shape {entry.shape}, but the config "
                f"implies {shape}."
            )
        entry.check_type()
        self._used.add(name)
        return entry


def _is_idle_bias(name: str, entry: Entry) -> bool:
    """Some quantizers save a bias of zeros for each layer that has none."""
    return name.endswith(".bias") and not entry.format and not np.any(entry.read())


def settled_config(checkpoint: Checkpoint) -> Config:
    """The config to build, once the tensors bear out its layers, which are slow to build.

    As in Transformers, a stored head that differs from the embedding is not tied to it.
    """
    config = checkpoint.config
    _Planner(checkpoint).check_layers(config)
    table, head = (checkpoint.tensors.get(name) for name in (_EMBEDDING, _HEAD))
    if config.tied_embeddings and table and head and not _are_equal(table, head):
        return dataclasses.replace(config, tied_embeddings=False)
    return config


def _are_equal(first: Entry, second: Entry) -> bool:
    if first.format or second.format or first.shape != second.shape:
        return False
    first.check_type()
    second.check_type()
    one, other = np.asarray(first.read()), np.asarray(second.read())
    return bool(np.equal(one, other, signature="ff->?").all())


def plan(model: Decoder, checkpoint: Checkpoint) -> list[Item]:
    """Checks every name, shape and type, before a weight is read."""
    return _Planner(checkpoint).plan(model)
