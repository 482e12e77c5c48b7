"""Gives a plain function what a built-in op writes for itself: checks and result types."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._dispatch import Op, dispatch
from portakern._ops import arguments as check

# A further static argument of each call, under a name that no parameter can have.
_PROMOTION = "type promotion"
_NEEDS_A_VALUE = (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError)


@dataclasses.dataclass(frozen=True)
class _Promotion:
    """What decides the result's dtype, but would be lost on the way to lowering.

    Attributes:
      weak: for each traced argument, which leaves are weakly typed, as Python scalars are.
      types: those of the static options' leaves, since 1 equals 1.0.
    """

    weak: tuple[tuple[str, tuple[bool, ...]], ...]
    types: tuple[type, ...]


def fields(
    name: str,
    function: Callable[..., Any],
    signature: inspect.Signature,
    axes: Callable[..., Any],
    defined: Callable[[], Op],
) -> dict[str, Any]:
    """The fields of the `Op`, which `defined` gives once it exists."""
    owner = function.func if isinstance(function, functools.partial) else function

    @functools.wraps(owner, updated=())
    def interface(*args: Any, implementation: str | None = None, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}{signature}: {error}") from None
        bound.apply_defaults()
        return _call(defined(), check.as_name("implementation", implementation), bound.arguments)

    added = inspect.Parameter("implementation", inspect.Parameter.KEYWORD_ONLY, default=None)
    vars(interface)["__signature__"] = signature.replace(
        parameters=[*signature.parameters.values(), added]
    )

    def portable(**arguments: Any) -> Any:
        arrays = [arguments.pop(array) for array in defined().arrays]
        return jax.tree.map(jnp.asarray, function(*arrays, **arguments))

    def result_types(**arguments: Any) -> Any:
        traced = {key: arguments.pop(key) for key, _ in arguments[_PROMOTION].weak}
        results = _apply.eval_shape(portable, tuple(arguments.items()), _types(traced))
        return _types(results)

    return {
        "interface": interface,
        "portable": portable,
        "result_types": result_types,
        "axes": lambda **arguments: axes(arguments, jax.tree.leaves(result_types(**arguments))),
        "localise": _as_given,
        "composite": True,
    }


def check_hashable(option: str, value: Any) -> None:
    try:
        hash(value)
    except TypeError:
        raise ValueError(
            f"{option} is an option, so it must be hashable, as a tuple is, or be given an array; "
            f"got {value!r:.80}."
        ) from None


def _call(op: Op, implementation: str | None, arguments: dict[str, Any]) -> Any:
    traced, static = {}, {}
    for name, value in arguments.items():
        leaves = jax.tree.leaves(value)
        holds_array = any(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves)
        if holds_array or (leaves and name in op.arrays):
            traced[name] = jax.tree.map(functools.partial(_as_leaf, name), value)
        else:
            check_hashable(name, value)
            static[name] = value
    if not traced:
        raise ValueError(f"{op.name} needs an array, but got none for {', '.join(op.arrays)}.")
    types = tuple(type(leaf) for value in static.values() for leaf in jax.tree.leaves(value))
    try:
        return _checked(op, implementation, tuple(static.items()), types, traced)
    except _NEEDS_A_VALUE as error:
        error.add_note(
            f"The positional parameters of {op.name} are arrays. Make a setting keyword-only."
        )
        raise


def _as_leaf(name: str, value: Any) -> Any:
    return value if isinstance(value, int | float | complex) else check.as_array(name, value)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _checked(
    op: Op,
    implementation: str | None,
    static: tuple[tuple[str, Any], ...],
    types: tuple[type, ...],
    traced: dict[str, Any],
) -> Any:
    traced = jax.tree.map(jnp.asarray, traced)
    weak = tuple(
        (name, tuple(jax.typeof(leaf).weak_type for leaf in jax.tree.leaves(value)))
        for name, value in traced.items()
    )
    arguments = {**dict(static), **traced, _PROMOTION: _Promotion(weak, types)}
    tree: Any = jax.tree.structure(op.result_types(**arguments))
    if not tree.num_leaves:
        raise ValueError(f"{op.name} must return an array, or a pytree of them.")
    op.axes(**arguments)  # So that a misfit shows now, and not only on a mesh.
    return tree.unflatten(dispatch(op, implementation, **arguments))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(portable: Any, static: tuple[tuple[str, Any], ...], traced: dict[str, Any]) -> Any:
    """Jitted only so that each set of types is traced once."""
    return portable(**_as_given(**dict(static), **traced))


def _as_given(**arguments: Any) -> dict[str, Any]:
    for name, flags in arguments.pop(_PROMOTION).weak:
        leaves, tree = jax.tree.flatten(arguments[name])
        pairs = zip(leaves, flags, strict=True)
        arguments[name] = jax.tree.unflatten(
            tree, [_weakened(x) if weak else x for x, weak in pairs]
        )
    return arguments


def _weakened(x: jax.Array) -> jax.Array:
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def _types(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
