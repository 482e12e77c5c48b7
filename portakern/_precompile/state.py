"""Carries a function's changes to its NNX arguments out of the compiled program."""

import collections
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Updated:
    """A result, and the new values of the arguments' variables by their paths."""

    result: Any
    variables: dict[str, Any]


def with_updates(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, whose result is an `Updated` if it changes a variable that it does not return."""

    def call(*args: Any) -> Any:
        variables = _variables(args)
        values = {path: jax.tree.leaves(variable) for path, variable in variables.items()}
        attributes = _attributes(args)
        result = fn(*args)

        # What the function returns is the caller's to keep, as under `jax.jit`.
        returned = [*_variables(result).values(), *_attributes(result).values()]
        kept = set(map(id, jax.tree.leaves(returned)))
        for path, value in _attributes(args).items():
            if value is not attributes.get(path) and not kept >= set(_ids(value)):
                raise ValueError(
                    f"fn adds or replaces {path}, as `sow` does, and precompile can only update "
                    "the variables that a module already has. Return the module or that value's "
                    "state from fn."
                )
        changed = {
            path: variable.get_raw_value()
            for path, variable in variables.items()
            if _ids(variable) != _ids(values[path]) and not kept >= set(_ids(variable))
        }
        return Updated(result, changed) if changed else result

    call.__name__ = call.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    return call


def apply_updates(updated: Updated, args: tuple) -> Any:
    """Writes the new values into the caller's variables, and gives the function's own result."""
    variables = _variables(args)
    uses = collections.Counter(map(id, variables.values()))
    if shared := [path for path in updated.variables if uses[id(variables[path])] > 1]:
        raise ValueError(
            f"fn changes {shared[0]}, which the arguments hold more than once, so each use saw a "
            "copy of its own. Pass the state from nnx.split, and call nnx.merge in fn."
        )
    for path, value in updated.variables.items():
        variables[path].set_raw_value(value)
    return updated.result


def _ids(tree: Any) -> list[int]:
    return list(map(id, jax.tree.leaves(tree)))


def _variables(tree: Any) -> dict[str, Any]:
    return {path: node for path, node in _nodes(tree, "Variable").items() if _is(node, "Variable")}


def _attributes(tree: Any) -> dict[str, Any]:
    """The variables and the bare arrays that the tree's modules hold."""
    return {
        path: value
        for root, node in _nodes(tree, "Pytree").items()
        if _is(node, "Pytree")
        for path, value in _nodes(node, "Variable", root).items()
    }


def _nodes(tree: Any, kind: str, root: str = "args") -> dict[str, Any]:
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: _is(node, kind))
    return {root + jax.tree_util.keystr(path): node for path, node in found}


def _is(node: Any, kind: str) -> bool:
    """Importing Flax is slow, and a program that has not done so holds none of its objects."""
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), kind, ()))
