"""Reads a norm of any kind, from the square root in it."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from portakern._rewrite.axes import Mismatch
from portakern._rewrite.graph import Value
from portakern._rewrite.match import Leave, Match
from portakern._rewrite.readers.logits import Step
from portakern._rewrite.readers.variance import Variance, variance_among, without_epsilon
from portakern._rewrite.terms import MOVES, Term, either_order, summands

ROOTS = ("rsqrt", "sqrt", "pow")
_ARITHMETIC = ("add", "div", "integer_pow", "mul")
_MOST_USERS = 12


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


@dataclasses.dataclass(frozen=True)
class Norm:
    """`result` is the normalised `variance.x`, times the other factors, plus `bias`.

    Attributes:
      before, after: the other factors, by where they stand beside the normalised one.
      flaw: why no op computes it, if none does.
    """

    result: Term
    variance: Variance
    epsilon: float | Term
    before: list[Term]
    after: list[Term]
    bias: Term | None
    flaw: str | None

    @property
    def scales(self) -> list[Term]:
        return [term for term in (*self.before, *self.after) if term.number != 1]


def longest_norm(replace: Callable[[Norm], Match], root: Term) -> Match:
    """What `replace` makes of the longest reading that it takes."""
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
                return replace(_norm(result, read(result, values)))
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


def _norm(result: Term, reading: _Reading) -> Norm:
    under_root, epsilon = without_epsilon(reading.root.operands()[0])
    variance, before, after = variance_among(under_root, reading.factors, reading.mean)
    flaw = reading.flaw or variance.flaw
    if not (flaw or isinstance(epsilon, Term) or 0 <= epsilon < math.inf):
        flaw = f"its epsilon is {epsilon:g}"
    return Norm(result, variance, epsilon, before, after, reading.bias, flaw)
