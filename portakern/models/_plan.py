"""Matches a decoder's parameters with the tensors of a Transformers checkpoint."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import nnx

from portakern._checkpoints.safetensors import Entry
from portakern.models._decoder import Block, Decoder
from portakern.nnx import MoE

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "o_proj"}
_MIXTRAL_EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}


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


@dataclasses.dataclass(frozen=True)
class Item:
    """One parameter. Its entries are stacked if there are several; matrices are stored [N, K]."""

    parameter: nnx.Variable
    role: Role
    entries: tuple[Entry, ...]
    stacked: bool = False
    rows: slice | None = None  # of a tensor that holds two parameters

    def read(self) -> np.ndarray:
        arrays = [entry.read() for entry in self.entries]
        array = np.stack(arrays) if self.stacked else arrays[0]
        return array if self.rows is None else array[..., self.rows, :]


class _Planner:
    def __init__(self, tensors: dict[str, Entry], source: str) -> None:
        self._tensors, self._source = tensors, source
        self._used: set[str] = set()

    def plan(self, model: Decoder) -> list[Item]:
        tied = model.head is None
        # Of a tied pair, either may be the one that was saved.
        only_head = _HEAD in self._tensors and _EMBEDDING not in self._tensors
        table = _HEAD if tied and only_head else _EMBEDDING
        items = [self._item(model.embed.embedding, Role.EMBEDDING, table)]
        for index, block in enumerate(model.layers):
            items += self._block(block, f"model.layers.{index}")
        items.append(self._item(model.norm.scale, Role.VECTOR, "model.norm.weight"))
        if not tied:
            items += self._linear(model.head, Role.HEAD, "lm_head")
        for name in sorted(self._tensors.keys() - self._used - {_HEAD}):
            if not name.endswith("rotary_emb.inv_freq"):
                raise ValueError(
                    f"{self._tensors[name].path} holds tensor {name}, for which the model that "
                    "config.json describes has no place."
                )
        return items

    def _block(self, block: Block, prefix: str) -> Iterator[Item]:
        attention = block.attention
        norms = {
            "input_layernorm": block.attention_norm,
            "post_attention_layernorm": block.mlp_norm,
            "self_attn.q_norm": attention.query_norm,
            "self_attn.k_norm": attention.key_norm,
        }
        for name, norm in norms.items():
            if norm is not None:
                yield self._item(norm.scale, Role.VECTOR, f"{prefix}.{name}.weight")
        for ours, theirs in _PROJECTIONS.items():
            role = Role.FROM_HEADS if ours == "out" else Role.INTO_HEADS
            yield from self._linear(getattr(attention, ours), role, f"{prefix}.self_attn.{theirs}")
        if isinstance(block.mlp, MoE):
            mixtral = f"{prefix}.block_sparse_moe.gate.weight" in self._tensors
            prefix += ".block_sparse_moe" if mixtral else ".mlp"
            yield from self._linear(block.mlp.router, Role.ROUTER, f"{prefix}.gate")
        for name in ("gate", "up", "down"):
            role = Role.FROM_HIDDEN if name == "down" else Role.INTO_HIDDEN
            if isinstance(block.mlp, MoE):
                yield self._experts(getattr(block.mlp, name), role, f"{prefix}.experts", name)
            else:
                yield from self._linear(getattr(block.mlp, name), role, f"{prefix}.mlp.{name}_proj")

    def _linear(self, layer: Any, role: Role, prefix: str) -> Iterator[Item]:
        yield self._item(layer.kernel, role, f"{prefix}.weight")
        if layer.bias is not None:
            yield self._item(layer.bias, Role.VECTOR, f"{prefix}.bias")

    def _experts(self, parameter: Any, role: Role, prefix: str, name: str) -> Item:
        count, depth, columns = parameter.get_value().shape
        if f"{prefix}.down_proj" not in self._tensors:
            theirs = _MIXTRAL_EXPERTS[name] if "block_sparse_moe" in prefix else f"{name}_proj"
            names = (f"{prefix}.{e}.{theirs}.weight" for e in range(count))
            return Item(
                parameter, role, tuple(self._entry(n, (columns, depth)) for n in names), True
            )
        if name == "down":
            return Item(
                parameter, role, (self._entry(f"{prefix}.down_proj", (count, columns, depth)),)
            )
        fused = self._entry(f"{prefix}.gate_up_proj", (count, 2 * columns, depth))
        half = slice(columns) if name == "gate" else slice(columns, None)
        return Item(parameter, role, (fused,), rows=half)

    def _item(self, parameter: Any, role: Role, name: str) -> Item:
        shape = parameter.get_value().shape
        return Item(
            parameter, role, (self._entry(name, shape if role is Role.EMBEDDING else shape[::-1]),)
        )

    def _entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        if (entry := self._tensors.get(name)) is None:
            raise ValueError(f"{self._source}: the safetensors weights lack tensor {name}.")
        if entry.shape != shape:
            raise ValueError(
                f"{entry.path}: tensor {name} has shape {entry.shape}, but config.json implies "
                f"{shape}."
            )
        entry.check_type()
        self._used.add(name)
        return entry


def plan(model: Decoder, tensors: dict[str, Entry], source: str) -> list[Item]:
    """Checks every name, shape and type, before a byte of the weights is read."""
    return _Planner(tensors, source).plan(model)
