"""An op under `vmap`, in about the memory that the same work takes unmapped.

A kernel never meets `vmap`. The examples are folded into one call, or into a few calls if folding
has to copy much, or else they run in a loop. A shared operand's gradient is summed as it is made.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.choice import Slower
from portakern._dispatch.op import MAPPED, Axes, Site
from portakern._dispatch.rules.computation import (
    Arrays,
    Backward,
    Computation,
    Decision,
    Flags,
    Indices,
    Tangent,
    Types,
    autodiff,
    bare,
)
from portakern._dispatch.rules.folding import Folding, bytes_of, foldings, nominal
from portakern._dispatch.rules.forward import Forward
from portakern._dispatch.rules.rewritten import Rewrite, Rewritten, by_hook, call_of, on_types
from portakern._dispatch.rules.splits import Splits

# Copies may take this share of the operands' and results' bytes, or this many bytes.
_COPIED_SHARE, _FREE_BYTES = 1 / 4, 1 << 16


@dataclasses.dataclass(frozen=True)
class _Plan:
    """Each call folds `count` examples. With no folding, the portable form is simply vmapped."""

    folding: Folding | None
    count: Any = 1


def mapped_over(of: Computation, mapped: Flags, types: Types) -> "Mapped":
    computation = Mapped(of, mapped)
    return dataclasses.replace(computation, saves=computation._rewritten(types) is None)


@dataclasses.dataclass(frozen=True)
class Mapped(Computation):
    """`of`, vmapped over the first axis of the operands flagged in `mapped`.

    Attributes:
      saves: whether the forward pass keeps each example's residuals. It does not for an op that
        folds itself, since the loss's residual is as large as its weight.
      differentiated: whether a backward pass follows, which can share this one's copies.
    """

    of: Computation
    mapped: Flags
    saves: bool = True
    differentiated: bool = False

    def define(self, args: Arrays) -> Arrays:
        return self._vmap(self.of.define, args)

    def result_types(self, types: Types) -> Types:
        return [
            jax.ShapeDtypeStruct((self._size(types), *result.shape), result.dtype)
            for result in self.of.result_types(self._example(types))
        ]

    def axes(self, types: Types) -> tuple[list[Axes], list[Axes]]:
        operands, results = self.of.axes(self._example(types))
        # Each level of nesting adds a dimension, so the count makes the name unique.
        name = f"{MAPPED}{sum(map(len, operands))}"
        operands = [(name,) * m + axes for m, axes in zip(self.mapped, operands, strict=True)]
        return operands, [(name, *axes) for axes in results]

    def on_shard(self, splits: Splits, types: Types) -> Computation:
        return dataclasses.replace(self, of=self.of.on_shard(splits, self._example(types)))

    def saving(self) -> Computation | None:
        saving = self.of.saving()
        if saving and self.saves:
            return Mapped(saving, self.mapped)
        return saving and dataclasses.replace(self, differentiated=True)

    def saves_products(self) -> bool:
        return self.of.saves_products()

    def decide(self, site: Site, types: Types) -> Decision:
        if rewritten := self._rewritten(types):
            count, pairs = self._own_count(site, types), zip(types, self.mapped, strict=True)
            seen = [bare(t).update(shape=(count, *t.shape[1:])) if m else t for t, m in pairs]
            return rewritten.decide(site, seen)
        if together := self._as_one_backward(types):
            return together.decide(site, types)
        return self.of.decide(site, self._seen(self._plan(site, types), types))

    def decide_backward(self, site: Site, types: Types) -> Decision:
        if rewritten := self._rewritten(types):
            return rewritten.decide_backward(site, types)
        plan = self._plan(site, types, backward=True)
        return self.of.decide_backward(site, self._seen(plan, types))

    def run(self, site: Site, args: Arrays) -> Arrays:
        if rewritten := self._rewritten(args):
            count, run = self._own_count(site, args), functools.partial(rewritten.run, site)
            return _in_steps(lambda args: ([], run(args)), args, self.mapped, count, [])[1]
        if together := self._as_one_backward(args):
            return together.run(site, args)
        if (folding := (plan := self._plan(site, args)).folding) is None:
            return self._vmap(functools.partial(self.of.run, site), args)
        example = self._example(args)
        (operand_axes, result_axes), types = self.of.axes(example), self.of.result_types(example)

        def step(args: Arrays) -> tuple[list[Any], list[Any]]:
            results = self.of.run(site, folding.fold(args, operand_axes, self.mapped))
            found = zip(results, result_axes, types, strict=True)
            return [], [folding.unfold(r, axes, plan.count, t.shape) for r, axes, t in found]

        return _in_steps(step, args, self.mapped, plan.count, [])[1]

    def pull_back(
        self, site: Site, wrt: Indices, args: Arrays, saved: Arrays, cotangents: Arrays
    ) -> Arrays:
        if not saved or (_is_plain(self) and not self.decide_backward(site, args).choice.kernel):
            return autodiff(self, wrt, args, cotangents)
        if rewritten := self._rewritten(args):
            return rewritten.pull_back(site, wrt, args, saved, cotangents)
        plan, example = self._plan(site, args, backward=True), self._example(args)
        saved = saved if self.saves else []
        backward = Backward(self.of, wrt, len(args), len(saved))
        operands = [*args, *saved, *cotangents]
        every = Mapped(backward, self.mapped + (True,) * (len(operands) - len(args)))
        shared = [i for i in wrt if not self.mapped[i]]

        def gradients(operands: Arrays) -> Arrays:
            primals, saved, cotangents = backward.split(operands)
            saved = saved or (self.of.saving() or self.of).run(site, primals)
            return self.of.pull_back(site, wrt, primals, saved, cotangents)

        def step(operands: Arrays) -> tuple[list[Any], list[Any]]:
            if (folding := plan.folding) is None:
                found = dict(zip(wrt, every._vmap(gradients, operands), strict=True))
                return [found.pop(i).sum(0) for i in shared], list(found.values())
            axes = backward.axes(every._example(operands))[0]
            found = dict(
                zip(wrt, gradients(folding.fold(operands, axes, every.mapped)), strict=True)
            )
            for i in wrt:
                if self.mapped[i] or folding.repeats(axes[i]):
                    stacked = folding.unfold(found[i], axes[i], plan.count, example[i].shape)
                    found[i] = stacked if self.mapped[i] else stacked.sum(0)
            return [found.pop(i) for i in shared], list(found.values())

        totals = [args[i] for i in shared]
        sums, stacked = map(iter, _in_steps(step, operands, every.mapped, plan.count, totals))
        return [next(stacked if self.mapped[i] else sums) for i in wrt]

    def _size(self, types: Types) -> Any:
        return types[self.mapped.index(True)].shape[0]

    def _example(self, types: Types) -> Types:
        return [
            jax.ShapeDtypeStruct(t.shape[1:] if mapped else t.shape, t.dtype)
            for t, mapped in zip(types, self.mapped, strict=True)
        ]

    def _vmap(self, function: Callable[[Arrays], Arrays], args: Arrays) -> Arrays:
        in_axes = [0 if flag else None for flag in self.mapped]
        return jax.vmap(lambda *example: list(function(example)), in_axes)(*args)

    def _rewritten(self, types: Types) -> Computation | None:
        """The one call that the op's own `fold` makes of the examples, if it can."""
        if not isinstance(self.of, Forward) or self.of.op.fold is None or self.of.with_residual:
            return None
        folds = on_types(lambda args: _by_own_fold(self, args) is not None, types)
        return Rewritten(self, _by_own_fold) if folds else None

    def _own_count(self, site: Site, types: Types) -> Any:
        """How many examples the op's own `fold` gets at once, since it may copy them all."""
        size = self._size(types)
        if self.differentiated or site.auto_sharded:
            return size
        shared, each = self._bytes(types)
        allowed = max(shared, _COPIED_SHARE * nominal(size) * each, _FREE_BYTES)
        return next((n for n in _divisors(size) if nominal(n) * each <= allowed), size)

    def _bytes(self, types: Types) -> tuple[int, int]:
        """Those of the shared operands, and of one example's other operands and results."""
        example = self._example(types)
        shared = sum(bytes_of(t) for t, flag in zip(example, self.mapped, strict=True) if not flag)
        return shared, sum(map(bytes_of, [*example, *self.of.result_types(example)])) - shared

    def _as_one_backward(self, types: Types) -> Computation | None:
        """Each example's gradients in mapped operands are the gradients of the mapped call."""
        if not isinstance(backward := self.of, Backward) or not backward.saved_count:
            return None
        primals, _, cotangents = backward.split(self.mapped)
        if not (all(cotangents) and all(primals[i] for i in backward.wrt)):
            return None
        rewritten = Mapped(backward.of, tuple(primals))._rewritten(backward.split(types)[0])
        return rewritten and dataclasses.replace(backward, of=rewritten)

    def _plan(self, site: Site, types: Types, *, backward: bool = False) -> _Plan:
        size, example = self._size(types), self._example(types)
        arrays = [*example, *self.of.result_types(example)]
        every_axes = [axes for group in self.of.axes(example) for axes in group]
        mapped = self.mapped + (True,) * (len(arrays) - len(example))
        shared, each = self._bytes(types)
        allowed = max(_COPIED_SHARE * (shared + nominal(size) * each), _FREE_BYTES)
        if backward:  # Several calls would hold a second gradient of what is shared.
            allowed = max(allowed, shared)
        kernel = self.of.decide(site, example).choice.kernel

        def copied(folding: Folding) -> int:
            return folding.copied(arrays, every_axes, mapped)

        def keeps_kernel(plan: _Plan) -> bool:
            choice = self.of.decide(site, self._seen(plan, types)).choice
            if choice.kernel or choice.failure:
                return not choice.failure
            if kernel is None:
                return not _is_plain(self)
            return isinstance(choice.rejected.get(kernel.name), Slower)

        if folding := min(foldings(every_axes, mapped), key=copied, default=None):
            # A loop would gather an axis that XLA has yet to shard.
            counts = _divisors(size) if size and not site.auto_sharded else [size]
            for count in counts:
                plan = _Plan(folding, count)
                if nominal(count) * copied(folding) <= allowed and keeps_kernel(plan):
                    return plan
        # Under `vmap`, the loops of a hand-written form may copy what is shared for each example.
        harmless = _is_plain(self) or nominal(size) * shared <= allowed or site.auto_sharded
        return _Plan(None, size) if harmless and kernel is None else _Plan(Folding())

    def _seen(self, plan: _Plan, types: Types) -> Types:
        """The operands of each call."""
        example = self._example(types)
        if (folding := plan.folding) is None or folding.name is None:
            return example

        def folded(t: Any, axes: Axes, is_mapped: bool) -> Any:
            grows = is_mapped or folding.repeats(axes)
            factors = (plan.count if grows and name == folding.name else 1 for name in axes)
            shape = [size * factor for size, factor in zip(t.shape, factors, strict=True)]
            return jax.ShapeDtypeStruct(shape, t.dtype)

        return list(map(folded, example, self.of.axes(example)[0], self.mapped))


