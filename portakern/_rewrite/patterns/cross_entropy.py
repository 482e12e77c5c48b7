"""A product with a weight, whose logits serve only a cross-entropy. It is found from the log."""

import dataclasses
import heapq
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._dispatch import dispatch
from portakern._ops import cross_entropy as op
from portakern._ops.compute_formats import Choice
from portakern._ops.cross_entropy.loss import NO_GRADIENT, NO_LABEL_GRADIENT
from portakern._rewrite import axes, remat
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.constants import ELEMENTWISE, Constants
from portakern._rewrite.graph import Node, Role, Value
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    check_private,
    describe,
    float_type,
    precision_of,
)
from portakern._rewrite.patterns.matmul import Product
from portakern._rewrite.readers.logits import (
    Logits,
    Step,
    in_the_way,
    is_product,
    paths,
    scale_rows,
)
from portakern._rewrite.readers.other_losses import near_miss
from portakern._rewrite.readers.softmax import read_offset
from portakern._rewrite.readers.statistics import Pick, Statistic
from portakern._rewrite.terms import LOOKED_THROUGH, Term, attempt

_IN_A_LOSS = frozenset({
    *ELEMENTWISE, *LOOKED_THROUGH, "argmax", "custom_jvp_call", "dot_general", "gather",
    "is_finite", "reduce_max", "reduce_sum", "sign", "slice", "stop_gradient",
})  # fmt: skip
_MOST_NODES = 100
_IGNORED = -100


@dataclasses.dataclass(frozen=True)
class _Projection:
    """How `result`, the logits, comes from `product`. The op gets their rows as `rows`.

    Attributes:
      vocabulary: the labels of the logits' columns, which are `kept` of the product's.
    """

    result: Value
    dimension: int
    rows: Layout
    vocabulary: list[Axis]
    product: Product
    logits: Logits
    kept: slice | None
    choice: Choice

    @classmethod
    def read(cls, value: Value, dimension: int, constants: Constants) -> "_Projection":
        term = Term.of(value, constants)
        vocabulary = term.layout[dimension]
        for start, steps in paths(term, is_product):
            columns, kept = _before_cuts(vocabulary, steps)
            product = attempt(Product.read, start, columns)
            if product and not product.batch and axes.flat(product.columns) == axes.flat(columns):
                rows, logits = _rows(term, dimension), Logits.after(steps)
                choice = product.choice("linear_cross_entropy")
                return cls(value, dimension, rows, list(vocabulary), product, logits, kept, choice)
        for start, _ in paths(term, lambda term: term.op == "remat2"):
            raise remat.last_product_outside(start.core)
        raise Mismatch

    def check(self) -> None:
        logits = self.logits
        rows = () if logits.cuts else axes.flat(*self.rows)
        uneven = [step for step in logits.scalings if axes.without(step.other.source.axes, rows)]
        for step in (*uneven, *logits.cuts[1:]):
            raise in_the_way(step)
        for index, bias in enumerate(logits.biases):
            is_own = not axes.without(bias.term.axes, self._columns)
            if not is_own or index or (logits.cap and not logits.capped):
                raise Leave("the logits get more than the projection's own bias")
            if self.product.weight.value.role == Role.QUANTIZED:
                raise Leave("the op takes no bias beside a quantized weight")
        float_type(self.product.x, self.product.weight)

    @property
    def _columns(self) -> list[Axis]:
        return self.vocabulary + self.product.columns

    @property
    def inputs(self) -> list[Value]:
        biases = [bias.term for bias in self.logits.biases]
        factors = [step.other.source for step in self.logits.scalings]
        return [term.value for term in (self.product.x, self.product.weight, *biases, *factors)]

    def arguments(self, operands: Operands) -> dict[str, Any]:
        """`x`, `w` and the options that go with them."""
        product, logits, x = self.product, self.logits, self._x(operands)
        is_scaled = logits.scale != 1 or bool(logits.scalings)
        # What the code does to the logits is done here to `x` and the bias, in no narrower a type.
        dtype = jnp.result_type(x.dtype, product.weight.dtype, *logits.dtypes if is_scaled else ())
        dtype = jnp.result_type(dtype, *(bias.term.dtype for bias in logits.biases))
        x = x.astype(jnp.float32 if is_scaled and dtype == jnp.float16 else dtype)
        if is_scaled:
            x = scale_rows(logits.scale * x, logits.scalings, operands, self.rows)
        transposed = product.is_transposed
        w = product.matrix(operands, transposed=transposed)
        if self.kept:
            w = w[self.kept] if transposed else w[:, self.kept]
        for bias in logits.biases:
            # It is one more row of the weight, for an input that is always 1.
            if self.kept and axes.among(bias.term.axes, product.columns):
                row = operands.arranged(bias.term, product.columns)[self.kept]
            else:
                row = operands.arranged(bias.term, self.vocabulary)
            row = row if bias.amount == 1 else row.astype(x.dtype) * bias.amount
            w = jnp.concatenate([w, jnp.expand_dims(row, int(transposed))], int(transposed))
            x = jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1)
        options = {"logits_soft_cap": logits.cap, "compute_format": self.choice.format}
        return {"x": x, "w": w, "transposed": transposed, **options}

    def _x(self, operands: Operands) -> Any:
        x, depth = self.product.x, self.product.depth
        if not self.logits.cuts:
            return operands.arranged(x, *self.rows, depth)
        (cut,) = self.logits.cuts
        whole, part = (
            tuple(tuple(axes.without(group, self._columns)) for group in term.layout)
            for term in (cut.operands[0], cut.result)
        )
        index = tuple(b if g else slice(None) for b, g in zip(_bounds(cut), whole, strict=True))
        array = operands.arranged(x, *whole, depth)[index]
        return axes.arrange(array, (*part, tuple(depth)), (*self.rows, depth))


