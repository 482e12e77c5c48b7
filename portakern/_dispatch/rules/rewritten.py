"""Computes one call of an op by means of another, on rearranged arguments."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.op import Axes, Site
from portakern._dispatch.rules.computation import (
    Arrays,
    Computation,
    Decision,
    Indices,
    Types,
    bare,
    restricted,
)
from portakern._dispatch.rules.forward import Forward

# The other call, its operands, and what makes this call's results of its own.
Rewrite = tuple[Computation, Arrays, Callable[[Arrays], Arrays]]


def changed(call: Forward, args: Arrays, changes: Mapping[str, Any]) -> tuple[Forward, Arrays]:
    """The call and its operands with some arguments replaced. It keeps the call's contexts."""
    arrays, static = dict(call.tree.unflatten(args)), dict(call.static)
    for name, value in changes.items():
        arrays.pop(name, None)
        holds_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        (arrays if holds_array else static)[name] = value

    def is_set(name: str) -> bool:
        if name not in changes:
            return name in call.set_options
        return name in arrays or static[name] != call.op.options[name]

    operands, tree = jax.tree.flatten(arrays)
    set_options = tuple(filter(is_set, call.op.options))
    return dataclasses.replace(
        call, tree=tree, static=tuple(static.items()), set_options=set_options
    ), operands


def by_hook(call: Forward, args: Arrays, hook: Callable[..., Any]) -> Rewrite | None:
    """`hook` is as `Op.fold` describes. Its function finishes the op's first result."""
    if (found := hook(**call.arguments(args))) is None:
        return None
    changes, finish = found
    return *changed(call, args, changes), lambda results: [finish(results[0]), *results[1:]]


def on_types(function: Callable[[Arrays], Any], types: Types) -> Any:
    """What `function` returns for arrays of these types. That must not hold any of them."""
    returned = []
    jax.eval_shape(lambda args: returned.append(function(args)), [bare(t) for t in types])
    return returned[0]


@dataclasses.dataclass(frozen=True)
class Rewritten(Computation):
    """What `of` means, computed as `rewrite(of, args)` says, which is linear on both sides."""

    of: Computation
    rewrite: Callable[..., Any]

    def define(self, args: Arrays) -> Arrays:
        other, operands, finish = self.rewrite(self.of, args)
        return finish(other.define(operands))

    def result_types(self, types: Types) -> Types:
        return self.of.result_types(types)

    def axes(self, types: Types) -> tuple[list[Axes], list[Axes]]:
        return self.of.axes(types)

    def saving(self) -> Computation | None:
        return self  # The other call's residuals are computed again if its backward reads them.

    def decide(self, site: Site, types: Types) -> Decision:
        other, seen = self._seen(types)
        return other.decide(site, seen)

    def decide_backward(self, site: Site, types: Types) -> Decision:
        other, seen = self._seen(types)
        return other.decide_backward(site, seen)

    def run(self, site: Site, args: Arrays) -> Arrays:
        other, operands, finish = self.rewrite(self.of, args)
        return finish(other.run(site, operands))

    def pull_back(
        self, site: Site, wrt: Indices, args: Arrays, saved: Arrays, cotangents: Arrays
    ) -> Arrays:
        other, operands, finish = self.rewrite(self.of, args)
        # An argument keeps its name, but others may have come or gone before it.
        paths, other_paths = _paths(self.of), _paths(other)
        other_wrt = tuple(other_paths.index(paths[i]) for i in wrt)

        def rearranged(args: Arrays) -> Arrays:
            operands = self.rewrite(self.of, args)[1]
            return [operands[i] for i in other_wrt]

        zeros = [jnp.zeros(t.shape, t.dtype) for t in other.result_types(operands)]
        (cotangents,) = jax.vjp(finish, zeros)[1](list(cotangents))
        saved = saving.run(site, operands) if (saving := other.saving()) else []
        gradients = other.pull_back(site, other_wrt, operands, saved, cotangents)
        _, pull_back = jax.vjp(restricted(rearranged, wrt, args), *(args[i] for i in wrt))
        return pull_back(list(gradients))

    def _seen(self, types: Types) -> tuple[Computation, Types]:
        def other_call(args: Arrays) -> tuple[Computation, Types]:
            other, operands, _ = self.rewrite(self.of, args)
            return other, [bare(operand) for operand in operands]

        return on_types(other_call, types)


def call_of(computation: Any) -> Forward:
    """The call of an op from which a computation was derived."""
    return computation if isinstance(computation, Forward) else call_of(computation.of)


def _paths(computation: Computation) -> list[Any]:
    tree = call_of(computation).tree
    return [path for path, _ in jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))]
