"""Two products, with a softmax between them over the axis that the second one contracts."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from portakern._ops.attention import dot_product_attention
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Role
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    at_most,
    check_private,
    describe,
    float_type,
    is_on_mesh,
    precision_of,
    type_name,
)
from portakern._rewrite.readers.logits import (
    Logits,
    Select,
    Step,
    in_the_way,
    is_product,
    paths,
    scale_rows,
)
from portakern._rewrite.readers.masking import Hiding
from portakern._rewrite.readers.masks import Condition, conditions
from portakern._rewrite.readers.softmax import Softmax, quotient
from portakern._rewrite.terms import Term, attempt

_AFTER_SOFTMAX = ("custom_jvp_call", "custom_vjp_call", "div", "mul", "select_n", "stop_gradient")
_FEW_QUERIES = 32


@dataclasses.dataclass(frozen=True)
class _Reading:
    """`scores` is the first product and `mixed` the second, which contracts `keys`.

    `before` and `after` are the steps on either side of the softmax.
    """

    query: Term
    key: Term
    value: Term
    depth: Sequence[Axis]
    keys: Sequence[Axis]
    scores: Term
    before: Sequence[Step]
    softmax: Softmax
    after: Sequence[Step]
    weights: Term
    mixed: Term


def _find(term: Term) -> Match:
    reasons = []
    for reading in _readings(term):
        try:
            return _match(term, reading)
        except Leave as reason:
            reason.spared = (reading.scores.node, reading.mixed.node)
            reasons.append(reason)
    raise reasons[0] if reasons else Mismatch


def _readings(term: Term) -> Iterator[_Reading]:
    mixed, total = (term, None) if is_product(term) else quotient(term)
    left, right, keys = mixed.multiplied()
    for weights, value in ((left, right), (right, left)) if keys else ():
        for softmax, after in _softmaxes(weights, total, keys):
            for scores, before in paths(softmax.logits, is_product):
                first, second, depth = scores.multiplied()
                query, key = (second, first) if axes.among(first.axes, keys) else (first, second)
                reading = _Reading(
                    query, key, value, depth, keys, scores, before, softmax, after, weights, mixed
                )
                if _is_attention(reading):
                    yield reading


def _softmaxes(
    weights: Term, total: Term | None, keys: Sequence[Axis]
) -> Iterator[tuple[Softmax, list[Step]]]:
    """`total` is what divides the second product, if the code normalises only then."""
    if total is not None:
        if softmax := attempt(Softmax.of_quotient, weights, total, keys):
            yield softmax, []
        return
    read = functools.partial(attempt, Softmax.read)
    for start, steps in paths(weights, lambda term: bool(read(term, keys)), _AFTER_SOFTMAX, 4):
        yield read(start, keys), steps


def _is_attention(reading: _Reading) -> bool:
    """A router's weights mix values of each token's own, so it is not."""
    key, value, sink = reading.key.source, reading.value.source, reading.softmax.sink
    return not (
        not reading.depth
        or axes.among(reading.query.source.axes + (sink.axes if sink else []), reading.keys)
        or axes.without(axes.among(value.axes, reading.weights.axes), reading.key.axes)
        or Role.QUANTIZED in (key.value.role, value.value.role)
    )


def _logits(reading: _Reading) -> Logits:
    if reading.softmax.flaw:
        raise Leave(reading.softmax.flaw)
    logits = Logits.after(reading.before)
    for step in (*logits.cuts, *logits.scalings):
        if step.name == "slice" or axes.among(step.other.source.axes, reading.keys):
            raise in_the_way(step)
    if logits.capped:
        raise Leave("the tanh comes after a bias or a mask, and the op caps the logits first")
    if not math.isfinite(logits.scale):
        raise Mismatch
    return logits


def _match(result: Term, reading: _Reading) -> Match:
    logits, sink = _logits(reading), reading.softmax.sink
    gains, is_zeroed = _after_softmax(reading, logits)
    query, key, value = (term.source for term in (reading.query, reading.key, reading.value))
    dtype = float_type(query, key, value, reading.mixed)
    precision = precision_of(reading.scores.node, reading.mixed.node)
    batch, key_heads, groups, queries = _labels(reading, logits)
    columns = axes.without(reading.value.axes, reading.weights.axes)
    heads = key_heads + groups
    per_query, per_logit = (batch, queries, heads), (batch, heads, queries, reading.keys)
    changes = logits.changes
    if reading.softmax.guard is not None:
        # A key that is left out of the sum has no weight, whatever its fill.
        changes = [
            Select(c.term, -math.inf, c.wanted) if isinstance(c, Select) else c for c in changes
        ]
    hiding = Hiding.of(changes, per_logit, is_zeroed=is_zeroed, has_sink=sink is not None)
    factors = [step.other.source for step in (*logits.scalings, *gains)]
    inputs = [term.value for term in (query, key, value, *factors)]
    inputs += hiding.inputs + ([] if sink is None else [sink.value])
    check_private([reading.scores.core.value], result.value, inputs, "the logits or weights")

    def compute(operands: Operands) -> Any:
        q = operands.arranged(query, *per_query, reading.depth)
        q = scale_rows(q, logits.scalings, operands, per_query)
        k = operands.arranged(key, batch, reading.keys, key_heads, reading.depth)
        v = operands.arranged(value, batch, reading.keys, key_heads, columns)
        attend = functools.partial(
            dot_product_attention,
            scale=logits.scale,
            logits_soft_cap=logits.cap,
            sinks=None if sink is None else operands.arranged(sink, heads),
        )
        with precision():
            out = hiding.call(attend, operands, *(array.astype(dtype) for array in (q, k, v)))
        out = scale_rows(out, gains, operands, per_query)
        return axes.arrange(out, tuple(map(tuple, (*per_query, columns))), result.layout)

    shapes = ((*per_query, reading.depth), (batch, reading.keys, key_heads, reading.depth))
    sizes = [type_name(dtype, *map(axes.size_of, shape)) for shape in shapes]
    words = [f"{sizes[0]} by {sizes[1]}", *hiding.words]
    words += [word for word, option in (("soft cap", logits.cap), ("sinks", sink)) if option]
    return Match(result.value, inputs, compute, ", ".join(words))


def _after_softmax(reading: _Reading, logits: Logits) -> tuple[list[Step], bool]:
    """The scalings of whole rows of weights, and whether the hidden keys' weights are set to 0."""
    selects = [change for change in logits.changes if isinstance(change, Select)]
    hidden = [found for select in selects for found in conditions(select.term, select.wanted)]

    def is_the_mask(given: list[Condition]) -> bool:
        pairs = ((given, hidden), (hidden, given))
        return all(any(map(a.same, others)) for ours, others in pairs for a in ours)

    gains, is_zeroed = [], False
    for step in reading.after:
        if step.factor or (
            step.is_scaling and not axes.among(step.other.source.axes, reading.keys)
        ):
            gains += [] if step.factor == 1 else [step]
        elif (
            step.name == "mul"
            and _is_boolean(step.other)
            and is_the_mask(conditions(step.other, True))
        ):
            # A fill of -inf makes a row that sees no key NaN, and a product leaves it so.
            is_zeroed |= any(select.amount != -math.inf for select in selects)
        elif (
            step.is_select
            and step.other.number == 0
            and is_the_mask(conditions(step.operands[0], step.index == 2))
        ):
            is_zeroed = True
        else:
            advice = "; if that is dropout, turn it off or give pk.dot_product_attention its rate"
            is_dropout = step.is_select or step.is_scaling
            raise Leave(f"the weights pass through {describe(step.node)}" + advice * is_dropout)
    guard = reading.softmax.guard
    if guard is not None and not (is_zeroed and is_the_mask(conditions(guard, True))):
        raise Leave("the softmax's sum has a mask that its logits and its weights do not")
    return gains, is_zeroed


