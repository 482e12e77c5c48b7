"""What a pattern hands to the walk, and the checks that the patterns share."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis
from portakern._rewrite.graph import Node, Value
from portakern._rewrite.terms import FLOATS, Term

_PRECISIONS = (None, "default", "high", "highest")
# The algorithms that the ops follow anyway, for operands of the algorithm's own type.
_USUAL_ALGORITHMS = {"BF16_BF16_F32": jnp.bfloat16, "F16_F16_F32": jnp.float16}
_SMALL_WEIGHT, _FEW_ROWS = 1 << 14, 512


class Leave(Exception):
    """The code is the pattern, or nearly, but stays as it is. The message tells the user why.

    Attributes:
      op: for the report, if it is not the pattern's own.
      spared: nodes on which no other pattern is tried.
    """

    op: str | None = None
    spared: Sequence[Node] = ()


class Operands:
    """The arrays that a match asked for."""

    def __init__(self, arrays: dict[Value, Any]) -> None:
        self._arrays = arrays

    def __getitem__(self, value: Value) -> Any:
        return self._arrays[value]

    def arranged(self, term: Term, *target: Sequence[Axis], compact: bool = False) -> Any:
        array = jnp.asarray(self._arrays[term.value])
        return axes.arrange(array, term.layout, target, compact=compact)


@dataclasses.dataclass(frozen=True)
class Match:
    """Another way to compute `result`.

    Attributes:
      inputs: all that `compute` reads.
      compute: gives `result` in its shape; the walk restores its dtype and sharding. If the node
        of `result` has several outputs, it gives a list of them all.
      detail: for the report.
      op: for the report, if it is not the pattern's own.
      others: earlier values that it computes too. If there are any, `compute` gives a list of
        `result` and these. Nothing that follows from them before `result` may have an effect.
    """

    result: Value
    inputs: Sequence[Value]
    compute: Callable[[Operands], Any]
    detail: str
    op: str | None = None
    others: Sequence[Value] = ()


@dataclasses.dataclass(frozen=True)
class Pattern:
    """`find` is tried on each equation whose primitive is among `anchors`.

    It returns a `Match`, or raises `Mismatch` or `Leave`.

    Attributes:
      keeps_no_products: whether not storing its inner products is the op's purpose, so that it
        is used even under a checkpoint policy that would save them.
    """

    op: str
    anchors: tuple[str, ...]
    find: Callable[[Term], Match]
    keeps_no_products: bool = False


def check_private(
    starts: Iterable[Value],
    result: Value,
    inputs: Iterable[Value],
    what: str,
    others: Sequence[Value] = (),
) -> None:
    """Leaves the pattern unless what follows from `starts` serves only `result` or `others`."""
    end = max(value.node.position for value in (result, *others) if value.node)
    waiting, seen, inputs = list(starts), {result, *others}, set(inputs)
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if value.is_result:
            raise Leave(f"{what} are also returned; return them only when they are needed")
        if value in inputs:
            raise Leave(f"{what} also feed another of its operands")
        for user in value.users:
            if user.position > end or user.equation.effects:
                raise Leave(f"{what} are also used by {describe(user)}")
            waiting += user.outputs


def describe(node: Node) -> str:
    is_custom = node.name in ("custom_jvp_call", "custom_vjp_call")
    return f"`{node.name.removesuffix('_call') if is_custom else node.name}` at {node.source}"


def float_type(*values: Term | Value) -> Any:
    """The narrowest dtype that holds all of theirs."""
    for value in values:
        if value.dtype not in FLOATS:
            raise Leave(f"it works in {value.dtype}, and the ops take 16, 32 and 64-bit floats")
    return jnp.result_type(*(value.dtype for value in values))


def precision_of(*products: Node) -> Callable[[], AbstractContextManager[Any]]:
    """A scope in which the ops are as precise as the most precise of the products."""
    name = precision_name(*products)
    return lambda: contextlib.nullcontext() if name is None else jax.default_matmul_precision(name)


def precision_name(*products: Node) -> str | None:
    return max((name for node in products for name in _precisions(node)), key=_PRECISIONS.index)


def _precisions(node: Node) -> list[str | None]:
    precision = node.params["precision"]
    if precision is None:
        return [None]
    if isinstance(precision, tuple) and isinstance(precision[0], jax.lax.Precision):
        return [side.name.lower() for side in precision]
    name = getattr(precision, "name", None)
    if name == "F32_F32_F32":
        return ["highest"]
    if name == "DEFAULT" or (
        name in _USUAL_ALGORITHMS
        and all(value.dtype == _USUAL_ALGORITHMS[name] for value in node.inputs[:2])
    ):
        return [None]
    raise Leave(f"it asks for the algorithm {precision}; use a `jax.lax.Precision`")


def is_on_mesh(*values: Value) -> bool:
    return any(value.aval.sharding.mesh.size > 1 for value in values)


def at_most(size: Any, limit: Any) -> bool:
    """False where a symbolic size leaves it open."""
    return isinstance(size, int) and isinstance(limit, int) and size <= limit


def type_name(dtype: Any, *sizes: Any) -> str:
    return f"{dtype}[{','.join(map(str, sizes))}]"


def is_cheap_to_copy(weight: Term, rows: Any) -> bool:
    """Whether rearranging a weight at each call costs little beside its product with `rows`."""
    return at_most(axes.size_of(weight.axes), _SMALL_WEIGHT) or not at_most(rows, _FEW_ROWS)
