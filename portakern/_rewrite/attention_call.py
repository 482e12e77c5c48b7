"""Calls attention's op so that it computes what the code did, and skips what the code hid."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._ops.attention import attend, mods
from portakern._ops.compute_formats import attend_in
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis
from portakern._rewrite.graph import Value
from portakern._rewrite.match import Operands, at_most
from portakern._rewrite.readers.bounds import Bounds, bounds, known_bounds
from portakern._rewrite.readers.expressions import Array, Expression, Reader
from portakern._rewrite.readers.logits import Logits, scale_rows
from portakern._rewrite.readers.masking import Masking
from portakern._rewrite.readers.masks import Band
from portakern._rewrite.repair import repaired
from portakern._rewrite.terms import Term

_SMALL_ARRAY = 1 << 20
# Below this, a 16-bit sum of a logit and a bias keeps little of the logit.
_COARSE = -256.0


@dataclasses.dataclass(frozen=True)
class Labels:
    """Those of the op's axes. Each of the `key_heads` serves `groups` heads of queries."""

    batch: list[Axis]
    key_heads: list[Axis]
    groups: list[Axis]
    queries: list[Axis]
    keys: Sequence[Axis]
    depth: Sequence[Axis]
    columns: Sequence[Axis]

    @property
    def rows(self) -> tuple[list[Axis], ...]:
        return self.batch, self.queries, self.key_heads + self.groups

    @property
    def logits(self) -> tuple[Sequence[Axis], ...]:
        return self.batch, self.key_heads + self.groups, self.queries, self.keys

    @property
    def lengths(self) -> tuple[Any, Any]:
        return axes.size_of(self.queries), axes.size_of(self.keys)

    def size(self, parts: Sequence[Term | Array]) -> Any:
        """That of the array which the parts make, when it broadcasts to the logits."""
        labels = axes.flat(*(part.axes for part in parts))
        return math.prod(axes.size_of(group) for group in self.logits if axes.among(group, labels))

    def is_small(self, size: Any) -> bool:
        """Whether an array of this size costs little memory beside the queries."""
        return at_most(size, _SMALL_ARRAY) or at_most(
            size, axes.size_of(axes.flat(*self.rows, self.depth))
        )

    def is_for_options(self, terms: Sequence[Term], read: Reader) -> bool:
        """Whether the terms go to the op as one array, and not as the code that computes them."""
        size = self.size(terms)
        needed = (self.size([array]) for term in terms for array in read(term).arrays)
        return self.is_small(size) or size in needed


