"""Traces a call of any function as one from a flat list of arrays to another."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from portakern._quant import QuantizedArray
from portakern._rewrite.captured import with_weights_as_leaves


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
    try:
        return _trace(fn, args, kwargs)
    except Exception:  # JAX and Flax refuse a QuantizedArray in many ways, where the ops take one.
        if (lifted := with_weights_as_leaves(fn)) is fn:
            raise
    return _trace(lifted, args, kwargs)


def _trace(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    items, structure = jax.tree.flatten((fn, args, kwargs), is_leaf=_is_whole)
    originals = _distinct_objects(items)
    objects = (_Objects if originals else _NoObjects)(originals)
    with_results: list[Callable[[Sequence[Any]], Any]] = []

    def flat(*arrays: Any) -> list[Any]:
        others, state = with_arrays(arrays)
        copies = objects.copies(state)
        fn, args, kwargs = jax.tree.unflatten(structure, _fill(others, copies))
        results, rebuild = _take_arrays(objects.outcome(fn(*args, **kwargs), copies))
        with_results.append(rebuild)
        return results

    with objects.lent() as state:
        leaves, with_arrays = _take_arrays((_mark(items, originals), state))
        jaxpr = jax.make_jaxpr(flat)(*map(float_type, leaves))
    return Traced(jaxpr, leaves, lambda results: objects.finish(with_results[0](results)))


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
    nnx = imported_nnx()
    return nnx is not None and isinstance(item, nnx.Pytree | nnx.Variable)


def _distinct_objects(items: Sequence[Any]) -> list[Any]:
    return list({id(item): item for item in items if _is_object(item)}.values())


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


class _NoObjects:
    def __init__(self, originals: list[Any]) -> None:
        self._originals = originals

    def lent(self) -> contextlib.AbstractContextManager[Any]:
        """Gives the objects' state, for as long as the function is traced."""
        return contextlib.nullcontext()

    def copies(self, state: Any) -> list[Any]:
        return []

    def outcome(self, returned: Any, copies: list[Any]) -> Any:
        """A tree of what the function returned, and of what it did to the copies."""
        return returned

    def finish(self, outcome: Any) -> Any:
        """Does the same to the originals, and gives what the function returned."""
        return outcome


class _Objects(_NoObjects):
    """The NNX objects among the arguments, which the function may change in any way."""

    @contextlib.contextmanager
    def lent(self) -> Iterator[Any]:
        nnx = imported_nnx()
        with nnx.update_context(self):
            with nnx.split_context(self) as context:
                self._graph, state = context.split(self._originals)
            yield state

    def copies(self, state: Any) -> list[Any]:
        with imported_nnx().merge_context(self, inner=True) as context:
            copies = context.merge(self._graph, state)
        self._before = {path: jax.tree.leaves(item) for path, item in _entries(state)}
        return copies

    def outcome(self, returned: Any, copies: list[Any]) -> Any:
        objects = _distinct_objects([*copies, *jax.tree.leaves(returned, is_leaf=_is_whole)])
        with imported_nnx().split_context(self) as context:
            graph, state = context.split(objects)
        self._new_graph = None if graph == self._graph.with_same_outer_index() else graph
        if self._new_graph is None:
            # Only what was written, so that an object which is only read may be an outer trace's.
            state = {
                path: item
                for path, item in _entries(state)
                if list(map(id, jax.tree.leaves(item))) != list(map(id, self._before[path]))
            }
        del self._before
        return _mark(returned, objects), state

    def finish(self, outcome: Any) -> Any:
        (returned, state), nnx = outcome, imported_nnx()
        if self._new_graph is not None:
            with self.lent(), nnx.merge_context(self, inner=False) as context:
                return _fill(returned, context.merge(self._new_graph, state))
        if state:
            nnx.update(self._originals, nnx.from_flat_state(state))
        return _fill(returned, self._originals)


def _entries(state: Any) -> list[tuple[Any, Any]]:
    return list(imported_nnx().to_flat_state(state))
