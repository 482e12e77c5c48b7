"""Chooses a weight's codes so that its products change least, by GPTQ's error feedback.

For inputs X, a column's error e costs `e @ H @ e`, where H = X.T @ X. With H = L.T @ D @ L, for a
unit lower triangular L, that is the sum of `D[i] * (e[i] + L[i, :i] @ e[:i]) ** 2`. So the rows are
rounded in turn, each towards its value plus `L[i, :i] @ e[:i]` (Frantar et al., 2023).

The rows with the largest inputs go first, while most others are left to make up for them. The
scales are fixed beforehand, so the rows are stored in their own order, as `quantize` stores them.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._quant import hadamard, layout
from portakern._quant.array import QuantizedArray
from portakern._quant.quantize import Recipe, quantize_unchecked
from portakern._quant.scales import nonzero

_BLOCK = 64  # rows whose feedback from all the earlier ones is a single matrix product
_LEAST_DAMPING = 0.05


class Feedback(NamedTuple):
    """What the inputs of a product mean for the rounding of any weight that they meet."""

    importance: jax.Array  # [K], the diagonal of H
    order: jax.Array  # [K], in which the rows are rounded
    carried: jax.Array  # [K, K], L less its diagonal, in that order


class Inputs:
    """Sums H over the rows that a matrix meets."""

    def __init__(self) -> None:
        self._gram: jax.Array | None = None
        self._count = 0

    def add(self, rows: jax.Array, count: int) -> None:
        """`rows` are [at least `count`, K], and the others are zeros."""
        if count:
            self._gram, self._count = _add_gram(self._gram, rows), self._count + count

    @property
    def are_finite(self) -> bool:
        return self._gram is None or bool(_is_finite(self._gram))

    def feedback(self, rotation: int | None) -> Feedback | None:
        """None if there were no rows."""
        return None if self._gram is None else _factored(self._gram, self._count, rotation)


@functools.partial(jax.jit, donate_argnums=0)
def _add_gram(total: jax.Array | None, rows: jax.Array) -> jax.Array:
    rows = rows.astype(jnp.float32)
    gram = jnp.matmul(rows.T, rows, precision="highest")
    return gram if total is None else total + gram


@jax.jit
def _is_finite(gram: jax.Array) -> jax.Array:
    return jnp.isfinite(jnp.diag(gram)).all()


@functools.partial(jax.jit, static_argnums=2)
def _factored(gram: jax.Array, count: Any, rotation: int | None) -> Feedback:
    if rotation is not None:
        gram = hadamard.rotate(hadamard.rotate(gram, rotation).T, rotation)
    gram /= nonzero(jnp.diag(gram).max())
    squares = jnp.diag(gram)
    # Correlations are trusted less the fewer rows showed them. The usual damping, by the mean
    # square, would drown every other input where one is thousands of times as large.
    damping = _LEAST_DAMPING + 0.5 * len(gram) / count
    gram += jnp.diag(damping * (squares + jnp.median(squares)) + 1e-12).astype(jnp.float32)
    last_first = jnp.argsort(jnp.diag(gram))
    factor = jnp.linalg.cholesky(gram[last_first][:, last_first])[::-1, ::-1].T
    return Feedback(
        jnp.diag(gram), last_first[::-1], jnp.tril(factor / jnp.diag(factor)[:, None], -1)
    )


@functools.partial(jax.jit, static_argnums=1)
def quantize_for(w: Any, recipe: Recipe, feedback: Feedback) -> tuple[QuantizedArray, jax.Array]:
    """As `quantize_unchecked`, for a weight [K, N]."""
    rounded, finite = quantize_unchecked(w, recipe, importance=feedback.importance)
    w = w.astype(jnp.float32)
    if recipe.rotation is not None:
        w = hadamard.rotate(w.T, recipe.rotation).T
    w = jnp.pad(w, ((0, 0), (0, rounded.padding[1])))
    codes = _codes(w, _Grid.of(rounded, recipe), recipe.row.numbers, rounded.group_size, feedback)
    codes = jnp.pad(codes.astype(jnp.uint32), ((0, rounded.padding[0]), (0, 0)))
    tiles, _, width = rounded.codes.shape
    tiled = codes.reshape(len(codes), tiles, width).swapaxes(0, 1)
    return dataclasses.replace(rounded, codes=layout.pack(tiled, recipe.row.bits)), finite


class _Grid(NamedTuple):
    """Level q stands for `q * step + origin`. Both are [groups, columns]."""

    step: jax.Array
    origin: jax.Array

    @classmethod
    def of(cls, w: QuantizedArray, recipe: Recipe) -> "_Grid":
        step = recipe.row.decode_scales(w.scales)
        step = step if w.outer_scales is None else step * w.outer_scales
        origin = jnp.zeros_like(step) if w.offsets is None else w.offsets.astype(jnp.float32)
        if w.zero_points is not None:
            origin = -w.zero_points.astype(jnp.float32) * step
        return cls(layout.untile(step), layout.untile(origin))


def _codes(w: jax.Array, grid: _Grid, numbers: Any, group_size: int, feedback: Feedback) -> Any:
    rows, columns = w.shape
    extra = -rows % _BLOCK
    order = jnp.pad(feedback.order, (0, extra))  # Nothing reads the errors of the extra rows.
    carried = jnp.pad(feedback.carried, (0, extra))

    def block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        chosen = jax.lax.dynamic_slice_in_dim(order, start, _BLOCK)
        shares = jax.lax.dynamic_slice_in_dim(carried, start, _BLOCK)
        step, origin = (part[chosen // group_size] for part in grid)
        values = w[chosen] - origin
        targets = values + jnp.matmul(shares, errors, precision="highest")

        def row(errors: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
            index, share, value, target, step = inputs
            target += jnp.matmul(share, errors, precision="highest")
            codes = numbers.encode(target / nonzero(step))
            return errors.at[index].set(value - numbers.decode(codes) * step), codes

        within = jax.lax.dynamic_slice_in_dim(shares, start, _BLOCK, 1)
        inputs = jnp.arange(_BLOCK), within, values, targets, step
        new, codes = jax.lax.scan(row, jnp.zeros_like(values), inputs)
        return jax.lax.dynamic_update_slice_in_dim(errors, new, start, 0), codes

    errors = jnp.zeros((rows + extra, columns), jnp.float32)
    codes = jax.lax.scan(block, errors, jnp.arange(0, rows + extra, _BLOCK))[1]
    return codes.reshape(rows + extra, columns)[jnp.argsort(feedback.order)]
