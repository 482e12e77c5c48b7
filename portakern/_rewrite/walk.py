"""Finds the patterns in a jaxpr, and evaluates it with the ops in their place."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from portakern import _compat
from portakern._rewrite import remat, sources
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.constants import Constants
from portakern._rewrite.control import CONTROLS
from portakern._rewrite.graph import Graph, Node, Role, Value, as_traced, bind, opened
from portakern._rewrite.match import Leave, Match, Operands
from portakern._rewrite.patterns import PATTERNS
from portakern._rewrite.report import Finding, Report
from portakern._rewrite.terms import Term

_PRODUCTS = ("dot_general", "ragged_dot_general")
DERIVATIVE = (
    "it already holds its derivative, which offers no patterns; take the gradient of the "
    "accelerated function, as in jax.grad(pk.accelerate(loss))"
)


@dataclasses.dataclass(frozen=True)
class _Note:
    """A finding whose source line has not been looked up. `match` is None if it was left."""

    op: str
    node: Node
    reason: str
    match: Match | None = None


@dataclasses.dataclass(eq=False)
class _Step:
    node: Node
    inputs: Sequence[Value]
    run: Callable[[list[Any]], Sequence[Any]]
    others: Sequence[Value] = ()  # computed here too, in place of their own nodes
    last_uses: list[Value] = dataclasses.field(default_factory=list)


class Rewritten:
    """A jaxpr with the ops in it, as a function from a flat list of arrays to another."""

    def __init__(self, graph: Graph, constants: Constants) -> None:
        found = _Search(graph, constants)
        if found.instead:
            found = _Search(graph := graph.with_(found.instead), constants)
        self._graph = graph
        self._notes: list[_Note] = []
        # From the results back, so that the inside of a match is never needed, and never tried.
        needed = set(graph.results)
        steps: list[_Step] = []
        provided: set[Value] = set()
        for node in reversed(graph.nodes):
            if node.equation.effects or not needed.isdisjoint(node.outputs):
                steps.append(step := self._step(node, found, constants))
                provided.update(step.others)
                needed.difference_update(step.others)
                needed.update(value for value in step.inputs if value not in provided)
        self._steps = _in_order(steps[::-1], provided)
        self._notes.reverse()
        later = set(graph.results)
        for step in reversed(self._steps):
            step.last_uses = [value for value in dict.fromkeys(step.inputs) if value not in later]
            later.update(step.inputs)

    @classmethod
    def of(cls, jaxpr: Any, roles: Sequence[Role]) -> "Rewritten":
        variables = zip(opened(jaxpr).invars, roles, strict=True)
        return cls(Graph(jaxpr, [Value(v.aval, role=r) for v, r in variables], ()), Constants())

    def __call__(self, *arguments: Any) -> list[Any]:
        arrays = dict(zip(self._graph.arguments, arguments, strict=True))

        def read(values: Sequence[Value]) -> list[Any]:
            return [arrays[v] if v.known is None else v.known for v in values]

        for step in self._steps:
            with as_traced(step.node):
                results = step.run(read(step.inputs))
            arrays.update(zip((*step.node.outputs, *step.others), results, strict=True))
            for value in step.last_uses:
                arrays.pop(value, None)
        return read(self._graph.results)

    @property
    def is_only_derivative(self) -> bool:
        """Whether its products are all in a derivative, so that nothing is replaced."""
        notes = self._notes
        return any(n.reason == DERIVATIVE for n in notes) and not any(n.match for n in notes)

    def report(self) -> Report:
        report = Report()
        for note in self._notes:
            if note.reason != DERIVATIVE or all(f.reason != DERIVATIVE for f in report.left):
                findings = report.left if note.match is None else report.changed
                findings.append(Finding(note.op, note.node.source, note.reason))
        return report

    def _step(self, node: Node, found: "_Search", constants: Constants) -> _Step:
        notes = found.at(node)
        self._notes += reversed(notes)
        if notes and (match := notes[-1].match):
            return _Step(node, match.inputs, functools.partial(_replace, match), match.others)
        if _holds_products(node) and sources.is_derivative((node.equation, *node.callers)):
            self._notes.append(_Note("grad", node, DERIVATIVE))
        elif node.name in CONTROLS:
            control, callers = CONTROLS[node.name], (node.equation, *node.callers)
            bodies = [Rewritten(Graph(*body, callers), constants) for body in control.bodies(node)]
            notes = [note for body in bodies for note in body._notes]
            self._notes += reversed(notes)
            if any(note.match for note in notes):
                return _Step(node, node.inputs, functools.partial(control.call, node, bodies))
            if not bodies and _holds_products(node):
                reason = "it is under `vmap`, or chooses by platform; accelerate its body instead"
                self._notes.append(_Note(node.name, node, reason))
        elif node.name in ("custom_jvp_call", "custom_vjp_call") and _holds_products(node):
            reason = "it has a derivative of its own; accelerate the functions that define it"
            self._notes.append(_Note(node.name.removesuffix("_call"), node, reason))
        return _Step(node, node.inputs, functools.partial(bind, node))


def _in_order(steps: list[_Step], late: set[Value]) -> list[_Step]:
    """Puts off whatever needs one of the `late` values until the step that gives it."""
    ordered: list[_Step] = []
    waiting: list[_Step] = []
    for step in steps:
        waiting.append(step)
        late.update(step.node.outputs)
        while ready := next((s for s in waiting if late.isdisjoint(s.inputs)), None):
            waiting.remove(ready)
            ordered.append(ready)
            late.difference_update(ready.node.outputs, ready.others)
    return ordered


class _Search:
    """Tries the patterns, and files each note under the node that it is about."""

    def __init__(self, graph: Graph, constants: Constants) -> None:
        self._notes: dict[Node, list[_Note]] = {}
        self.instead: dict[int, Any] = {}
        spared: set[Node] = set()
        for pattern in PATTERNS:
            for node in graph.nodes:
                if node.name not in pattern.anchors or node in spared or self._is_matched(node):
                    continue
                is_empty = not node.outputs or any(
                    0 in value.shape for value in (*node.inputs, *node.outputs)
                )
                if is_empty or sources.is_derivative((node.equation, *node.callers)):
                    continue
                try:
                    match = pattern.find(Term.of(node.outputs[0], constants))
                    _check(match)
                    remat.check_policy(match, pattern.keeps_no_products)
                except remat.Reopen as request:
                    self.instead[id(request.node.equation)] = request.jaxpr
                    continue
                except Mismatch:
                    continue
                except Leave as reason:
                    self._add(node, _Note(reason.op or pattern.op, node, str(reason)))
                    spared.update(reason.spared)
                    continue
                assert match.result.node is not None
                if not self._is_matched(match.result.node):
                    note = _Note(match.op or pattern.op, node, match.detail, match)
                    self._add(match.result.node, note)

    def at(self, node: Node) -> list[_Note]:
        """Why patterns were left, and last of all the match, if there is one."""
        return self._notes.get(node, [])

    def _add(self, node: Node, note: _Note) -> None:
        self._notes.setdefault(node, []).append(note)

    def _is_matched(self, node: Node) -> bool:
        return any(note.match for note in self.at(node))


def _check(match: Match) -> None:
    values = (match.result, *match.inputs)
    if any(value.is_hidden or 0 in value.shape for value in values):
        raise Mismatch
    is_sharded = any(entry is not None for v in values for entry in v.aval.sharding.spec)
    is_symbolic = not all(isinstance(size, int) for v in values for size in v.shape)
    if not (is_sharded or is_symbolic):
        return
    assert match.result.node is not None
    # JAX's rules for shardings and symbolic sizes are asked, and not copied here.
    try:
        with match.result.node.equation.ctx.manager:
            jax.eval_shape(functools.partial(_replace, match), [v.aval for v in match.inputs])
    except Exception as error:  # They share no narrower base class.
        what = "sharding" if is_sharded else "symbolic shape"
        raise Leave(f"the op cannot keep its {what}: {str(error).splitlines()[0]}") from error


def _replace(match: Match, arrays: list[Any]) -> list[Any]:
    computed = match.compute(Operands(dict(zip(match.inputs, arrays, strict=True))))
    assert match.result.node is not None
    values = (*match.result.node.outputs, *match.others)
    pairs = zip(computed if len(values) > 1 else [computed], values, strict=True)
    return [remat.as_saveable(_with_type(array, value.aval), value) for array, value in pairs]


def _with_type(array: Any, wanted: Any) -> Any:
    array = array.astype(wanted.dtype)
    if jax.typeof(array).sharding.spec != wanted.sharding.spec:
        array = jax.reshard(array, wanted.sharding)
    if missing := wanted.mat.varying - jax.typeof(array).mat.varying:
        array = jax.lax.pcast(array, tuple(missing), to="varying")
    return array


def _holds_products(node: Node) -> bool:
    def holds(equation: Any) -> bool:
        bodies = _compat.jaxprs_in_params(equation.params)
        is_product = equation.primitive.name in _PRODUCTS
        return is_product or any(holds(e) for body in bodies for e in body.eqns)

    return holds(node.equation)
