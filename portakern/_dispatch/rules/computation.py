"""Functions of flat arrays whose kernel is not chosen yet, and what transformations make of them.

A primitive carries one of these. It is traced only at lowering, on types with no sharding and no
varying axes, so neither a portable form nor a kernel has to know about those.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from portakern._dispatch.choice import Choice
from portakern._dispatch.leaves import is_inexact
from portakern._dispatch.op import Axes, Site
from portakern._dispatch.rules.splits import Splits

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

    def on_shard(self, splits: Splits, types: Types) -> "Computation":
        """What each shard computes of a call whose whole operands have these types."""
        return self

    def saving(self) -> "Computation | None":
        """The computation whose results (these, then the residuals) `pull_back` reads."""
        return None

    def saves_products(self) -> bool:
        return False

    def decide_backward(self, site: Site, types: Types) -> Decision:
        """Which kernel `pull_back` uses."""
        return Decision(self.decide(site, types).op, "backward", Choice(None, {}))

    def pull_back(
        self, site: Site, wrt: Indices, args: Arrays, saved: Arrays, cotangents: Arrays
    ) -> Arrays:
        """The gradients in the operands `wrt`."""
        return autodiff(self, wrt, args, cotangents)


def restricted(
    whole: Callable[[Arrays], Arrays], wrt: Indices, args: Arrays
) -> Callable[..., list[Any]]:
    """`whole` as a function of the operands `wrt` alone."""

    def function(*varied: Any) -> list[Any]:
        replaced = dict(zip(wrt, varied, strict=True))
        return list(whole([replaced.get(i, arg) for i, arg in enumerate(args)]))

    return function


def autodiff(computation: Computation, wrt: Indices, args: Arrays, cotangents: Arrays) -> Arrays:
    _, vjp = jax.vjp(restricted(computation.define, wrt, args), *(args[i] for i in wrt))
    return vjp([c if is_inexact(c) else np.zeros(c.shape, jax.dtypes.float0) for c in cotangents])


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

    def on_shard(self, splits: Splits, types: Types) -> Computation:
        return dataclasses.replace(self, of=self.of.on_shard(splits, self.split(types)[0]))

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
        pairs = jax.jvp(restricted(self.of.define, self.wrt, primals), varied, list(tangents))
        # An integer result stands in for its own tangent, which nothing reads.
        return [t if is_inexact(result) else result for result, t in zip(*pairs, strict=True)]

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
