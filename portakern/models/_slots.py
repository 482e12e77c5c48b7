"""Applies a family's table of weights to a model."""

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Any

from flax import nnx

from portakern.models._family import Stored, Weight
from portakern.models._model import Model

_SUFFIXES = {"kernel": ".weight", "embedding": ".weight", "scale": ".weight", "bias": ".bias"}


class Role(enum.Enum):
    """What a parameter is, which decides how it is stored and quantized."""

    VECTOR = enum.auto()  # or any other array that is used as it is stored
    POSITIONS = enum.auto()  # an embedding that stays in floats
    ROUTER = enum.auto()  # a matrix that stays in floats
    EMBEDDING = enum.auto()
    HEAD = enum.auto()
    MATRIX = enum.auto()

    @property
    def is_transposed(self) -> bool:
        """Whether the floats in a file have their last two axes the other way round."""
        return self in (Role.ROUTER, Role.HEAD, Role.MATRIX)

    @property
    def is_quantized(self) -> bool:
        return self in (Role.EMBEDDING, Role.HEAD, Role.MATRIX)


@dataclasses.dataclass(frozen=True)
class Slot:
    """One parameter. The `input_format` of `layer` is the one that applies to it."""

    path: str
    parameter: Any
    layer: Any
    role: Role
    row: Weight
    indices: tuple[int, ...]
    suffix: str

    def forms(self, column: str) -> list[Stored]:
        """The ways in which a file may hold it, with whole names but for an expert's number."""
        forms = []
        for form in self.row.forms(column):
            changes: dict[str, Any] = {"name": numbered(form.name, self.indices) + self.suffix}
            if self.suffix == ".bias":
                changes |= {"transposed": False, "read": None, "write": None}
            forms.append(dataclasses.replace(form, **changes))
        return forms

    @property
    def name(self) -> str:
        """For people: Transformers' name, if it has one for just this parameter."""
        whole = (x.name for x in self.forms("transformers") if not x.rows and "#" not in x.name)
        return next(whole, self.path)

    @property
    def axes(self) -> tuple[str | None, ...]:
        return () if self.role is Role.VECTOR else self.row.axes

    @property
    def output_axis(self) -> int:
        """The one that `Stored.rows` picks from."""
        return -1 if self.role is Role.VECTOR else -2

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """As `Entry.shape`, while the parameter is floats."""
        shape = tuple(self.parameter.get_value().shape)
        return (*shape[:-2], shape[-1], shape[-2]) if self.role.is_transposed else shape


def numbered(name: str, indices: Sequence[int]) -> str:
    for index in indices:
        name = name.replace("*", str(index), 1)
    return name


def slots(model: Model, table: Sequence[Weight] | None = None) -> list[Slot]:
    """The parameters that the table names, a layer at a time. It is the model's own by default."""
    found: dict[str, Slot] = {}
    lists: dict[str, int] = {}
    for row in model._origin.family.weights if table is None else table:
        lists.setdefault(row.path.partition("*")[0], len(lists))
        for indices, holder, node in _follow(model, row.path.split(".")):
            for slot in _slots_at(row, indices, holder, node):
                found.setdefault(slot.path, slot)
    return sorted(found.values(), key=lambda x: (lists[x.row.path.partition("*")[0]], x.indices))


def _follow(node: Any, steps: list[str]) -> Iterator[tuple[tuple[int, ...], Any, Any]]:
    step, *rest = steps
    children: list[tuple[tuple[int, ...], Any]]
    if step == "*":
        children = [((index,), child) for index, child in enumerate(node)]
    else:
        children = [((), getattr(node, step, None) if isinstance(node, nnx.Module) else None)]
    for index, child in children:
        if child is not None and rest:
            yield from ((index + inner, holder, x) for inner, holder, x in _follow(child, rest))
        elif child is not None:
            yield index, node, child


def _slots_at(row: Weight, indices: tuple[int, ...], holder: Any, node: Any) -> Iterator[Slot]:
    path = numbered(row.path, indices)
    matrix = Role.HEAD if "vocabulary" in row.axes else Role.MATRIX
    roles = {"kernel": matrix, "embedding": Role.EMBEDDING}
    if not row.quantize:
        roles = {"kernel": Role.ROUTER, "embedding": Role.POSITIONS}
    if isinstance(node, nnx.Variable):
        if len(row.axes) in (0, node.get_value().ndim):
            role = roles["kernel"] if len(row.axes) > 1 else Role.VECTOR
            yield Slot(path, node, holder, role, row, indices, "")
    elif len(row.axes) <= 2:
        for name, suffix in _SUFFIXES.items():
            if isinstance(parameter := getattr(node, name, None), nnx.Variable):
                role = roles.get(name, Role.VECTOR)
                yield Slot(f"{path}.{name}", parameter, node, role, row, indices, suffix)