def _is_boolean(term: Term) -> bool:
    return term.op == "convert_element_type" and term.operands()[0].dtype == bool


def _labels(reading: _Reading, logits: Logits) -> tuple[list[Axis], ...]:
    """Those of the batch, the key heads, the query heads of each, and the queries.

    Any such division gives the same result. This one moves the fewest bytes, and shows the bands.
    """
    key, value = reading.key.source, reading.value.source
    changing = [
        part.term
        for change in logits.changes
        for part in (
            conditions(change.term, change.wanted) if isinstance(change, Select) else [change]
        )
    ]
    masked = axes.flat(*(term.axes for term in changing))
    outer = axes.without(reading.weights.axes, reading.keys)
    shared = list(dict.fromkeys(axes.among(key.axes + value.axes, outer)))
    own = axes.without(outer, shared)

    def rank(labels: list[Axis]) -> tuple[Any, ...]:
        size = axes.size_of(labels)
        return bool(axes.among(labels, masked)), size if isinstance(size, int) else math.inf

    # A label along which the keys were repeated, or the sinks vary, is one of the heads.
    sinks = reading.softmax.sink.axes if reading.softmax.sink else []
    unrepeated = axes.without(own, reading.key.axes + sinks)
    queries = max((axes.among(g, unrepeated) for g in (*reading.query.layout, ())), key=rank)

    stored = key.axes
    first = min(map(stored.index, axes.among(stored, reading.keys)), default=0)
    batch = axes.among(stored[:first], shared)
    # Heads that are stored before the keys can count as batch, which spares moving a cache.
    is_decoding = at_most(axes.size_of(queries), _FEW_QUERIES) and not is_on_mesh(key.value)
    if len(batch) == len(shared) > 1 and not is_decoding:
        batch = batch[:-1]
    batch = axes.without(batch, sinks)
    return batch, axes.without(shared, batch), axes.without(own, queries), queries


ATTENTION = Pattern(
    "dot_product_attention", ("dot_general", "div", "mul"), _find, keeps_no_products=True
)