def _bounds(cut: Step) -> list[slice]:
    params = cut.node.params
    steps = params["strides"] or [1] * len(params["start_indices"])
    return list(map(slice, params["start_indices"], params["limit_indices"], steps))


def _before_cuts(
    vocabulary: Sequence[Axis], steps: Sequence[Step]
) -> tuple[Sequence[Axis], slice | None]:
    """The product's columns, and the part of them that is kept, if padding is sliced off."""
    for cut in (step for step in steps if step.name == "slice"):
        for after, before, kept in zip(
            cut.result.layout, cut.operands[0].layout, _bounds(cut), strict=True
        ):
            if after != before and axes.flat(after) == axes.flat(vocabulary):
                return before, kept
    return vocabulary, None


def _rows(logits: Term, dimension: int) -> Layout:
    return tuple(group for d, group in enumerate(logits.layout) if d != dimension) or ((),)


@dataclasses.dataclass(frozen=True)
class _Use:
    """A value that needs nothing of the logits but their statistics."""

    term: Term
    statistic: Statistic

    @classmethod
    def read(cls, value: Value, projection: _Projection) -> "_Use":
        term = Term.of(value, projection.product.x.constants)
        statistic = Statistic.read(term)
        logits, dimension = statistic.logits
        if logits.value is not projection.result or dimension != projection.dimension:
            raise Mismatch
        use = cls(term, statistic)
        if any(axes.without(operand.axes, axes.flat(*use.rows)) for operand in use.operands):
            raise Mismatch
        return use

    @property
    def operands(self) -> list[Term]:
        """What it reads for each row, beside the logits."""
        pick = self.statistic.pick
        return [*([pick.labels] if pick else []), *self.statistic.weights]

    @property
    def rows(self) -> Layout:
        return _rows(*self.statistic.logits)

    @property
    def is_loss(self) -> bool:
        """Whether it is a multiple of the plain cross-entropy."""
        offset, pick = self.statistic.offset, self.statistic.pick
        if pick is None or self.statistic.totals or self.statistic.entropies:
            return False
        is_nan_or_clamped = pick.outside is None or math.isnan(pick.outside)
        is_alike = not offset.log_sums or pick.clips or (is_nan_or_clamped and not pick.log_sums)
        return is_alike and offset.log_sums + pick.log_sums == -pick.logits

    def finish(self, values: Any, operands: Operands) -> Any:
        """The value, from its number for each row."""
        for term in self.statistic.weights:
            weight = operands.arranged(term, *self.rows)
            values = jnp.where(weight, values, 0) if term.dtype == bool else values * weight
        rows = axes.flat(*self.rows)
        if summed := axes.without(rows, self.term.axes):
            kept = tuple((axis,) for axis in axes.without(rows, summed))
            values = axes.arrange(values, self.rows, (*kept, *((axis,) for axis in summed)))
            return axes.arrange(values.sum(range(len(kept), len(rows))), kept, self.term.layout)
        return axes.arrange(values, self.rows, self.term.layout)


