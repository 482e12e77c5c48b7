"""Two products, with a softmax between them over the axis that the second one contracts."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops import compute_formats
from portakern._ops.random_bits import is_shared
from portakern._rewrite import axes, formats
from portakern._rewrite.attention_call import Call, Labels
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Role
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    at_most,
    check_private,
    float_type,
    is_on_mesh,
    precision_of,
    type_name,
)
from portakern._rewrite.readers.dropout import multiplier, random_bits
from portakern._rewrite.readers.expressions import PRIMITIVES, Expression, Reader
from portakern._rewrite.readers.logits import (
    Logits,
    Step,
    in_the_way,
    is_product,
    paths,
    scale_rows,
)
from portakern._rewrite.readers.masking import Masking
from portakern._rewrite.readers.masks import conditions, is_indicator
from portakern._rewrite.readers.softmax import Softmax, quotient
from portakern._rewrite.terms import Term, attempt

_AFTER_SOFTMAX = ("custom_jvp_call", "custom_vjp_call", "div", "mul", "select_n", "stop_gradient")
_FEW_QUERIES = 32
# Fewer queries and keys leave most of a vector empty. A call of few rows takes no time either way.
_SHORTEST, _MANY_ROWS = 8, 256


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
    for start, steps in paths(weights, lambda term: bool(read(term, keys)), _AFTER_SOFTMAX, 6):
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


def _match(result: Term, reading: _Reading) -> Match:
    if reading.softmax.flaw:
        raise Leave(reading.softmax.flaw)
    for step in reading.before:
        if step.name not in PRIMITIVES:
            raise in_the_way(step)
    labels = _labels(reading)
    _check_is_faster(labels)
    query, key, value = (term.source for term in (reading.query, reading.key, reading.value))
    dtype = float_type(query, key, value, reading.mixed)
    wide = jnp.promote_types(dtype, jnp.float32)

    score = Expression(reading.scores.core.dtype)
    read, logits = _reader(labels).assuming((reading.scores.core, score)), reading.softmax.logits
    is_guarded = reading.softmax.guard is not None
    masking = Masking.read(
        logits, reading.before, read, labels.queries, labels.keys, any_fill=is_guarded
    )
    gains, factors, zeroings = _after_softmax(reading, masking)
    products = reading.scores.node, reading.mixed.node
    choice = formats.choose(
        compute_formats.ATTENTION, labels.lengths, query.value, [key.value, value.value], products
    )
    call = Call(
        labels,
        query,
        key,
        value,
        reading.softmax.sink,
        dtype,
        precision_of(*products),
        choice.format,
        read,
        score,
        read(logits),
        masking,
        options=_options(reading, masking, labels, read, score, dtype),
        is_coarse=any(t.dtype.itemsize == 2 for t in (logits, *(s.result for s in reading.before))),
        dropout=multiplier(factors, read, wide) if factors else None,
        every_factor=multiplier(factors + zeroings, read, wide) if factors + zeroings else None,
        zeroing=_zeroing(reading, masking, zeroings),
    )
    inputs = [*call.inputs, *(step.other.source.value for step in gains)]
    # The op may have no use for an array that stands between the product and the softmax.
    read_values = [value for array in call.logit.arrays for value in array.values]
    starts = [reading.scores.core.value]
    check_private(starts, result.value, [*inputs, *read_values], "the logits or weights")

    def compute(operands: Operands) -> Any:
        out = scale_rows(call(operands), gains, operands, labels.rows)
        return axes.arrange(out, tuple(map(tuple, (*labels.rows, labels.columns))), result.layout)

    shapes = (labels.rows, (labels.batch, labels.keys, labels.key_heads))
    sizes = [type_name(dtype, *map(axes.size_of, (*shape, labels.depth))) for shape in shapes]
    detail = choice.after(", ".join([" by ".join(sizes), *call.words]))
    return Match(result.value, inputs, compute, detail)


def _check_is_faster(labels: Labels) -> None:
    is_short = all(at_most(length, _SHORTEST - 1) for length in labels.lengths)
    is_many = at_most(_MANY_ROWS, axes.size_of(axes.flat(*labels.rows)))
    if is_short and is_many and jax.default_backend() == "cpu":
        raise Leave(f"on the CPU, XLA is faster for many sequences of under {_SHORTEST} tokens")


def _reader(labels: Labels) -> Reader:
    """Takes in the code of all that would otherwise be an array of queries by keys."""

    def is_wide(term: Term) -> bool:
        sides = (labels.queries, labels.keys)
        return all(axes.among(side, term.axes) for side in sides if side)

    def bits(term: Term) -> Expression | None:
        is_array = is_shared(labels.size([term]), [*map(axes.size_of, labels.logits)])
        return None if is_array else random_bits(term, labels.keys)

    return Reader(is_wide, special=bits)


def _options(
    reading: _Reading, masking: Masking, labels: Labels, read: Reader, score: Expression, dtype: Any
) -> Logits | None:
    """What happens to the logits that are seen, if that is only a scale, a cap and biases."""
    steps = []
    for step in reading.before:
        others = (term for i, term in enumerate(step.operands) if i != step.index)
        if any(score in read(term).leaves for term in others):
            return None
        if not any(
            m.step is step and (step.is_select or m.term is step.other) for m in masking.masks
        ):
            steps.append(step)
    try:
        logits = Logits.after(steps)
    except Leave:
        return None
    # These are done to the queries, which must have the range and the precision for it.
    for step in logits.scalings:
        is_narrower = jnp.promote_types(dtype, step.result.dtype) != dtype or dtype == jnp.float16
        if is_narrower or axes.among(step.other.source.axes, labels.keys):
            return None
    is_plain = not logits.capped and math.isfinite(logits.scale)
    biases = [bias.term for bias in logits.biases]
    return logits if is_plain and labels.is_for_options(biases, read) else None


def _after_softmax(reading: _Reading, masking: Masking) -> tuple[list[Step], ...]:
    """The steps that scale whole rows, the others, and those that only zero the hidden keys."""
    gains: list[Step] = []
    factors: list[Step] = []
    zeroings: list[Step] = []
    for step in reading.after:
        if step.factor or (
            step.is_scaling and not axes.among(step.other.source.axes, reading.keys)
        ):
            gains += [] if step.factor == 1 else [step]
            continue
        kept = None
        if step.name == "mul" and is_indicator(step.other):
            kept = conditions(step.other, True)
        elif step.is_select and step.other.number == 0:
            kept = conditions(step.operands[0], step.index == 2)
        (zeroings if kept is not None and masking.is_the_mask(kept) else factors).append(step)
    # Beside dropout, a constant gain costs no pass of its own.
    constant = [step for step in gains if factors and step.factor]
    return [step for step in gains if step not in constant], constant + factors, zeroings


def _zeroing(reading: _Reading, masking: Masking, zeroings: Sequence[Step]) -> str | None:
    if (guard := reading.softmax.guard) is not None:
        if not (zeroings and masking.is_the_mask(conditions(guard, True))):
            raise Leave("the softmax's sum has a mask that its logits and its weights do not")
        return "sum"
    if not zeroings:
        return None
    return "select" if any(step.is_select for step in zeroings) else "product"


def _labels(reading: _Reading) -> Labels:
    """Any division of them gives the same result. This moves the fewest bytes, and shows bands."""
    key, value = reading.key.source, reading.value.source
    masks = [conditions(s.operands[0], s.index == 2) for s in reading.before if s.is_select]
    changing = [condition.term for found in masks for condition in found]
    changing += [step.other.source for step in reading.before if step.name in ("add", "sub")]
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
    heads = axes.without(shared, batch), axes.without(own, queries)
    columns = axes.without(reading.value.axes, reading.weights.axes)
    return Labels(batch, *heads, queries, reading.keys, reading.depth, columns)


ATTENTION = Pattern(
    "dot_product_attention", ("dot_general", "div", "mul"), _find, keeps_no_products=True
)
