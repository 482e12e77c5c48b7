"""Turns the code's selects and biases into attention's options, without changing any row.

The op gives a hidden key no weight, and a query that sees no key zeros. The code gives a hidden key
a low logit, which is the same only while some other key of the row has a far higher one.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portakern._rewrite import axes
from portakern._rewrite.axes import Axis
from portakern._rewrite.graph import Value
from portakern._rewrite.match import Leave, Operands
from portakern._rewrite.readers.logits import Bias, Select
from portakern._rewrite.readers.masks import Band, Condition, band_of, conditions
from portakern._rewrite.terms import Term

# A logit this far below another has no weight beside it, whatever the product adds to either.
_FAR = 1000.0
_TESTS = {True: lambda array: array != 0, False: lambda array: array == 0}

Attend = Callable[..., Any]  # the op, with the options that hide nothing


@dataclasses.dataclass(frozen=True)
class Hiding:
    """Which keys each query sees, and what is added to their logits.

    Attributes:
      layout: the labels of the logits as [batch, heads, queries, keys].
      masks: the conditions that are not part of `band`.
      changes: the biases, in order.
      empty_rows: what a query that sees no key gives: "zeros", "nan" or "mean". It is "changes" if
        that depends on the sizes of fills and biases. The selects are then among `changes`.
      is_zeroed: whether the code sets the weights of the hidden keys to 0.
    """

    layout: Sequence[Sequence[Axis]]
    band: Band
    masks: Sequence[Condition]
    changes: Sequence[Bias | Select]
    empty_rows: str
    is_zeroed: bool = False

    @classmethod
    def of(
        cls,
        changes: Sequence[Bias | Select],
        layout: Sequence[Sequence[Axis]],
        *,
        is_zeroed: bool,
        has_sink: bool,
    ) -> "Hiding":
        as_written = cls(layout, Band(), [], changes, "changes", is_zeroed)
        selects = [change for change in changes if isinstance(change, Select)]
        if any(select.factor for select in selects):
            if has_sink:
                raise Leave("it has sinks, and its mask's fill is an array; make that a number")
            return as_written
        band, masks, fills = Band(), [], set()
        for select in selects:
            if not select.amount < -_FAR:
                raise Leave(
                    f"a select fills logits with {select.amount:g}, which does not hide a key; "
                    "fill with jnp.finfo(dtype).min"
                )
            for condition in conditions(select.term, select.wanted):
                fills.add(select.amount)
                found = band_of(condition, *layout[2:])
                band &= found[0] if found else Band()
                masks += [] if found else [condition]
        biases = [change for change in changes if isinstance(change, Bias)]
        if not masks and (certain := _never_empty(band, biases, fills, layout)):
            return cls(layout, certain[0], [], certain[1], "zeros")
        if has_sink:  # It takes all the weight of a row that sees nothing.
            return cls(layout, band, masks, biases, "zeros")
        if fills <= {-math.inf}:
            return cls(layout, band, masks, biases, "zeros" if is_zeroed else "nan")
        if len(fills) == 1 and not biases:
            return cls(layout, band, masks, [], "zeros" if is_zeroed else "mean")
        if is_zeroed and _outweigh(biases, max(fills)):
            return cls(layout, band, masks, biases, "zeros")
        return as_written

    @property
    def inputs(self) -> list[Value]:
        terms = [mask.term for mask in self.masks] + [change.term for change in self.changes]
        terms += [c.factor for c in self.changes if isinstance(c, Select) and c.factor]
        return [term.value for term in terms]

    @property
    def words(self) -> list[str]:
        options, kinds = self.band.options(*self._sizes), set(map(type, self.changes))
        present = {
            "causal": options.get("is_causal"),
            "window": options.get("local_window_size"),
            "mask": self.masks or Select in kinds,
            "bias": Bias in kinds,
        }
        return [word for word, is_present in present.items() if is_present]

    def call(self, attend: Attend, operands: Operands, query: Any, key: Any, value: Any) -> Any:
        def read(term: Term) -> Any:
            return operands.arranged(term, *self.layout, compact=True)

        tests = [_TESTS[condition.wanted](read(condition.term)) for condition in self.masks]
        bias, dtype = None, jnp.promote_types(query.dtype, jnp.float32)
        for change in self.changes:
            if isinstance(change, Bias):
                added = read(change.term).astype(dtype) * change.amount
                bias = added if bias is None else bias + added
            else:
                tests.append(_TESTS[change.wanted](read(change.term)))
                fill = change.amount * (read(change.factor).astype(dtype) if change.factor else 1)
                bias = jnp.where(tests[-1], dtype.type(0) if bias is None else bias, fill)
        mask = functools.reduce(operator.and_, tests) if tests else None
        if self.empty_rows == "changes":
            return _with_hidden_keys(attend, query, key, value, bias, mask, self.is_zeroed)
        options = {"bias": bias, "mask": mask, **self.band.options(*self._sizes)}
        if self.empty_rows == "zeros":
            return attend(query, key, value, **options)

        tests += [] if self.band == Band() else [self.band.mask(*self._sizes)]
        tests += [] if bias is None else [bias != -jnp.inf]
        empty = ~functools.reduce(operator.and_, tests).any(-1, keepdims=True)
        rows = empty.swapaxes(1, 2)
        if self.empty_rows == "nan":
            return jnp.where(rows, jnp.nan, attend(query, key, value, **options))
        if self.band == Band():
            # A query of zeros that sees every key takes the mean, with no second pass over a cache.
            return attend(jnp.where(rows, 0, query), key, value, mask=mask | empty)
        mean = value.mean(1, keepdims=True)[:, :, :, None]
        mean = jnp.broadcast_to(
            mean, (*mean.shape[:3], query.shape[2] // key.shape[2], mean.shape[4])
        )
        mean = mean.reshape(*mean.shape[:2], query.shape[2], value.shape[3])
        return jnp.where(rows, mean, attend(query, key, value, **options))

    @property
    def _sizes(self) -> tuple[Any, Any]:
        return axes.size_of(self.layout[2]), axes.size_of(self.layout[3])


def _never_empty(
    band: Band, biases: Sequence[Bias], fills: set[float], layout: Sequence[Sequence[Axis]]
) -> tuple[Band, list[Bias]] | None:
    """The band with the additive masks in it, and the other biases, if no fill can have weight."""
    others, highest = [], max(fills, default=-math.inf)
    for bias in biases:
        found = bias.amount == 1 and band_of(
            Condition(bias.term, False), *layout[2:], is_added=True
        )
        if found:
            band, highest = band & found[0], max(highest, found[1])
        else:
            others.append(bias)
    sizes = map(axes.size_of, layout[2:])
    is_seen = band == Band() or band.counts(*sizes).all()
    return (band, others) if is_seen and _outweigh(others, highest) else None


def _outweigh(biases: Sequence[Bias], fill: float) -> bool:
    """Whether the logits, with the biases, are known to stay far above the fill."""
    spread = sum(max(map(abs, _extremes(bias) or [math.inf])) for bias in biases)
    return fill + 2 * spread < -_FAR


def _extremes(bias: Bias) -> list[float] | None:
    """The least and the most that the bias adds, other than 0, if that is known."""
    if (known := bias.term.known) is None or not known[0].is_small:
        return None

    def find() -> tuple[float, float]:
        added = (array := known[0].array())[array != 0].astype(np.float64)
        return (float(added.min()), float(added.max())) if added.size else (0.0, 0.0)

    extremes = bias.term.constants.remember(("extremes", known[0]), find)
    return sorted(extreme * bias.amount for extreme in extremes)


def _with_hidden_keys(
    attend: Attend, query: Any, key: Any, value: Any, bias: Any, mask: Any, is_zeroed: bool
) -> Any:
    """Gives each key a twin of zeros, whose logit is the bias alone, to stand in for it if hidden.

    A twin is seen only where it could have weight, so kernels skip nearly all of them.
    """
    shape = jnp.broadcast_shapes(bias.shape, mask.shape, key.shape[1:2])
    bias, mask = jnp.broadcast_to(bias, shape), jnp.broadcast_to(mask, shape)
    fixed = jax.lax.stop_gradient(bias)
    peak = fixed.max(-1, keepdims=True)
    out = attend(
        query,
        jnp.concatenate([key, jnp.zeros_like(key)], 1),
        jnp.concatenate([value, jnp.zeros_like(value) if is_zeroed else value], 1),
        bias=jnp.concatenate([bias, bias], -1),
        mask=jnp.concatenate([mask, ~mask & (fixed >= peak - _FAR)], -1),
    )
    is_nan = (peak == -jnp.inf) & (mask.any(-1, keepdims=True) | (not is_zeroed))
    return jnp.where(is_nan.swapaxes(1, 2), jnp.nan, out)