def _is_plain(computation: Any) -> bool:
    """Whether JAX's own `vmap` and autodiff do well by the portable form."""
    if isinstance(computation, Tangent | Forward):
        return isinstance(computation, Tangent) or call_of(computation).backward is None
    return _is_plain(computation.of)


def _by_own_fold(computation: Any, args: Arrays) -> Rewrite | None:
    call = computation.of
    flags = call.tree.unflatten(computation.mapped)
    names = frozenset(name for name, value in flags.items() if any(jax.tree.leaves(value)))
    return by_hook(call, args, functools.partial(call.op.fold, names))


def _divisors(size: Any) -> list[Any]:
    """Those above 1, from the largest."""
    if not isinstance(size, int):
        return [size]
    return [size // steps for steps in range(1, size // 2 + 1) if size % steps == 0]


def _in_steps(
    step: Callable[[Arrays], Any], args: Arrays, mapped: Flags, count: Any, totals: Types
) -> tuple[list[Any], list[Any]]:
    """`step` takes `count` examples, and gives terms of the totals and its examples' results."""
    size = args[mapped.index(True)].shape[0]
    if count == size:
        return step(args)

    def body(sums: list[Any], slices: dict[int, Any]) -> Any:
        terms, results = step([slices.get(i, arg) for i, arg in enumerate(args)])
        return list(map(jnp.add, sums, terms)), results

    totals = [bare(total) for total in totals]
    zeros = [jnp.zeros(t.shape, jnp.promote_types(t.dtype, jnp.float32)) for t in totals]
    slices = {
        i: arg.reshape(size // count, count, *arg.shape[1:])
        for i, arg in enumerate(args)
        if mapped[i]
    }
    sums, results = jax.lax.scan(body, zeros, slices)
    return (
        [total.astype(t.dtype) for total, t in zip(sums, totals, strict=True)],
        [result.reshape(size, *result.shape[2:]) for result in results],
    )
