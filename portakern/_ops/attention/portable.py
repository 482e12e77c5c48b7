"""Attention and its gradient in plain JAX, a block at a time, with a running softmax."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch.leaves import is_inexact
from portakern._ops.attention.blocks import Problem, Span, add_block


def forward(**arguments: Any) -> Any:
    problem = Problem(**arguments)
    shape = problem.query.shape[:3]
    out = jnp.zeros((*shape, problem.value.shape[3]), problem.query.dtype)

    def attend(results: Any, rows: Span) -> Any:
        peak, total, weighted = _softmax_sums(problem, rows, with_values=True)
        blocks = (weighted / nonzero(total)[..., None], finite(peak) + jnp.log(total))
        return tuple(_put_rows(a, b, rows) for a, b in zip(results, blocks, strict=True))

    if problem.is_empty:
        residual = jnp.broadcast_to(problem.sink_logits().ravel(), shape)
    else:
        out, residual = problem.over_queries(attend, (out, jnp.zeros(shape, problem.dtype)))
    return (out, jax.lax.stop_gradient(residual)) if problem.return_residual else out


def _softmax_sums(problem: Problem, rows: Span, *, with_values: bool) -> tuple[Any, Any, Any]:
    """Each query's largest logit, and its sums of exp(logit - largest) and of that times value."""
    query = problem.rows_of(problem.query, rows)

    def update(state: Any, columns: Span) -> Any:
        peak, total, weighted = state
        products = problem.products(query, problem.keys_of(problem.key, columns))
        logits = problem.adjusted(problem.capped(products), **problem.adjustments(rows, columns))
        logits = problem.masked(logits, rows, columns)
        new_peak = jnp.maximum(peak, jax.lax.stop_gradient(logits).max(-1))
        weights = jnp.exp(logits - finite(new_peak)[..., None])
        decay = jnp.exp(peak - finite(new_peak))
        if with_values:
            kept = problem.dropped(weights, rows, columns)
            added = problem.sum_of_keys(kept, problem.keys_of(problem.value, columns))
            weighted = weighted * decay[..., None] + added
        return new_peak, total * decay + weights.sum(-1), weighted

    def step(state: Any, columns: Span) -> Any:
        return problem.if_visible(rows, columns, lambda: update(state, columns), lambda: state)

    sinks = jnp.broadcast_to(problem.sink_logits(), query.shape[:-1])
    peak = jax.lax.stop_gradient(sinks)
    weighted = jnp.zeros((*peak.shape, problem.value.shape[3]), problem.dtype)
    initial = peak, jnp.exp(sinks - finite(peak)), weighted if with_values else None
    return problem.over_keys(rows, step, initial)


