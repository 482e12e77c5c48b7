"""Reads what is done to a product on its way to a softmax: scalings, a cap and biases."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis
from portakern._rewrite.graph import Node
from portakern._rewrite.match import Leave, Operands, describe
from portakern._rewrite.readers.expressions import PRIMITIVES
from portakern._rewrite.terms import Term

# More than any op takes, so that the report can name the step that is in the way.
_FOLLOWED = frozenset(
    {*PRIMITIVES, "custom_jvp_call", "custom_vjp_call", "optimization_barrier", "slice"}
)
_MOST_STEPS = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A primitive that makes `result` from the operand at `index`, among others."""

    result: Term
    operands: Sequence[Term]
    index: int

    @property
    def node(self) -> Node:
        return self.result.node

    @property
    def name(self) -> str | None:
        return _name(self.result)

    @property
    def other(self) -> Term:
        """The other operand of arithmetic, or the other case of a select."""
        return self.operands[-1 if self.index < len(self.operands) - 1 else -2]

    @property
    def is_select(self) -> bool:
        return self.name == "select_n" and self.operands[0].dtype == bool

    @property
    def is_scaling(self) -> bool:
        return self.name == "mul" or (self.name == "div" and self.index == 0)

    @property
    def factor(self) -> float | None:
        """What it multiplies by, if that is all that it does and the number is known."""
        if self.name == "neg":
            return -1.0
        if not self.is_scaling or not (number := self.other.number):
            return None
        return number if self.name == "mul" else 1 / number


def scale_rows(
    array: Any, steps: Sequence[Step], operands: Operands, rows: Sequence[Sequence[Axis]]
) -> Any:
    """Scales `array`, which is [*rows, any], as `steps` do. They must vary only along `rows`."""
    for step in steps:
        factor = step.other.number or operands.arranged(step.other.source, *rows, (), compact=True)
        array = array * factor if step.name == "mul" else array / factor
    return array


def paths(
    term: Term,
    is_start: Callable[[Term], bool],
    through: Collection[str] = _FOLLOWED,
    depth: int = _MOST_STEPS,
) -> Iterator[tuple[Term, list[Step]]]:
    """Each start that `term` is computed from, with the steps of one way from there on."""
    seen = set()

    def back(term: Term, later: list[Step]) -> Iterator[tuple[Term, list[Step]]]:
        if is_start(term):
            yield term, later
        elif len(later) < depth and _name(term) in through and term.core.value not in seen:
            seen.add(term.core.value)
            for index, operand in enumerate(operands := _operands(term)):
                if operand.dtype == term.core.dtype and operand.number is None:
                    yield from back(operand, [Step(term.core, operands, index), *later])

    return back(term, [])


def _operands(term: Term) -> list[Term]:
    node, core = term.node, term.core
    if node.name == "slice":
        sides = zip(node.inputs[0].shape, core.value.shape, core.layout, strict=True)
        layout = (group if size == kept else axes.fresh([size])[0] for size, kept, group in sides)
        return [core.with_(node.inputs[0], layout)]
    if node.name == "dot_general":
        return list(term.multiplied()[:2])
    is_elementwise = node.name in PRIMITIVES or all(
        value.shape in ((), core.value.shape) for value in node.inputs
    )
    return term.operands() if is_elementwise else []


def _name(term: Term) -> str | None:
    """An einsum that sums over nothing only multiplies."""
    sums_nothing = term.op == "dot_general" and not term.node.params["dimension_numbers"][0][0]
    return "mul" if sums_nothing else term.op


def is_product(term: Term) -> bool:
    return _name(term) == "dot_general"


@dataclasses.dataclass(frozen=True)
class Bias:
    """Adds `amount * term`."""

    term: Term
    amount: float


@dataclasses.dataclass
class Logits:
    """`cap * tanh(scale * product / cap)`, plus the `biases`.

    Attributes:
      scalings: by arrays that are not known now. They come before all else.
      capped: how many of `biases` come inside the cap.
      cuts: slices of the logits.
      dtypes: those that the steps work in.
    """

    scale: float = 1.0
    cap: float | None = None
    biases: list[Bias] = dataclasses.field(default_factory=list)
    scalings: list[Step] = dataclasses.field(default_factory=list)
    capped: int = 0
    cuts: list[Step] = dataclasses.field(default_factory=list)
    dtypes: set[Any] = dataclasses.field(default_factory=set)

    @classmethod
    def after(cls, steps: Sequence[Step]) -> "Logits":
        logits = cls()
        for step in steps:
            logits._take(step)
        return logits

    def _take(self, step: Step) -> None:
        name = step.name
        self.dtypes.add(step.result.dtype)
        if step.factor is not None:
            self._multiply(step.factor)
        elif step.is_scaling and not self.biases and self.cap is None:
            self.scalings.append(step)
        elif name in ("add", "sub"):
            if name == "sub" and step.index == 1:
                self._multiply(-1.0)
            sign = -1.0 if name == "sub" and step.index == 0 else 1.0
            if step.other.number != 0:
                self.biases.append(Bias(step.other.source, sign))
        elif name == "tanh" and self.cap is None:
            self.cap, self.capped = 1.0, len(self.biases)
        elif name == "slice":
            self.cuts.append(step)
        else:
            raise in_the_way(step)

    def _multiply(self, factor: float) -> None:
        self.scale *= factor
        self.cap = self.cap and self.cap * abs(factor)
        self.biases = [dataclasses.replace(c, amount=c.amount * factor) for c in self.biases]


def in_the_way(step: Step) -> Leave:
    return Leave(f"the logits pass through {describe(step.node)}, which the op has no option for")
