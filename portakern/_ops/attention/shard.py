"""One shard's share of attention over a sharded sequence, as calls on pairs of chunks.

A call's result is a mean of the values, and its residual is the log of that mean's total weight,
so any two merge exactly. The backward kernel is given the merged ones. It then gives its own pair's
terms of the whole gradient, as it does for one block of a sequence that is not sharded.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.op import Site
from portakern._dispatch.rules.computation import Arrays
from portakern._dispatch.rules.forward import Forward
from portakern._dispatch.rules.rewritten import changed
from portakern._ops import arguments as check
from portakern._ops.attention import dropout, mods
from portakern._ops.attention.checks import POSITION_LIMIT
from portakern._ops.attention.portable import finite, nonzero
from portakern._ops.attention.schedule import Chunk, Pair, Schedule

# For an array that runs along the sequence, its axis of queries and its axis of keys, or None. One
# that has both is split by queries, and holds every key's column.
Along = Mapping[str, tuple[int | None, int | None]]
Named = dict[str, Any]

_TREES = ("segment_ids", *mods.NAMES)


def named(arguments: Mapping[str, Any]) -> Named:
    """The arguments, and a name such as "segment_ids/1" for each array of those that are trees."""
    return dict(arguments) | {
        f"{name}/{i}": array
        for name in _TREES
        for i, array in enumerate(jax.tree.leaves(arguments.get(name)))
    }


def unnamed(arrays: Named, arguments: Mapping[str, Any]) -> Named:
    """The changes to `arguments` that put some named arrays in."""
    changes = {name: array for name, array in arrays.items() if "/" not in name}
    for name in _TREES:
        if any(each.startswith(f"{name}/") for each in arrays):
            leaves, tree = jax.tree.flatten(arguments[name])
            changes[name] = jax.tree.unflatten(
                tree, [arrays.get(f"{name}/{i}", leaf) for i, leaf in enumerate(leaves)]
            )
    return changes


@dataclasses.dataclass(frozen=True)
class Shard:
    call: Forward
    args: Arrays
    along: Along
    schedule: Schedule

    @property
    def arguments(self) -> Named:
        return named(self.call.arguments(self.args))

    @property
    def _sums_again(self) -> bool:
        return any(self.arguments[name] is not None for name in ("bias", "score_mod"))

    def call_on(self, pair: Pair, arrays: Named) -> tuple[Forward, Arrays]:
        """The call for one pair. It sets no option that it can do without, as a kernel may not."""
        given, rows, columns = self.arguments, pair.rows, pair.columns
        blocks = {name: self._block(name, arrays[name], pair) for name in self.along}
        changes = unnamed(blocks, given)
        changes |= {"sinks": None, "is_causal": given["is_causal"] and not pair.earlier}
        is_placed = changes["is_causal"] or given["local_window_size"] or given["dropout_rate"]
        if is_placed and not pair.aligned:
            offset = given["query_offset"] + jnp.asarray(rows.start - columns.start, jnp.int32)
            offset = jnp.clip(offset, -POSITION_LIMIT, POSITION_LIMIT)
            changes["query_offset"] = jnp.broadcast_to(offset, given["query"].shape[:1])
        for name, chunk in (("query_seq_lengths", rows), ("key_value_seq_lengths", columns)):
            if given[name] is not None:
                changes[name] = jnp.clip(given[name] - chunk.start, 0, chunk.size)
        if given["dropout_rate"] and self.schedule.keys.split.count > 1:
            changes["dropout_key"] = dropout.Shifted(given["dropout_key"], columns.start)
        return changed(self.call, self.args, changes)

    def forward(self, site: Site) -> list[jax.Array]:
        """The result and the residual, or this shard's terms of them if it sees only some keys."""
        peak, total, weighted, _ = self._sums(site, *self._arranged())
        out = (weighted / nonzero(total)[..., None]).astype(self.arguments["query"].dtype)
        results = [out, self.once(finite(peak) + jnp.log(total))]
        return [self.schedule.queries.restored(result, 1) for result in results]

    def backward(
        self, site: Site, back: Site, wanted: Collection[str], saved: Arrays, cotangent: jax.Array
    ) -> Named:
        """`saved` is whole. The forward kernel is chosen for `site`, the backward for `back`."""
        given, schedule = self.arguments, self.schedule
        own, keys = self._arranged()
        out, residual, d_out = (schedule.queries.arranged(a, 1) for a in (*saved, cotangent))
        if self._sums_again:
            # A backward may then sum its own softmax again. So each pair gets its own
            # residual, and the cotangent times its share of the weight.
            peak, total, _, residuals = self._sums(site, own, keys)

        def visit(pair: Pair, keys: Named, *totals: Named) -> list[Named]:
            call, operands = self.call_on(pair, own | keys)
            *saved, cotangent = (_take(a, 1, pair.rows) for a in (out, residual, d_out))
            if self._sums_again:
                saved[1] = residuals[pair.number]
                share = jnp.exp(saved[1] - finite(_take(peak, 1, pair.rows)))
                share /= nonzero(_take(total, 1, pair.rows))
                cotangent = (cotangent * share[..., None]).astype(cotangent.dtype)
            indices = named(call.tree.unflatten(range(len(operands))))
            wrt = tuple(indices[name] for name in names)
            found = call.pull_back(back, wrt, operands, saved, [cotangent])
            terms = dict(zip(names, found, strict=True))
            return [{n: self._added(n, t[n], terms[n], pair) for n in t} for t in totals]

        names = [name for name in wanted if name != "sinks"]
        zeros = {name: jnp.zeros(given[name].shape, residual.dtype) for name in names}
        travelling = {name: zeros.pop(name) for name in names if name in keys}
        totals = schedule.go_round(visit, keys, zeros, travelling) if names else ({}, {})
        gradients = {
            name: self._moved("restored", name, total.astype(given[name].dtype))
            for name, total in (totals[0] | totals[1]).items()
        }
        if "sinks" in wanted:
            weights = jnp.exp(given["sinks"].astype(residual.dtype) - finite(residual))
            pull = (weights * (d_out.astype(residual.dtype) * out).sum(-1)).sum((0, 1))
            gradients["sinks"] = self.once(-pull).astype(given["sinks"].dtype)
        return gradients

    def _sums(self, site: Site, own: Named, keys: Named) -> tuple[Any, Any, Any, Any]:
        """Each query's largest residual, its sums relative to that, and each pair's residuals."""
        given, schedule = self.arguments, self.schedule

        def visit(pair: Pair, keys: Named, state: Any, nothing: None) -> Any:
            call, operands = self.call_on(pair, own | keys)
            out, residual = dataclasses.replace(call, with_residual=True).run(site, operands)
            *sums, residuals = state
            old = [_take(array, 1, pair.rows) for array in sums]
            peak = jnp.maximum(old[0], residual)
            total, weighted = _rescaled(old[0], old[1], old[2], peak)
            weight = jnp.exp(residual - finite(peak))
            new = peak, total + weight, weighted + weight[..., None] * out
            sums = [
                jax.lax.dynamic_update_slice_in_dim(array, block, pair.rows.offset, 1)
                for array, block in zip(sums, new, strict=True)
            ]
            if residuals is not None:
                residuals = residuals.at[pair.number].set(residual)
            return (*sums, residuals), nothing

        batch, rows, heads, _ = given["query"].shape
        zeros = jnp.zeros((batch, rows, heads), check.accumulator(given["query"]))
        weighted = jnp.zeros((*zeros.shape, given["value"].shape[3]), zeros.dtype)
        each = (schedule.most_pairs, batch, schedule.queries.chunk(0, 0).size, heads)
        residuals = jnp.zeros(each, zeros.dtype) if self._sums_again else None
        state = zeros - jnp.inf, zeros, weighted, residuals
        (own_peak, total, weighted, residuals), _ = schedule.go_round(visit, keys, state, None)

        axes = schedule.keys.split.axes if schedule.is_partial else ()
        sinks = -jnp.inf if given["sinks"] is None else given["sinks"].astype(zeros.dtype)
        peak = jnp.maximum(jax.lax.pmax(own_peak, axes), sinks)
        total, weighted = _rescaled(own_peak, total, weighted, peak)
        return peak, jax.lax.psum(total, axes) + jnp.exp(sinks - finite(peak)), weighted, residuals

    def once(self, array: jax.Array) -> jax.Array:
        """A term whose sum, over the shards that have the same queries, is `array`."""
        if not self.schedule.is_partial:
            return array
        return jnp.where(self.schedule.keys.split.index() == 0, array, 0)

    def _arranged(self) -> tuple[Named, Named]:
        """The arrays that stay with the queries, and those that go with the keys."""
        own = {name: self._moved("arranged", name, self.arguments[name]) for name in self.along}
        keys = {name: own.pop(name) for name, (rows, _) in self.along.items() if rows is None}
        return own, keys

    def _moved(self, how: str, name: str, array: jax.Array) -> jax.Array:
        if name not in self.along:
            return array
        rows, columns = self.along[name]
        side = self.schedule.keys if rows is None else self.schedule.queries
        return getattr(side, how)(array, columns if rows is None else rows)

    def _starts(self, name: str, pair: Pair) -> dict[int, tuple[Any, int]]:
        """Where the pair's block of an array starts, and its size, along each axis that it cuts."""
        rows, columns = self.along.get(name, (None, None))
        first_key = pair.columns.offset if rows is None else pair.columns.start
        cuts = {rows: (pair.rows.offset, pair.rows.size), columns: (first_key, pair.columns.size)}
        return {axis: cut for axis, cut in cuts.items() if axis is not None}

    def _block(self, name: str, array: jax.Array, pair: Pair) -> jax.Array:
        for axis, (start, size) in self._starts(name, pair).items():
            array = jax.lax.dynamic_slice_in_dim(array, start, size, axis)
        return array

    def _added(self, name: str, total: jax.Array, term: jax.Array, pair: Pair) -> jax.Array:
        cuts = self._starts(name, pair)
        starts = [jnp.int32(cuts[axis][0] if axis in cuts else 0) for axis in range(total.ndim)]
        block = self._block(name, total, pair) + term.astype(total.dtype)
        return jax.lax.dynamic_update_slice(total, block, starts)


def _take(array: jax.Array, axis: int, chunk: Chunk) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, chunk.offset, chunk.size, axis)


def _rescaled(old: Any, total: Any, weighted: Any, peak: Any) -> tuple[jax.Array, jax.Array]:
    decay = jnp.exp(old - finite(peak))
    return total * decay, weighted * decay[..., None]