def backward(
    cotangent: jax.Array, saved: tuple[Any, Any], wanted: Collection[str], **arguments: Any
) -> dict[str, jax.Array]:
    """With weights P and dP = dOut V^T, the logits' gradient is P * (dP - sum(dOut * Out))."""
    problem = Problem(**arguments)
    out, residual = saved
    differentiated = {name: arguments[name] for name in wanted}
    totals = jax.tree.map(lambda array: jnp.zeros(array.shape, problem.dtype), differentiated)
    # These are summed as their products give them, or XLA would copy each whole for every block.
    by_key = [name for name in ("key", "value") if name in wanted]
    totals |= {name: jnp.moveaxis(totals[name], 1, 3) for name in by_key}

    def over_rows(totals: dict[str, Any], rows: Span) -> dict[str, Any]:
        query, d_out = problem.rows_of(problem.query, rows), problem.rows_of(cotangent, rows)
        expected = (d_out.astype(problem.dtype) * problem.rows_of(out, rows)).sum(-1)
        if problem.bias is None and problem.score_mod is None:
            peak, total = finite(problem.rows_of(residual, rows)), None
        else:
            # A bias such as -1e9 on a whole row swallows the log of the sum in the residual.
            peak, total, _ = _softmax_sums(problem, rows, with_values=False)
            peak, total = finite(peak), nonzero(total)

        def normalised(logits: jax.Array) -> jax.Array:
            weights = jnp.exp(logits - peak[..., None])
            return weights if total is None else weights / total[..., None]

        def gradients(columns: Span) -> dict[str, jax.Array]:
            key, value = (problem.keys_of(a, columns) for a in (problem.key, problem.value))
            products = problem.products(query, key)
            capped = problem.capped(products)
            given = problem.adjustments(rows, columns)
            varied = {name: given[name] for name in given if name in wanted}
            logits, pull_back = jax.vjp(
                lambda capped, varied: problem.adjusted(capped, **given | varied), capped, varied
            )
            weights = normalised(problem.masked(logits, rows, columns))
            d_weights = problem.dropped(problem.products(d_out, value), rows, columns)
            d_scaled, d_varied = pull_back(weights * (d_weights - expected[..., None]))
            if problem.score_mod is not None:  # Its slope need not be finite at a hidden key.
                d_scaled = jnp.where(weights == 0, 0, d_scaled)
            if problem.logits_soft_cap is not None:
                d_scaled = d_scaled * (1 - jnp.square(capped / problem.logits_soft_cap))
            kept = problem.dropped(weights, rows, columns)
            formulas = {
                "query": lambda: problem.sum_of_keys(d_scaled, key) * problem.scale,
                "key": lambda: problem.sum_of_rows(d_scaled, query) * problem.scale,
                "value": lambda: problem.sum_of_rows(kept, d_out),
                "scale": lambda: (d_scaled * products).sum(),
            }
            found = {name: formula() for name, formula in formulas.items() if name in wanted}
            return found | jax.tree.map(functools.partial(_as_term, problem.dtype), d_varied)

        def over_columns(totals: dict[str, Any], columns: Span) -> dict[str, Any]:
            def zeros() -> dict[str, jax.Array]:
                return jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: gradients(columns)))

            blocks = problem.if_visible(rows, columns, lambda: gradients(columns), zeros)
            spans = {name: {3: columns} for name in by_key}
            spans |= {name: {2: rows, 3: columns} for name in ("bias", "score_mod")}
            return totals | {
                name: jax.tree.map(
                    functools.partial(add_block, spans=spans.get(name, {})), totals[name], block
                )
                for name, block in blocks.items()
            }

        if "sinks" in wanted:
            pull = normalised(problem.sink_logits()[..., None])[..., 0] * expected
            if rows.fresh_from is not None:
                pull = jnp.where(rows.positions >= rows.fresh_from, pull, 0)
            totals = totals | {"sinks": totals["sinks"] - pull.sum((0, 2))}
        if "query" not in wanted:
            return problem.over_keys(rows, over_columns, totals)
        inner = totals | {"query": jnp.zeros(query.shape, problem.dtype)}
        inner = problem.over_keys(rows, over_columns, inner)
        return inner | {"query": _put_rows(totals["query"], inner["query"], rows)}

    if not problem.is_empty:
        totals = problem.over_queries(over_rows, totals)
    totals |= {name: jnp.moveaxis(totals[name], 3, 1) for name in by_key}
    return jax.tree.map(lambda total, array: total.astype(array.dtype), totals, differentiated)


def _as_term(dtype: Any, gradient: Any) -> jax.Array:
    """An integer operand's gradient has no values."""
    return gradient.astype(dtype) if is_inexact(gradient) else jnp.zeros(gradient.shape, dtype)


def _put_rows(array: jax.Array, block: jax.Array, rows: Span) -> jax.Array:
    block = jnp.swapaxes(block, 1, 2).astype(array.dtype)
    if rows.fresh_from is not None:
        fresh = (rows.positions >= rows.fresh_from).reshape(-1, *[1] * (block.ndim - 2))
        block = jnp.where(fresh, block, rows.take(array, 1))
    return jax.lax.dynamic_update_slice_in_dim(array, block, rows.start, 1)


def finite(peak: jax.Array) -> jax.Array:
    """A query that has seen nothing has a peak of -inf, and -inf less that is NaN."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def nonzero(total: jax.Array) -> jax.Array:
    return jnp.where(total == 0, 1, total)
