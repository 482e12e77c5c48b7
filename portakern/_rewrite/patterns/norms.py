"""RMS and layer norms, found from the square root in them."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from portakern._ops.norms import LAYER_NORM, RMS_NORM, layer_norm, rms_norm, with_traced_epsilon
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Mismatch
from portakern._rewrite.graph import Role, Value
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    at_most,
    check_private,
    float_type,
    type_name,
)
from portakern._rewrite.readers.logits import Step
from portakern._rewrite.readers.variance import Variance, variance_among, without_epsilon
from portakern._rewrite.terms import MOVES, Term, either_order, summands

_ARITHMETIC = ("add", "div", "integer_pow", "mul")
_MOST_USERS = 12
_FEW_VALUES = 1 << 13


@dataclasses.dataclass
class _Reading:
    """The product of `factors`, over `root`, plus `bias`.

    Attributes:
      mean: what is taken from the first factor, if the code does that apart.
    """

    root: Term
    factors: list[Term]
    bias: Term | None = None
    mean: Term | None = None
    flaw: str | None = None


def _find(root: Term) -> Match:
    if root.op == "pow" and root.operands()[1].number not in (0.5, -0.5):
        raise Mismatch
    # The longest run of its users that is a norm takes in the scale, the bias and the last cast.
    chain = [root.value, *_users(root.value, _ARITHMETIC)]
    readings = [(end, _as_product, chain[: i + 2]) for i, end in enumerate(chain[1:])]
    if len(chain[-1].users) == 2:
        ends = _users(chain[-1].users[0].outputs[0], ("add", "sub"))
        readings += [(end, _as_two_products, chain) for end in ends]
    reasons = []
    for end, read, values in reversed(readings):
        if end.node.name not in MOVES:  # type: ignore[union-attr]
            result = Term.of(end, root.constants)
            try:
                return _match(result, read(result, values))
            except Mismatch:
                continue
            except Leave as reason:
                reasons.append(reason)
    raise reasons[-1] if reasons else Mismatch


def _users(value: Value, names: Sequence[str]) -> Iterator[Value]:
    for _ in range(_MOST_USERS):
        user = value.only_user
        if user is None or user.name not in (*names, *MOVES, "convert_element_type"):
            return
        yield (value := user.outputs[0])


def _steps(result: Term, chain: Sequence[Value]) -> tuple[Term, list[Step]]:
    """The root, which is the first of `chain`, and the arithmetic from there to the result."""
    term, steps = result, []
    while term.core.value is not chain[0]:
        places = [i for i, value in enumerate(term.node.inputs) if value in chain]
        if term.op not in _ARITHMETIC or len(places) != 1:
            raise Mismatch
        steps.append(Step(term.core, term.operands(), places[0]))
        term = steps[-1].operands[places[0]]
    return term, steps[::-1]


def _as_product(result: Term, chain: Sequence[Value]) -> _Reading:
    root, steps = _steps(result, chain)
    is_inverse = root.op == "rsqrt" or (root.op == "pow" and root.operands()[1].number == -0.5)
    factors, bias, flaw = [], None, None
    for step in steps:
        name = step.name
        if bias is not None:
            raise Mismatch
        if not is_inverse and name == "add" and step.other.number is not None:
            flaw = "epsilon is added after the square root, and the op adds it before"
        elif not is_inverse and name == "integer_pow" and step.node.params["y"] == -1:
            is_inverse = True
        elif not is_inverse and name == "div" and step.index == 1:
            is_inverse = True
            factors.append(step.other)
        elif is_inverse and name == "mul":
            factors.append(step.other)
        elif is_inverse and name == "add":
            bias = step.other.source
        else:
            raise Mismatch
    if not is_inverse:
        raise Mismatch
    return _Reading(root, factors, bias, flaw=flaw)


def _as_two_products(result: Term, chain: Sequence[Value]) -> _Reading:
    """`x * inverse - mean * inverse + bias`, as Keras has it. `inverse` is the last of `chain`."""
    products, rest, end = [], [], Term.of(chain[-1], result.constants).core.value
    for part, sign in summands(result):
        found = [(a, b) for a, b in either_order(part, "mul") if a.core.value is end]
        products += [(*_without_sign(other, sign), inverse) for inverse, other in found]
        rest += [] if found else [(part.source, sign)]
    products.sort(key=lambda product: -product[1])
    if [sign for _, sign, _ in products] != [1, -1] or [sign for _, sign in rest] not in ([], [1]):
        raise Mismatch
    (x, _, inverse), (mean, _, again) = products
    reading = _as_product(inverse, chain)
    if reading.bias or not inverse.same(again):
        raise Mismatch
    bias = rest[0][0] if rest else None
    return dataclasses.replace(reading, factors=[x, *reading.factors], bias=bias, mean=mean)


def _without_sign(term: Term, sign: float) -> tuple[Term, float]:
    return (term.operands()[0], -sign) if term.op == "neg" else (term, sign)


def _match(result: Term, reading: _Reading) -> Match:
    under_root, epsilon = without_epsilon(reading.root.operands()[0])
    variance, before, after = variance_among(under_root, reading.factors, reading.mean)
    op = "layer_norm" if variance.is_centred else "rms_norm"
    try:
        return dataclasses.replace(
            _replacement(result, reading, epsilon, variance, before, after), op=op
        )
    except Leave as reason:
        reason.op = op
        raise


def _replacement(
    result: Term,
    reading: _Reading,
    epsilon: float | Term,
    variance: Variance,
    before: list[Term],
    after: list[Term],
) -> Match:
    bias = reading.bias
    if any(axes.without(term.axes, variance.over) for term in filter(None, (*after, bias))):
        raise Mismatch
    scales = [term for term in (*before, *after) if term.number != 1]
    outer = [term for term in scales if axes.without(term.axes, variance.over)]
    if bias is None and at_most(axes.size_of(result.axes), _FEW_VALUES):
        # Such as Gemma's `1 + weight`, which XLA can then fuse, where it would be one more step.
        outer = [t for t in scales if t in outer or t.value.role == Role.COMPUTED]
    scales = [term for term in scales if term not in outer]
    if outer and bias is not None:
        raise Mismatch
    if flaw := reading.flaw or variance.flaw:
        raise Leave(flaw)
    if not isinstance(epsilon, Term) and not 0 <= epsilon < math.inf:
        raise Leave(f"its epsilon is {epsilon:g}")
    x, over = _stored_last(variance.x, variance.over), variance.over
    rows = tuple(tuple(kept) for group in x.layout if (kept := axes.without(group, over)))
    dtype = float_type(x, result)
    wide = jnp.promote_types(dtype, jnp.float32)
    if outer and dtype == jnp.float16:  # The last factor may bring the rest back into range.
        dtype = wide
    weights = [*scales, *([] if bias is None else [bias])]
    inputs = [term.value for term in (x, *weights, *outer, epsilon) if isinstance(term, Term)]
    check_private(
        variance.sums, result.value, inputs, "the mean or the variance, or what they give,"
    )

    def compute(operands: Operands) -> Any:
        array = operands.arranged(x, *rows, over).astype(dtype)
        vectors = [operands.arranged(term, over) for term in scales]
        scale = functools.reduce(lambda a, b: a.astype(wide) * b, vectors) if vectors else None
        shift = None if bias is None else operands.arranged(bias, over)
        given = {"scale": scale, "bias": shift} if variance.is_centred else {"scale": scale}
        if isinstance(epsilon, Term):
            norm = LAYER_NORM if variance.is_centred else RMS_NORM
            y = with_traced_epsilon(norm, operands.arranged(epsilon), array, **given)
        else:
            y = (layer_norm if variance.is_centred else rms_norm)(array, **given, epsilon=epsilon)
        if shift is not None and not variance.is_centred:
            y += shift.reshape([1] * len(rows) + [-1])
        y = axes.arrange(y, (*rows, tuple(over)), result.layout)
        for term in outer:
            y *= operands.arranged(term, *result.layout, compact=True)
        return y

    detail = f"of {type_name(dtype, *map(axes.size_of, (*rows, over)))}"
    return Match(result.value, inputs, compute, detail)


def _stored_last(x: Term, over: Sequence[Axis]) -> Term:
    """`x` at a point where its rows are contiguous. XLA needs no transpose for the other axes."""
    wanted = axes.flat(over)
    for term in (x.source, x.narrow):
        if term.axes[-len(wanted) :] == wanted:
            return term
    raise Leave("it does not normalise over the last axis, which the op would have to move")


NORM = Pattern("rms_norm", ("rsqrt", "sqrt", "pow"), _find)
