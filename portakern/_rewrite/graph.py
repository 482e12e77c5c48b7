"""A jaxpr as a graph in which each value knows its users, and plain `jit` calls are inlined."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from portakern import _compat
from portakern._dispatch.rules.computation import restricted
from portakern._ops.matmul import kept
from portakern._rewrite import sources

# These hand on some or all of their first operand, so a weight is still one after them.
_CARRIERS = frozenset({
    "all_gather", "broadcast_in_dim", "convert_element_type", "copy", "device_put", "dynamic_slice",
    "name", "portakern_untrainable", "pvary", "reshape", "reshard", "sharding_constraint", "slice",
    "split", "squeeze", "stop_gradient", "transpose", "unstack",
})  # fmt: skip


class Role(enum.IntEnum):
    """How much a value looks like a weight."""

    COMPUTED = 0
    STORED = 1  # an argument or a captured array, or a part of one
    QUANTIZED = 2


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """One array of the program.

    Attributes:
      node: what computes it, or None for an argument or a constant.
      known: a constant's contents, which are a tracer if the function captured one.
      inside: for the result of one of JAX's own `custom_jvp` functions, the same value in that
        function's body. Patterns read the body, but only the call is ever evaluated.
      outside: for an argument of a body, the same value in the graph around it.
    """

    aval: Any
    node: "Node | None" = None
    known: Any = None
    role: Role = Role.COMPUTED
    inside: "Value | None" = None
    outside: "Value | None" = None
    is_hidden: bool = False
    is_result: bool = False
    users: list["Node"] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(self.users) == 1 and not self.is_result else None


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One equation. `callers` are the equations that it is nested in, innermost first."""

    equation: Any
    callers: tuple[Any, ...]
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    position: int = -1

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def source(self) -> str:
        return sources.line((self.equation, *self.callers))


class Graph:
    """The equations that the results and the effects need, in their order.

    `instead` gives, by an equation's `id`, a jaxpr that is inlined in its place.
    """

    def __init__(
        self,
        jaxpr: Any,
        arguments: Sequence[Value],
        callers: tuple[Any, ...],
        instead: Mapping[int, Any] | None = None,
    ) -> None:
        self.arguments, self._source = list(arguments), (jaxpr, callers)
        nodes: list[Node] = []
        self.results = _inline(jaxpr, self.arguments, callers, nodes, False, instead or {})
        for value in self.results:
            value.is_result = True
        self.nodes: list[Node] = []
        for node in reversed(nodes):
            if node.equation.effects or any(v.users or v.is_result for v in node.outputs):
                self.nodes.append(node)
                for value in dict.fromkeys(node.inputs):
                    value.users.append(node)
        self.nodes.reverse()
        for position, node in enumerate(self.nodes):
            node.position = position

    def with_(self, instead: Mapping[int, Any]) -> "Graph":
        arguments = [dataclasses.replace(v, users=[], is_result=False) for v in self.arguments]
        return Graph(self._source[0], arguments, self._source[1], instead)


def bind(node: Node, arrays: list[Any]) -> Sequence[Any]:
    primitive = node.equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(node.params))
    return results if primitive.multiple_results else [results]


@contextlib.contextmanager
def as_traced(node: Node) -> Iterator[None]:
    """Keeps the equation's source line, name scopes and mesh, for errors and profiles."""
    names = _compat.private("current_name_stack")()
    inlined = []
    for caller in node.callers:
        if caller.primitive.name != "jit":
            break
        inlined.append(caller)
    for equation in (*reversed(inlined), node.equation):
        names += equation.source_info.name_stack
    traceback = sources.outside_jax((node.equation, *node.callers))[0].source_info.traceback
    with _compat.private("user_context")(traceback, name_stack=names), node.equation.ctx.manager:
        yield


def opened(jaxpr: Any) -> Any:
    """The jaxpr itself, whether or not it came with constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def is_literal(atom: Any) -> bool:
    return hasattr(atom, "val")


def _inline(
    jaxpr: Any,
    arguments: list[Value],
    callers: tuple[Any, ...],
    nodes: list[Node],
    hidden: bool,
    instead: Mapping[int, Any],
) -> list[Value]:
    body = opened(jaxpr)
    values = dict(zip(body.invars, arguments, strict=True))
    for variable, known in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
        values[variable] = Value(variable.aval, known=known, role=Role.STORED)

    def read(atoms: Iterable[Any]) -> list[Value]:
        return [
            Value(a.aval, known=a.val, role=Role.STORED) if is_literal(a) else values[a]
            for a in atoms
        ]

    slices: dict[Any, list[Value]] = {}
    for equation in body.eqns:
        inputs = read(equation.invars)
        if id(equation) in instead:
            outputs = _inline(instead[id(equation)], inputs, callers, nodes, hidden, instead)
        elif (called := _plain_call(equation)) is not None:
            outputs = _inline(called, inputs, (equation, *callers), nodes, hidden, instead)
        elif (key := _slice_key(equation, inputs)) in slices:
            outputs = slices[key]
        else:
            nodes.append(node := _node(equation, inputs, callers, hidden))
            outputs = node.outputs
            slices |= {key: outputs} if key else {}
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(body.outvars)


def _slice_key(equation: Any, inputs: list[Value]) -> Any:
    """Equal slices are one value, as when a loss and an accuracy each shift the logits."""
    return (inputs[0], str(equation.params)) if equation.primitive.name == "slice" else None


def _node(equation: Any, inputs: list[Value], callers: tuple[Any, ...], hidden: bool) -> Node:
    node = Node(equation, callers, inputs)
    role = inputs[0].role if node.name in _CARRIERS else Role.COMPUTED
    node.outputs = [Value(v.aval, node, role=role, is_hidden=hidden) for v in equation.outvars]
    if node.name == "custom_jvp_call" and sources.is_jax_function(
        opened(node.params["call_jaxpr"])
    ):
        results = _inline(node.params["call_jaxpr"], inputs, (equation, *callers), [], True, {})
        for output, result in zip(node.outputs, results, strict=True):
            output.inside = result
    return node


def _plain_call(equation: Any) -> Any:
    """The jaxpr that the equation calls, if that means the same when it is inlined."""
    if equation.primitive.name == "custom_jvp_call":
        body = equation.params["call_jaxpr"]
        source = opened(body).debug_info.func_src_info or ""
        return body if any(f" at {file}:" in source for file in (__file__, kept.__file__)) else None
    if equation.primitive.name != "jit":
        return None
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    is_placed = any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    return None if is_placed else equation.params["jaxpr"]


def differentiated_as(
    function: Callable[..., Any], equivalent: Callable[..., Any]
) -> Callable[..., Any]:
    """`function`, but `equivalent` under a derivative. A `Graph` sees only `function`."""
    either = jax.custom_jvp(lambda *arrays: function(*arrays))

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
        wrt = tuple(i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero))
        varied = restricted(lambda arrays: [equivalent(*arrays)], wrt, primals)
        (result,), (change,) = jax.jvp(
            varied, [primals[i] for i in wrt], [tangents[i] for i in wrt]
        )
        return result, change

    either.defjvp(jvp, symbolic_zeros=True)
    return either