def _find(log: Term) -> Match:
    offset = attempt(read_offset, log, None)
    if offset is None or len(offset.logits) != 1:
        raise near_miss(log)
    logits, dimension = Statistic(offset).logits
    projection = _Projection.read(logits.value, dimension, log.constants)
    uses, inner, escape = _uses(projection)
    picking = [use for use in uses if use.statistic.pick]
    if not picking and not isinstance(escape, Leave):
        raise Mismatch
    if escape:
        raise escape if isinstance(escape, Leave) else Leave(escape)
    projection.check()
    if len({_labels_key(use) for use in picking}) > 1:
        raise Leave("the logits meet two sets of labels")
    inputs = [*projection.inputs, picking[0].statistic.pick.labels.value]  # type: ignore[union-attr]
    inputs += [weight.value for use in uses for weight in use.statistic.weights]
    if any(value.node in inner for value in inputs):
        raise Leave("the labels, the bias, a mask or a scaling are computed from the logits")
    precision, detail = (
        precision_of(projection.product.node),
        f"by {projection.product.description}",
    )

    predictions = [use for use in uses if use.statistic.is_argmax]
    loss = _whole_loss(picking[0], projection, inputs, [use.term.value for use in predictions])
    if loss:
        uses = sorted([loss, *predictions], key=lambda use: use.term.value.node.position)  # type: ignore[union-attr]
    *earlier, last = uses
    _check_can_wait([use.term.value for use in earlier], last.term.value, inner, inputs)

    def compute(operands: Operands) -> Any:
        with precision():
            if loss:
                values = _loss(projection, loss, [last, *earlier], operands)
            else:
                values = _statistics(projection, picking[0], [last, *earlier], operands)
        return values if earlier else values[0]

    beside = {"its argmax": predictions, "an entropy": any(u.statistic.entropies for u in uses)}
    detail += "".join(f", with {word}" for word, is_there in beside.items() if is_there)
    detail = projection.choice.after(detail)
    return Match(last.term.value, inputs, compute, detail, others=[u.term.value for u in earlier])


def _check_can_wait(
    values: list[Value], last: Value, inner: set[Node], inputs: list[Value]
) -> None:
    """The op gives all the statistics at once, so the users of the earlier ones are put off."""
    assert last.node is not None
    end, seen = max(node.position for node in (*inner, last.node)), set(inner)
    while values:
        for user in values.pop().users:
            if user.position < end and user not in seen:
                if user.equation.effects or any(value in inputs for value in user.outputs):
                    raise Leave(f"{describe(user)} comes in the middle of the loss; move it after")
                seen.add(user)
                values += user.outputs


def _labels_key(use: _Use) -> tuple[Any, ...]:
    pick, rows = use.statistic.pick, axes.flat(*use.rows)
    assert pick is not None
    places = tuple((rows.index(axis), axis.size) for axis in pick.labels.source.axes)
    return pick.labels.source.value, places


def _uses(projection: _Projection) -> tuple[list[_Use], set[Node], Leave | str | None]:
    """Follows the logits to their statistics, giving those, the nodes between, and any way out."""
    start = projection.product.node
    waiting, inner, uses = [(start.position, start)], {start}, []
    escape: Leave | str | None = None
    while waiting:
        for value in heapq.heappop(waiting)[1].outputs:
            try:
                uses.append(_Use.read(value, projection))
                continue
            except Leave as reason:
                escape = reason
            except Mismatch:
                pass
            if value.is_result:
                escape = escape or _returned(value, projection)
            for user in (user for user in value.users if user not in inner):
                if user.name in _IN_A_LOSS and len(inner) < _MOST_NODES:
                    inner.add(user)
                    heapq.heappush(waiting, (user.position, user))
                else:
                    escape = escape or f"the logits are also used by {describe(user)}"
    outer = [u for u in uses if u.term.value.is_result or set(u.term.value.users) - inner]
    return outer, inner, escape


def _returned(value: Value, projection: _Projection) -> str:
    assert value.node is not None
    if axes.size_of(projection.vocabulary) in value.shape:
        return "the logits are also returned; return only the loss"
    return f"the logits are also used by {describe(value.node)}"


