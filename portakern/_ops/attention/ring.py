"""Attention over a sharded sequence, as dispatch sees it. No shard ever holds all of the keys."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from portakern._dispatch.names import Name
from portakern._dispatch.op import Axes, Site
from portakern._dispatch.rules.computation import (
    Arrays,
    Computation,
    Decision,
    Indices,
    Types,
    bare,
)
from portakern._dispatch.rules.forward import Forward
from portakern._dispatch.rules.rewritten import Rewrite, Rewritten, changed, on_types
from portakern._dispatch.rules.splits import Split, Splits
from portakern._ops.attention import mods
from portakern._ops.attention.schedule import Schedule
from portakern._ops.attention.shard import Along, Shard, named, unnamed

QUERIES = "queries"
KEYS = Name("keys", placed=True, beside=QUERIES)

_DROPOUT = "dropout over sharded keys needs their positions, which only the portable form is given"
_IGNORES_SAVED = "over sharded keys, a backward must work from the saved result and residual"


def along(arguments: Mapping[str, Any]) -> Along:
    found = {"query": (1, None), "key": (None, 1), "value": (None, 1)}
    if arguments["segment_ids"] is not None:
        found |= {"segment_ids/0": (1, None), "segment_ids/1": (None, 1)}
    per_logit = ("bias", "mask", *mods.NAMES)
    pairwise = {
        name: (2 if array.shape[2] != 1 else None, 3 if array.shape[3] != 1 else None)
        for name, array in named(arguments).items()
        if name.split("/")[0] in per_logit and getattr(array, "shape", (1,) * 4)[2:4] != (1, 1)
    }
    return found | pairwise


def on_shard(call: Forward, splits: Splits, whole: dict[str, Any]) -> Computation:
    is_empty = 0 in (*whole["query"].shape[:3], whole["key"].shape[1])
    if is_empty or not splits.keys() & {QUERIES, KEYS}:
        return call
    queries, keys = (splits.get(name, Split()) for name in (QUERIES, KEYS))
    return Ring(call, queries, keys, tuple(along(whole).items()))


@dataclasses.dataclass(frozen=True)
class Ring(Computation):
    """One shard's part of the call `of`. Shards that have the same queries add their results."""

    of: Forward
    queries: Split
    keys: Split
    along: tuple[tuple[str, tuple[int | None, int | None]], ...]

    def define(self, args: Arrays) -> Arrays:
        return self._gathered.define(args)

    def result_types(self, types: Types) -> Types:
        return self.of.result_types(types)

    def axes(self, types: Types) -> tuple[list[Axes], list[Axes]]:
        def placed(axes: Axes) -> Axes:
            return tuple(Name(QUERIES, placed=True) if name == QUERIES else name for name in axes)

        operands, results = self.of.axes(types)
        return list(map(placed, operands)), list(map(placed, results))

    def saving(self) -> Computation | None:
        return dataclasses.replace(self, of=dataclasses.replace(self.of, with_residual=True))

    def decide(self, site: Site, types: Types) -> Decision:
        if self._gathers(site, types):
            return self.of.decide(site, self._whole_types(types))
        call, seen = self._calls(types)[-1]
        return call.decide(self._forward_site(site, types), seen)

    def decide_backward(self, site: Site, types: Types) -> Decision:
        if self._gathers(site, types):
            return self.of.decide_backward(site, self._whole_types(types))
        call, seen = self._calls(types)[-1]
        decision = call.decide_backward(self._backward_site(site, types), seen)
        # As where a kernel has no backward, `implementation=` does not forbid the portable one.
        choice = dataclasses.replace(decision.choice, failure=None)
        return dataclasses.replace(decision, choice=choice)

    def run(self, site: Site, args: Arrays) -> Arrays:
        if self._gathers(site, args):
            return self._gathered.run(site, args)
        results = self._shard(args).forward(self._forward_site(site, args))
        return results[: len(self.result_types(args))]

    def pull_back(
        self, site: Site, wrt: Indices, args: Arrays, saved: Arrays, cotangents: Arrays
    ) -> Arrays:
        indices = named(self.of.tree.unflatten(range(len(args))))
        names = {index: name for name, index in indices.items() if isinstance(index, int)}
        shard = self._shard(args)
        if self._gathers(site, args):
            return self._gathered.pull_back(site, wrt, args, saved, cotangents)
        if shard.schedule.is_partial and not site.is_auto_shard:  # XLA has summed them.
            saved = [jax.lax.psum(a.astype(saved[1].dtype), self.keys.axes) for a in saved]
            saved[0] = saved[0].astype(cotangents[0].dtype)
        sites = self._forward_site(site, args), self._backward_site(site, args)
        found = shard.backward(*sites, [names[i] for i in wrt], saved, cotangents[0])
        return [found[names[i]] for i in wrt]

    def _shard(self, args: Arrays) -> Shard:
        schedule = Schedule.of(self.queries, self.keys, self.of.arguments(args))
        return Shard(self.of, args, dict(self.along), schedule)

    def _calls(self, types: Types) -> list[tuple[Forward, Types]]:
        """Each kind of call that a shard makes, with the most frequent last."""

        def calls(args: Arrays) -> list[tuple[Forward, Types]]:
            shard, anywhere = self._shard(args), jnp.int32(0)
            hops = (shard.schedule.hops[0], anywhere)[: len(shard.schedule.hops)]
            pairs = [pair for hop in hops for pair in shard.schedule.pairs(hop, anywhere, anywhere)]
            found = (shard.call_on(pair, shard.arguments) for pair in pairs)
            return [(call, [bare(operand) for operand in operands]) for call, operands in found]

        return on_types(calls, types)

    def _forward_site(self, site: Site, types: Types) -> Site:
        shifts_dropout = self.of.arguments(types)["dropout_rate"] and self.keys.count > 1
        obstacle = site.obstacle or (_DROPOUT if shifts_dropout else None)
        return dataclasses.replace(site, obstacle=obstacle, is_auto_shard=False)

    def _backward_site(self, site: Site, types: Types) -> Site:
        """A backward that works out its pair's own softmax would give a wrong gradient."""
        site = self._forward_site(site, types)
        calls = {
            kernel.name: (call, seen)
            for call, seen in self._calls(types)
            if (kernel := call.decide_backward(site, seen).choice.kernel)
        }
        if self.keys.count == 1 and self.of.arguments(types)["sinks"] is None:
            return site
        if all(_reads_saved(site, *each) for each in calls.values()):
            return site
        return dataclasses.replace(site, obstacle=_IGNORES_SAVED)

    def _gathers(self, site: Site, types: Types) -> bool:
        """Whether a kernel is required that cannot take the pairs. It may take the whole call."""
        site = self._forward_site(site, types)
        calls = self._calls(types) if self.of.required else []
        return any(call.decide(site, seen).choice.failure for call, seen in calls)

    @property
    def _gathered(self) -> Computation:
        return Rewritten(self.of, self._gather)

    def _cuts(self) -> dict[str, tuple[Any, Split]]:
        """The axis along which each array is split, and how."""
        return {
            name: (columns, self.keys) if rows is None else (rows, self.queries)
            for name, (rows, columns) in self.along
        }

    def _whole_types(self, types: Types) -> Types:
        def whole(args: Arrays) -> Types:
            given = named(self.of.arguments(args))
            grown = {
                name: jnp.concatenate([given[name]] * split.count, axis)
                for name, (axis, split) in self._cuts().items()
            }
            return [bare(operand) for operand in changed(self.of, args, unnamed(grown, given))[1]]

        return on_types(whole, types)

    def _gather(self, call: Forward, args: Arrays) -> Rewrite:
        given, shard = named(call.arguments(args)), self._shard(args)
        whole = {
            name: jax.lax.all_gather(given[name], split.axes, axis=axis, tiled=True)
            for name, (axis, split) in self._cuts().items()
        }
        rows = given["query"].shape[1]

        def own_rows(results: Arrays) -> Arrays:
            start = self.queries.index() * rows
            return [shard.once(jax.lax.dynamic_slice_in_dim(r, start, rows, 1)) for r in results]

        return *changed(call, args, unnamed(whole, given)), own_rows


def _reads_saved(site: Site, call: Forward, types: Types) -> bool:
    query = call.tree.unflatten(range(len(types)))["query"]
    saved = dataclasses.replace(call, with_residual=True).result_types(types)

    def gradient(saved: Arrays, args: Arrays, cotangent: jax.Array) -> Arrays:
        return call.pull_back(site, (query,), args, saved, [cotangent])

    traced = jax.make_jaxpr(gradient)(saved, types, saved[0])
    used = partial_eval.dce_jaxpr(traced.jaxpr, [True])[1]
    return all(used[-len(types) - 3 :][:2])