@dataclasses.dataclass(frozen=True)
class Call:
    """Attention whose logits are `logit`, a function of the product `score`.

    Attributes:
      options: the same for the keys that are seen, if the op's own options can say it.
      is_coarse: whether the code rounds its logits to 16 bits.
      dropout: the factor of each weight, for the keys that are seen. `every_factor` is for all.
      zeroing: how the code sets the hidden keys' weights to 0: "select", "product", or "sum" if it
        also leaves them out of the softmax's sum.
    """

    labels: Labels
    query: Term
    key: Term
    value: Term
    sink: Term | None
    dtype: Any
    precision: Callable[[], AbstractContextManager[Any]]
    compute_format: str | None
    read: Reader
    score: Expression
    logit: Expression
    masking: Masking
    options: Logits | None
    is_coarse: bool
    dropout: Expression | None
    every_factor: Expression | None
    zeroing: str | None

    @functools.cached_property
    def inputs(self) -> list[Value]:
        terms = [self.query, self.key, self.value, *filter(None, [self.sink])]
        functions = [self.dropout, self._mask_mod, None if self.options else self.masking.seen]
        if self.options:
            terms += [bias.term for bias in self.options.biases]
            terms += [step.other.source for step in self.options.scalings]
        if self._mask_mod is None:
            terms += [condition.term for condition in self.masking.conditions]
        if self._may_need_repair:
            functions += [self.logit, self.every_factor, *self.masking.hidden]
        values = [v for f in filter(None, functions) for array in f.arrays for v in array.values]
        return list(dict.fromkeys([*(term.value for term in terms), *values]))

    @property
    def words(self) -> list[str]:
        band, options = self.masking.band.options(*self.labels.lengths), self.options
        present = {
            "causal": band.get("is_causal"),
            "window": band.get("local_window_size"),
            "mask": self.masking.conditions,
            "bias": options and options.biases,
            "soft cap": options and options.cap,
            "score_mod": not options,
            "sinks": self.sink,
            "dropout": self.dropout,
        }
        return [word for word, is_present in present.items() if is_present]

    def __call__(self, operands: Operands) -> jax.Array:
        """[B, T, N, V]."""
        if not self._may_need_repair:
            return self._skipping(operands)[0]

        def named(arrays: Sequence[Any]) -> Operands:
            return Operands(dict(zip(self.inputs, arrays, strict=True)))

        def attempt(arrays: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
            out, residual = self._skipping(named(arrays))
            return out, self._doubts(named(arrays), residual)

        def repair(arrays: Sequence[Any], out: jax.Array, doubts: jax.Array) -> jax.Array:
            if not self._has_empty_rows or self._is_mean or self.zeroing or self._masks_only_keys:
                return self._as_written(named(arrays), None)  # Rare, so it need only be lean.
            rows = doubts.swapaxes(1, 2)[..., None]
            return jnp.where(doubts[..., None], self._as_written(named(arrays), rows), out)

        return repaired(attempt, repair, [jnp.asarray(operands[value]) for value in self.inputs])

    def _skipping(self, operands: Operands) -> tuple[jax.Array, Any]:
        """With no weight for the hidden keys. Also gives the residual, if that is needed."""
        labels, masking = self.labels, self.masking
        query, key, value = self._arrays(operands)
        options = masking.band.options(*labels.lengths)
        if self.options is None:
            options |= {"scale": 1.0, "score_mod": self._mod(masking.seen, operands, self.score)}
        else:
            query = scale_rows(query, self.options.scalings, operands, labels.rows)
            wide = jnp.promote_types(self.dtype, jnp.float32)
            biases = [
                self._array(b.term, operands).astype(wide) * b.amount for b in self.options.biases
            ]
            options |= {"scale": self.options.scale, "logits_soft_cap": self.options.cap}
            options["bias"] = functools.reduce(operator.add, biases) if biases else None
        if self._mask_mod is not None:
            options["mask_mod"] = self._mod(self._mask_mod, operands)
        elif masking.conditions:
            tests = (c.test(self._array(c.term, operands)) for c in masking.conditions)
            options["mask"] = functools.reduce(operator.and_, tests)
        if self._opens_empty_rows:
            # A query of zeros that sees every key takes the mean, with no second pass over a cache.
            empty = ~options["mask"].any(-1, keepdims=True)
            query, options["mask"] = (
                jnp.where(empty.swapaxes(1, 2), 0, query),
                options["mask"] | empty,
            )
        has_empty = self._has_empty_rows and not self._opens_empty_rows
        is_nan = has_empty and self._ceiling == -math.inf and self.zeroing in (None, "product")
        is_mean = has_empty and self._is_mean
        options["return_residual"] = is_nan or is_mean or self._may_need_repair
        out = self._attend(operands, [query.astype(self.dtype), key, value], self.dropout, options)
        if not options["return_residual"]:
            return out, None
        out, residual = out
        if is_mean:
            mean = jnp.repeat(value.mean(1, keepdims=True), axes.size_of(labels.groups), 2)
            out = jnp.where(residual[..., None] == -jnp.inf, mean, out)
        return _nan_where_empty(out, residual) if is_nan else out, residual

    def _as_written(self, operands: Operands, rows: jax.Array | None) -> jax.Array:
        score_mod = self._mod(self.logit, operands, self.score)
        options = {"scale": 1.0, "score_mod": score_mod, "mask": rows, "return_residual": True}
        out, residual = self._attend(operands, self._arrays(operands), self.every_factor, options)
        return out if self.zeroing in ("select", "sum") else _nan_where_empty(out, residual)

    def _doubts(self, operands: Operands, residual: jax.Array) -> jax.Array:
        """The rows [B, T, N] in which a hidden key may have weight, or the code rounds coarsely."""

        def measured(leaf: Expression) -> Bounds:
            if isinstance(leaf, Array):
                array = leaf.load(operands, self.labels.logits).astype(residual.dtype)
                return array.min(), array.max()
            query, key, _ = (x.astype(residual.dtype) for x in self._arrays(operands))
            most = jnp.sqrt((query * query).sum(-1).max()) * jnp.sqrt((key * key).sum(-1).max())
            return -most, most

        if self._ceiling > -self._far:
            operands = Operands({v: jax.lax.stop_gradient(operands[v]) for v in self.inputs})
            floor = self._above(self.masking.hidden_bounds(measured, jnp)[1], jnp)
        else:
            floor = max(self._above(self._ceiling, np), float(jnp.finfo(residual.dtype).min))
        doubts = residual <= (jnp.maximum(floor, _COARSE) if self._rounds_a_bias else floor)
        return doubts & (residual != -jnp.inf) if self._is_mean or self.zeroing else doubts

    def _attend(
        self,
        operands: Operands,
        arrays: Sequence[jax.Array],
        factor: Expression | None,
        options: dict[str, Any],
    ) -> Any:
        sinks = self.sink and operands.arranged(self.sink, self.labels.rows[2])
        dropout_mod = None if factor is None else self._mod(factor, operands)
        with self.precision():
            options = options | {"sinks": sinks, "dropout_mod": dropout_mod}
            return attend_in(self.compute_format, attend, arrays, **options)

    def _arrays(self, operands: Operands) -> list[jax.Array]:
        labels = self.labels
        per_key = labels.batch, labels.keys, labels.key_heads
        return [
            operands.arranged(self.query, *labels.rows, labels.depth).astype(self.dtype),
            operands.arranged(self.key, *per_key, labels.depth).astype(self.dtype),
            operands.arranged(self.value, *per_key, labels.columns).astype(self.dtype),
        ]

    def _array(self, term: Term, operands: Operands) -> jax.Array:
        return operands.arranged(term, *self.labels.logits, compact=True)

    def _mod(self, result: Expression, operands: Operands, *first: Expression) -> mods.Elementwise:
        leaves = [*first, *result.arrays]

        def function(*elements: jax.Array) -> Any:
            pairs = zip(leaves, elements, strict=True)
            return result.evaluate({leaf: element.astype(leaf.dtype) for leaf, element in pairs})

        arrays = (array.load(operands, self.labels.logits) for array in result.arrays)
        return mods.Elementwise(function, *arrays)

    @functools.cached_property
    def _mask_mod(self) -> Expression | None:
        conditions = self.masking.conditions
        if self.labels.is_for_options([condition.term for condition in conditions], self.read):
            return None

        def all_hold(*elements: jax.Array) -> jax.Array:
            tests = (c.test(element) for c, element in zip(conditions, elements, strict=True))
            return functools.reduce(operator.and_, tests)

        return Expression(jnp.dtype(bool), all_hold, [self.read(c.term) for c in conditions])

    def _known(self, leaf: Expression) -> Bounds:
        # A larger product is as good as an overflow.
        most = float(jnp.finfo(jnp.promote_types(self.dtype, jnp.float32)).max) / 4
        return (-most, most) if leaf is self.score else known_bounds(leaf)

    @property
    def _far(self) -> float:
        """How far below the residual a logit must be for its weight to underflow."""
        return 800.0 if self.dtype == jnp.float64 else 128.0

    def _above(self, ceiling: Any, xp: Any) -> Any:
        """The residual beyond which no logit up to `ceiling` has weight, however it rounds."""
        return xp.maximum(ceiling * (1 - 2**-5), ceiling * (1 + 2**-5)) + self._far

    @functools.cached_property
    def _hidden(self) -> Bounds:
        is_left_out = self.zeroing == "sum"
        return (-math.inf,) * 2 if is_left_out else self.masking.hidden_bounds(self._known, np)

    @property
    def _ceiling(self) -> float:
        """No hidden key has a higher logit."""
        return float(self._hidden[1])

    @functools.cached_property
    def _floor(self) -> float:
        """No key that is seen has a lower logit."""
        return float(bounds(self.masking.seen, self._known)[0])

    @property
    def _has_empty_rows(self) -> bool:
        band = self.masking.band
        is_narrow = band != Band() and not band.counts(*self.labels.lengths).all()
        return bool(self.masking.conditions) or is_narrow or self._floor == -math.inf

    @property
    def _masks_only_keys(self) -> bool:
        """Then a row is empty only if its whole sequence is."""
        terms = [condition.term for condition in self.masking.conditions]
        by_query = any(axes.among(term.source.axes, self.labels.queries) for term in terms)
        return self.masking.band == Band() and not by_query

    @property
    def _is_mean(self) -> bool:
        """Whether a query that sees nothing gives the mean of the values."""
        is_even = self._hidden[0] == self._ceiling > -math.inf and self._floor > -math.inf
        is_kept = self.dropout is None or self._can_open
        return bool(is_even) and is_kept and self.zeroing is None and self.sink is None

    @property
    def _can_open(self) -> bool:
        is_array = bool(self.masking.conditions) and self._mask_mod is None
        is_plain = self.options is not None and not self.options.biases
        return is_array and is_plain and self.masking.band == Band()

    @property
    def _opens_empty_rows(self) -> bool:
        return self._is_mean and self._can_open

    @property
    def _rounds_a_bias(self) -> bool:
        if not (self.is_coarse and self.options and self.options.biases) or self.zeroing == "sum":
            return False
        return (
            not bounds(self.masking.seen, lambda x: (0, 0) if x is self.score else known_bounds(x))[
                0
            ]
            > _COARSE
        )

    @functools.cached_property
    def _may_need_repair(self) -> bool:
        if self._rounds_a_bias or self._ceiling == -math.inf:
            return self._rounds_a_bias
        is_settled = not self._has_empty_rows or self._is_mean or self.zeroing is not None
        return not (is_settled and self._floor > self._above(self._ceiling, np))


def _nan_where_empty(out: jax.Array, residual: jax.Array) -> jax.Array:
    # A sum leaves the gradient alone, where a select would take a pass over it.
    return out + jnp.where(residual == -jnp.inf, jnp.nan, 0).astype(out.dtype)[..., None]