def _whole_loss(
    use: _Use, projection: _Projection, inputs: list[Value], others: list[Value]
) -> _Use | None:
    """The last plain loss after `use`, if the logits serve only it and `others`."""
    found, value = None, use.term.value
    for _ in range(8):
        if (later := _later_loss(value, projection, inputs, others)) is not None:
            found = later
        if value.only_user is None or value.only_user.name not in _IN_A_LOSS:
            break
        value = value.only_user.outputs[0]
    return found


def _later_loss(
    value: Value, projection: _Projection, inputs: list[Value], others: list[Value]
) -> _Use | None:
    try:
        use = _Use.read(value, projection)
        check_private(projection.product.node.outputs, value, inputs, "the logits", others)
    except (Mismatch, Leave):
        return None
    return use if use.is_loss and all(term.value in inputs for term in use.operands) else None


def _labels(pick: Pick, use: _Use, size: int, operands: Operands) -> tuple[Any, Any]:
    """The labels, clamped, and which of them are in the vocabulary."""
    labels = operands.arranged(pick.labels, *use.rows)
    clamped = jnp.clip(labels, 0, min(size - 1, jnp.iinfo(labels.dtype).max))
    return clamped.astype(jnp.int32), clamped == labels


def _loss(projection: _Projection, use: _Use, uses: list[_Use], operands: Operands) -> list[Any]:
    """The values of `uses`, which are the loss `use` and any number of argmaxes."""
    pick = use.statistic.pick
    assert pick is not None
    size = axes.size_of(projection.vocabulary)
    labels, inside = _labels(pick, use, size, operands)
    if use.statistic.offset.log_sums:  # The log-sum-exp is no part of what the label picks.
        outside = labels + NO_LABEL_GRADIENT * size
    else:
        outside = labels + NO_GRADIENT * size if pick.outside is None else _IGNORED
    arguments = projection.arguments(operands)
    # A sum has its gradient taken with the logits at hand, which saves a product.
    is_sum = not (axes.among(use.term.axes, axes.flat(*use.rows)) or use.statistic.weights)
    arguments["labels"] = labels if pick.clips else jnp.where(inside, labels, outside)
    arguments["reduction"] = "sum" if is_sum else "none"
    losses, largest = (
        op.with_predictions(**arguments)
        if uses[1:]
        else (op.wide_loss(**arguments, graded=True), None)
    )
    losses, rest = (
        -pick.logits * losses,
        jnp.where(inside, 0, pick.outside or 0).astype(losses.dtype),
    )
    if is_sum:
        value = jnp.broadcast_to(losses + rest.sum(), use.term.value.shape)
    else:
        value = use.finish(losses + rest, operands)
    return [value if each is use else each.finish(largest, operands) for each in uses]


def _statistics(
    projection: _Projection, picking: _Use, uses: list[_Use], operands: Operands
) -> list[Any]:
    assert picking.statistic.pick is not None
    size = axes.size_of(projection.vocabulary)
    labels, inside = _labels(picking.statistic.pick, picking, size, operands)
    arguments = projection.arguments(operands) | {"labels": labels, "return_statistics": True}
    arguments["extended"] = any(use.statistic.entropies or use.statistic.is_argmax for use in uses)
    (statistics,) = dispatch(op.CROSS_ENTROPY, None, **arguments)
    log_sum, logit, total, *extended = jnp.unstack(statistics, axis=-1)

    def compute(use: _Use) -> Any:
        statistic, pick = use.statistic, use.statistic.pick
        if statistic.is_argmax:
            return use.finish(extended[1], operands)
        values = statistic.offset.log_sums * log_sum
        if statistic.entropies:
            values += statistic.entropies * extended[0]
        if statistic.totals:
            values += statistic.totals * total
        if pick is not None:
            picked = pick.logits * logit + pick.log_sums * log_sum
            outside = jax.lax.stop_gradient(picked) if pick.outside is None else pick.outside
            values += picked if pick.clips else jnp.where(inside, picked, outside)
        return use.finish(values, operands)

    return list(map(compute, uses))


CROSS_ENTROPY = Pattern(
    "linear_cross_entropy", ("log", "custom_jvp_call"), _find, keeps_no_products=True
)
