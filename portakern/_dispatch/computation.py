"""Functions of flat arrays whose kernel is not chosen yet, and what transformations make of them.

A primitive carries one of these. It is traced only at lowering, on types with no sharding and no
varying axes, so neither a portable form nor a kernel has to know about those.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.choice import Choice
from portakern._dispatch.op import Axes, Site

Arrays = Sequence[Any]
Types = Sequence[Any]  # anything with a shape and a dtype
Indices = tuple[int, ...]
Flags = tuple[bool, ...]


def bare(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@dataclasses.dataclass(frozen=True)
class Decision:
    op: str
    direction: str
    choice: Choice


class Computation(abc.ABC):
    @abc.abstractmethod
    def define(self, args: Arrays) -> Arrays:
        """The meaning, in plain JAX that can be differentiated to any order."""

    @abc.abstractmethod
    def result_types(self, types: Types) -> Types: ...

    @abc.abstractmethod
    def axes(self, types: Types) -> tuple[list[Axes], list[Axes]]:
        """The `Axes` of each operand and of each result."""

    @abc.abstractmethod
    def decide(self, site: Site, types: Types) -> Decision:
        """Which kernel `run` uses."""

    def choose(self, site: Site, types: Types) -> Decision:
        """`decide`, raising if the call requires a kernel that cannot run."""
        decision = self.decide(site, types)
        if decision.choice.failure:
            raise ValueError(decision.choice.failure)
        return decision

    def run(self, site: Site, args: Arrays) -> Arrays:
        """The best way to compute it at the site."""
        return self.define(args)

    def batched_operands(self, types: Types) -> Flags | None:
        """The operands whose first axis is a batch axis that all the results share, if any."""
        return None

    def saving(self) -> "Computation | None":
        """The computation whose results (these, then the residuals) `pull_back` reads."""
        return None

    def decide_backward(self, site: Site, types: Types) -> Decision:
        """Which kernel `pull_back` uses."""
        return Decision(self.decide(site, types).op, "backward", Choice(None, {}))

    def pull_back(
        self, site: Site, wrt: Indices, args: Arrays, saved: Arrays, cotangents: Arrays
    ) -> Arrays:
        """The gradients in the operands `wrt`."""
        return autodiff(self, wrt, args, cotangents)


def restricted(computation: Computation, wrt: Indices, args: Arrays) -> Callable[..., list[Any]]:
    """The definition as a function of the operands `wrt` alone."""

    def function(*varied: Any) -> list[Any]:
        replaced = dict(zip(wrt, varied, strict=True))
        return list(computation.define([replaced.get(i, arg) for i, arg in enumerate(args)]))

    return function


def autodiff(computation: Computation, wrt: Indices, args: Arrays, cotangents: Arrays) -> Arrays:
    _, vjp = jax.vjp(restricted(computation, wrt, args), *(args[i] for i in wrt))
    return vjp(list(cotangents))


@dataclasses.dataclass(frozen=True)
class _Derivative(Computation):
    """Its operands are those of `of`, then what `of.saving()` gave, then the linear ones.

    The definition ignores the saved values, so that higher derivatives need none of theirs.
    """

    of: Computation
    wrt: Indices
    operand_count: int
    saved_count: int

    def split(self, args: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        linear = self.operand_count + self.saved_count
        return args[: self.operand_count], args[self.operand_count : linear], args[linear:]

    def _known_axes(self, types: Types) -> tuple[list[Axes], list[Axes], list[Axes]]:
        """The `Axes` of the operands that are not linear, of `wrt`, and of the results of `of`."""
        primals = self.split(types)[0]
        operands, results = self.of.axes(primals)
        saving = self.of.saving() if self.saved_count else None
        saved = saving.axes(primals)[1] if saving else []
        return operands + saved, [operands[i] for i in self.wrt], results


class Tangent(_Derivative):
    def define(self, args: Arrays) -> Arrays:
        primals, _, tangents = self.split(args)
        varied = [primals[i] for i in self.wrt]
        return jax.jvp(restricted(self.of, self.wrt, primals), varied, list(tangents))[1]

    def result_types(self, types: Types) -> Types:
        return self.of.result_types(self.split(types)[0])

    def axes(self, types: Types) -> tuple[list[Axes], list[Axes]]:
        known, varied, results = self._known_axes(types)
        return known + varied, results

    def decide(self, site: Site, types: Types) -> Decision:
        return Decision(self.of.decide(site, self.split(types)[0]).op, "tangent", Choice(None, {}))


class Backward(_Derivative):
    def define(self, args: Arrays) -> Arrays:
        primals, _, cotangents = self.split(args)
        return autodiff(self.of, self.wrt, primals, cotangents)

    def result_types(self, types: Types) -> Types:
        return [bare(types[i]) for i in self.wrt]

    def axes(self, types: Types) -> tuple[list[Axes], list[Axes]]:
        known, varied, results = self._known_axes(types)
        return known + results, varied

    def decide(self, site: Site, types: Types) -> Decision:
        return self.of.decide_backward(site, self.split(types)[0])

    def run(self, site: Site, args: Arrays) -> Arrays:
        return self.of.pull_back(site, self.wrt, *self.split(args))

    def batched_operands(self, types: Types) -> Flags | None:
        batched = self.of.batched_operands(self.split(types)[0])
        if batched is None or not all(batched[i] for i in self.wrt):
            return None
        return batched + (True,) * (len(types) - len(batched))


@dataclasses.dataclass(frozen=True)
class Mapped(Computation):
    """`of`, vmapped over the first axis of the operands flagged in `mapped`.

    A kernel never meets `vmap`: the axis is folded into its batch, or else it runs in a loop.
    """

    of: Computation
    mapped: Flags

    def define(self, args: Arrays) -> Arrays:
        return _vmap(self.of.define, self.mapped, args)

    def result_types(self, types: Types) -> Types:
        return [
            jax.ShapeDtypeStruct((self._size(types), *result.shape), result.dtype)
            for result in self.of.result_types(self._example(types))
        ]

    def axes(self, types: Types) -> tuple[list[Axes], list[Axes]]:
        operands, results = self.of.axes(self._example(types))
        # Each level of nesting adds a dimension, so the count makes the name unique.
        name = f"mapped{sum(map(len, operands))}"
        operands = [(name,) * m + axes for m, axes in zip(self.mapped, operands, strict=True)]
        return operands, [(name, *axes) for axes in results]

    def batched_operands(self, types: Types) -> Flags | None:
        return self.mapped

    def saving(self) -> Computation | None:
        saving = self.of.saving()
        return saving and Mapped(saving, self.mapped)

    def decide(self, site: Site, types: Types) -> Decision:
        return self.of.decide(site, self._types_seen(site, types))

    def decide_backward(self, site: Site, types: Types) -> Decision:
        return self.of.decide_backward(site, self._types_seen(site, types))

    def run(self, site: Site, args: Arrays) -> Arrays:
        if batched := self._foldable(site, args):
            results = self.of.run(site, self._fold(batched, args))
            types = self.result_types(args)
            return [r.reshape(t.shape) for r, t in zip(results, types, strict=True)]
        apply = _loop if self.decide(site, args).choice.kernel else _vmap
        return apply(lambda example: self.of.run(site, example), self.mapped, args)

    def pull_back(
        self, site: Site, wrt: Indices, args: Arrays, saved: Arrays, cotangents: Arrays
    ) -> Arrays:
        if not saved:
            return autodiff(self, wrt, args, cotangents)
        if batched := self._foldable(site, args):
            saved, cotangents = (
                [_merge_leading(a) for a in group] for group in (saved, cotangents)
            )
            gradients = self.of.pull_back(site, wrt, self._fold(batched, args), saved, cotangents)
            stacked = [batched[i] for i in wrt]
        else:
            backward = Backward(self.of, wrt, len(args), len(saved))
            mapped = self.mapped + (True,) * (len(saved) + len(cotangents))
            apply = _loop if self.decide_backward(site, args).choice.kernel else _vmap
            operands = [*args, *saved, *cotangents]
            gradients = apply(lambda example: backward.run(site, example), mapped, operands)
            stacked = [True] * len(wrt)

        def total(gradient: Any, index: int, is_stacked: bool) -> Any:
            if is_stacked and not self.mapped[index]:
                return gradient.reshape(self._size(args), *args[index].shape).sum(0)
            return gradient.reshape(args[index].shape)

        return list(map(total, gradients, wrt, stacked))

    def _size(self, types: Types) -> int:
        return types[self.mapped.index(True)].shape[0]

    def _example(self, types: Types) -> Types:
        return [
            jax.ShapeDtypeStruct(t.shape[1:] if mapped else t.shape, t.dtype)
            for t, mapped in zip(types, self.mapped, strict=True)
        ]

    def _foldable(self, site: Site, types: Types) -> Flags | None:
        """The operands to fold, if the kernel for one example also takes them all at once."""
        example = self._example(types)
        kernel = self.of.decide(site, example).choice.kernel
        batched = self.of.batched_operands(example)
        if kernel is None or batched is None:
            return None
        if any(mapped and not b for mapped, b in zip(self.mapped, batched, strict=True)):
            return None
        folded = self._folded_types(batched, types)
        return batched if self.of.decide(site, folded).choice.kernel is kernel else None

    def _folded_types(self, batched: Flags, types: Types) -> Types:
        size = self._size(types)
        return [
            jax.ShapeDtypeStruct((size * t.shape[0], *t.shape[1:]), t.dtype) if fold else t
            for t, fold in zip(self._example(types), batched, strict=True)
        ]

    def _types_seen(self, site: Site, types: Types) -> Types:
        batched = self._foldable(site, types)
        return self._folded_types(batched, types) if batched else self._example(types)

    def _fold(self, batched: Flags, args: Arrays) -> Arrays:
        def fold(arg: Any, mapped: bool, is_batched: bool) -> Any:
            if is_batched and not mapped:
                arg = jnp.broadcast_to(arg, (self._size(args), *arg.shape))
            return _merge_leading(arg) if is_batched else arg

        return list(map(fold, args, self.mapped, batched))


def _merge_leading(array: Any) -> Any:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _vmap(function: Callable[[Arrays], Arrays], mapped: Flags, args: Arrays) -> Arrays:
    in_axes = [0 if flag else None for flag in mapped]
    return jax.vmap(lambda *example: list(function(example)), in_axes)(*args)


def _loop(function: Callable[[Arrays], Arrays], mapped: Flags, args: Arrays) -> Arrays:
    def step(slices: dict[int, Any]) -> list[Any]:
        return list(function([slices.get(i, arg) for i, arg in enumerate(args)]))

    return jax.lax.map(step, {i: arg for i, arg in enumerate(args) if mapped[i]})
