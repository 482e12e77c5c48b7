"""A traced function of scalars, which equals any other that was traced from the same code."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from portakern._compat import jaxprs_in_params
from portakern._dispatch.leaves import is_inexact
from portakern._dispatch.rules.computation import restricted
from portakern._dispatch.sharding.shards import vary_alike, varying
from portakern._ops.threefry import threefry2x32

# Calls that only hold a jaxpr. One with a derivative of its own is not among them.
CALLS = frozenset({"jit", "closed_call", "remat2", "checkpoint"})
# These change where a value lies, and scalars lie everywhere.
PLACEMENTS = frozenset({"pvary", "reshard", "sharding_constraint", "mesh_cast"})


@dataclasses.dataclass(frozen=True)
class Function:
    """It takes what it captured, and then its arguments. Equal ones share a compiled program."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    structure: Hashable = dataclasses.field(repr=False)

    @classmethod
    def trace(cls, function: Callable[..., Any], *types: Any) -> tuple[Self, list[Any]]:
        """Also gives the arrays that `function` captured."""
        # JAX would remember what an earlier trace of the same function captured.
        closed = jax.make_jaxpr(lambda *scalars: function(*scalars))(*types)
        return cls(closed.jaxpr, _structure(closed.jaxpr)), list(closed.consts)

    @classmethod
    def of(cls, function: Callable[..., Any], like: Iterable[Any]) -> Self:
        """Traces one that captures nothing, to run in a shard or a kernel, on any mesh."""
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return cls.trace(function, *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in like))[0]

    def __call__(self, *arguments: Any) -> list[Any]:
        return interpret(self.jaxpr, arguments, literal, compute)

    def inlined(
        self,
        arguments: Sequence[Any],
        constant: Callable[[Any], Any],
        apply: Callable[[Any, list[Any]], Sequence[Any]],
    ) -> list[Any]:
        """`interpret`, which also enters the calls that have a derivative of their own."""

        def enter(equation: Any, inputs: list[Any]) -> Sequence[Any]:
            if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
                return interpret_body(equation, inputs, constant, enter)
            return apply(equation, inputs)

        return interpret(self.jaxpr, arguments, constant, enter)


def interpret(
    jaxpr: Any,
    arguments: Sequence[Any],
    constant: Callable[[Any], Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
) -> list[Any]:
    """Follows a jaxpr into its calls, with `apply(equation, inputs)` for each primitive."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arguments, strict=True))

    def read(atom: Any) -> Any:
        is_literal = hasattr(atom, "val")
        return constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        name, results = equation.primitive.name, list(map(read, equation.invars))
        if name in CALLS:
            results = interpret_body(equation, results, constant, apply)
        elif name not in PLACEMENTS:
            results = list(apply(equation, results))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def interpret_body(
    equation: Any,
    inputs: Sequence[Any],
    constant: Callable[[Any], Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
) -> list[Any]:
    """`interpret`, for the jaxpr that an equation calls."""
    body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    captured = map(constant, getattr(body, "consts", ()))
    return interpret(getattr(body, "jaxpr", body), [*captured, *inputs], constant, apply)


def literal(value: Any) -> Any:
    """A NumPy scalar stays inside a jaxpr, where an array would be captured."""
    return value[()] if isinstance(value, np.ndarray) else value


def bind(equation: Any, inputs: list[Any]) -> list[Any]:
    """Applies the primitive, on whatever mesh is now in force."""
    primitive = equation.primitive
    if any(jaxprs_in_params(equation.params)) and jax.sharding.get_abstract_mesh().manual_axes:
        # Its jaxprs are typed already.
        pairs = zip(inputs, equation.invars, strict=True)
        inputs = [varying(value, atom.aval.manual_axis_type.varying) for value, atom in pairs]
    else:
        inputs = list(vary_alike(inputs))
    params = {n: None if n.endswith("sharding") else v for n, v in equation.params.items()}
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def compute(equation: Any, inputs: list[Any]) -> list[Any]:
    """`bind`, for a program that XLA will run."""
    is_threefry = equation.primitive.name == "threefry2x32"
    return threefry2x32(*map(jnp.asarray, inputs)) if is_threefry else bind(equation, inputs)


def with_its_derivative(equation: Any) -> Callable[..., list[Any]]:
    """Stands in for a `custom_jvp` call, whose own jaxprs serve only the mesh now in force."""
    primitive, types = equation.primitive, [atom.aval for atom in equation.invars]
    floats = tuple(
        i for i in range(equation.params["num_consts"], len(types)) if is_inexact(types[i])
    )

    def original(inputs: Any) -> Any:
        return primitive.bind(*inputs, **primitive.get_bind_params(equation.params))

    def derivative(primals: Any, tangents: Any) -> Any:
        varied = [primals[i] for i in floats]
        return jax.jvp(restricted(original, floats, primals), varied, tangents)[1]

    def plainly(equation: Any, inputs: list[Any]) -> list[Any]:
        if equation.primitive is primitive:
            return interpret_body(equation, inputs, literal, plainly)
        return bind(equation, inputs)

    rule, captured = Function.trace(derivative, types, [types[i] for i in floats])
    call = jax.custom_jvp(lambda *inputs: plainly(equation, list(inputs)))

    @call.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        arguments = [*captured, *primals, *(tangents[i] for i in floats)]
        return call(*primals), interpret(rule.jaxpr, arguments, literal, plainly)

    return lambda *inputs: call(*vary_alike(inputs))


def _structure(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if hasattr(atom, "val"):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    equations = tuple(
        (e.primitive, tuple(e.params.items()), *map(name, [*e.invars, *e.outvars]))
        for e in jaxpr.eqns
    )
    return inputs, equations, tuple(map(name, jaxpr.outvars))
