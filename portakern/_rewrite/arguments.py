"""Traces a call of any function as one from a flat list of arrays to another."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from portakern._quant import QuantizedArray


@dataclasses.dataclass(frozen=True)
class Traced:
    """`jaxpr` takes `leaves`, and `finish` turns its results into what the function returns."""

    jaxpr: Any
    leaves: list[Any]
    finish: Callable[[Sequence[Any]], Any]


def trace(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    """Arrays are traced, a `QuantizedArray` as the floats that it stands for. The rest is fixed.

    `fn` counts as an argument, since a module that is called holds weights too.
    """
    if inspect.ismethod(fn):
        args, fn = (fn.__self__, *args), fn.__func__
    items, structure = jax.tree.flatten((fn, args, kwargs), is_leaf=_is_whole)
    objects = _Objects(items)
    leaves, with_arrays = _take_arrays((objects.others, objects.state))
    with_results = []

    def flat(*arrays: Any) -> list[Any]:
        others, state = with_arrays(arrays)
        copies = objects.copies(state)
        fn, args, kwargs = jax.tree.unflatten(structure, _fill(others, copies))
        before = _contents(copies)
        returned = _mark(fn(*args, **kwargs), copies)
        results, rebuild = _take_arrays((returned, _changes(copies, before)))
        with_results.append(rebuild)
        return results

    def finish(results: Sequence[Any]) -> Any:
        returned, changes = with_results[0](results)
        objects.update(changes)
        return _fill(returned, objects.originals)

    return Traced(jax.make_jaxpr(flat)(*map(float_type, leaves)), leaves, finish)


def float_type(leaf: Any) -> Any:
    if isinstance(leaf, QuantizedArray):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return leaf


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    kinds = jax.Array | jax.ShapeDtypeStruct | QuantizedArray
    return isinstance(leaf, kinds) and not isinstance(leaf, jax.Ref)


def _take_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The tree's arrays, and a function that puts others in their place."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, QuantizedArray))
    places = {index: None for index, leaf in enumerate(leaves) if is_array(leaf)}
    fixed = [None if index in places else leaf for index, leaf in enumerate(leaves)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        given = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(fixed)])

    return [leaves[index] for index in places], rebuild


def imported_nnx() -> Any:
    """Flax's NNX. If nobody has imported it, no argument can be one of its objects."""
    return sys.modules.get("flax.nnx")


def _is_object(item: Any) -> bool:
    return imported_nnx() is not None and isinstance(
        item, imported_nnx().Pytree | imported_nnx().Variable
    )


def _is_whole(item: Any) -> bool:
    return _is_object(item) or isinstance(item, QuantizedArray)


@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands in a tree for one of the NNX objects among the arguments."""

    index: int


def _mark(tree: Any, objects: list[Any]) -> Any:
    places = {id(item): _Place(index) for index, item in enumerate(objects)}
    return _swap(tree, lambda item: id(item) in places, lambda item: places[id(item)])


def _fill(tree: Any, objects: list[Any]) -> Any:
    return _swap(tree, lambda item: isinstance(item, _Place), lambda item: objects[item.index])


def _swap(tree: Any, is_wanted: Callable[[Any], bool], swap: Callable[[Any], Any]) -> Any:
    return jax.tree.map(lambda x: swap(x) if is_wanted(x) else x, tree, is_leaf=is_wanted)


class _Objects:
    """The NNX objects among the arguments, which the function may change in place."""

    def __init__(self, items: list[Any]) -> None:
        self.originals = list({id(item): item for item in items if _is_object(item)}.values())
        self.others = _mark(items, self.originals)
        self._graph: Any
        self.state: Any
        self._graph, self.state = (
            imported_nnx().split(self.originals) if self.originals else (None, None)
        )

    def copies(self, state: Any) -> list[Any]:
        return imported_nnx().merge(self._graph, state) if self.originals else []

    def update(self, changes: dict[Any, Any]) -> None:
        if changes:
            imported_nnx().update(self.originals, imported_nnx().from_flat_state(changes))


def _variables(objects: list[Any]) -> list[tuple[Any, Any]]:
    return list(imported_nnx().to_flat_state(imported_nnx().state(objects))) if objects else []


def _contents(objects: list[Any]) -> dict[Any, list[Any]]:
    return {path: jax.tree.leaves(variable) for path, variable in _variables(objects)}


def _changes(objects: list[Any], before: dict[Any, list[Any]]) -> dict[Any, Any]:
    """Only what was written, so that an object which is only read may belong to an outer trace."""
    return {
        path: variable
        for path, variable in _variables(objects)
        if path not in before
        or list(map(id, jax.tree.leaves(variable))) != list(map(id, before[path]))
    }
