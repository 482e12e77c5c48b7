"""Reads an MLP's hidden values as a formula, and names its activation."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from portakern._rewrite.axes import Mismatch
from portakern._rewrite.constants import elementwise
from portakern._rewrite.graph import Node, Role
from portakern._rewrite.match import Leave
from portakern._rewrite.terms import Term

# These are analytic, so two formulas in them that agree at the probes are the same function, with
# the same derivative. An activation is thus known by its values, however it is spelled.
SMOOTH = frozenset({
    "add", "div", "erf", "erfc", "exp", "integer_pow", "logistic", "mul", "neg", "pow", "square",
    "sub", "tanh",
})  # fmt: skip
OBSTACLES = ("clamp", "max", "min", "select_n", "stop_gradient")
_PARTS = ("slice", "split", "unstack")
_MOST_STEPS = 40
_GATES = np.concatenate([np.linspace(-6, 6, 48), [-300.0, -30.0, 30.0, 300.0]])
_UPS = np.cos(np.arange(_GATES.size)) + 1.5 * (-1) ** np.arange(_GATES.size)
_TANH = np.tanh(math.sqrt(2 / math.pi) * (_GATES + 0.044715 * _GATES**3))
_ACTIVATED = {
    "silu": _GATES / (1 + np.exp(-_GATES)),
    "gelu": _GATES * (1 + _TANH) / 2,
    "gelu_exact": _GATES * np.vectorize(math.erfc)(-_GATES / math.sqrt(2)) / 2,
    "relu": np.maximum(_GATES, 0),
}

Formula = Callable[[list[np.ndarray]], Any]  # of the values of the two branches


@dataclasses.dataclass
class Hidden:
    """Reads the hidden values as a formula in two branches. `obstacles` are the rest of it."""

    branches: list[Term] = dataclasses.field(default_factory=list)
    obstacles: list[Node] = dataclasses.field(default_factory=list)
    types: set[Any] = dataclasses.field(default_factory=set)
    steps: int = 0

    def read(self, term: Term, user: Node) -> Formula:
        if (number := term.number) is not None:
            return lambda _: np.float64(number)
        self.steps += 1
        if self.steps > _MOST_STEPS or term.op in ("rsqrt", "sqrt"):
            raise Mismatch
        if term.op in ("dot_general", *_PARTS) and term.core.value.role == Role.COMPUTED:
            index = next((i for i, known in enumerate(self.branches) if known.same(term)), None)
            if index is None:
                index = len(self.branches)
                self.branches.append(term)
            if index > 1:
                raise Mismatch
            return lambda values: values[index]
        # At 0, `jax.nn.relu` has the op's derivative, and a bare `maximum` has another.
        is_relu = term.op == "max" and term.core.value.is_hidden
        if not (is_relu or term.op in SMOOTH):
            self.obstacles.append(term.node if term.op in OBSTACLES else user)
            if term.op not in OBSTACLES:
                return lambda _: np.nan
        node = term.node
        self.types.add(term.core.dtype)
        operands = [self.read(operand, node) for operand in term.operands()]
        return lambda values: elementwise(node, [operand(values) for operand in operands])

    def activation(self, formula: Formula) -> tuple[str, int]:
        """Its name, and which branch is the gate."""
        # The code's constants are rounded to its dtype.
        epsilon = max(float(jnp.finfo(dtype).eps) for dtype in self.types)
        tolerance = min(8 * epsilon, 2e-3)
        errors = {
            (name, gate): np.max(np.abs(values / _UPS - activated) / (1 + np.abs(activated)))
            for gate, values in enumerate([formula([_GATES, _UPS]), formula([_UPS, _GATES])])
            for name, activated in _ACTIVATED.items()
        }
        close = [choice for choice, error in errors.items() if error <= tolerance]
        if not close:
            raise Leave("its activation is none of jax.nn.silu, jax.nn.gelu and jax.nn.relu")
        return min(close, key=errors.__getitem__)
