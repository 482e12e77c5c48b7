"""Cross-entropies that the op must not replace, so that the report can say what to change."""

from typing import Any

from portakern import _compat
from portakern._rewrite.axes import Mismatch
from portakern._rewrite.match import Leave
from portakern._rewrite.readers.logits import is_product, paths
from portakern._rewrite.readers.softmax import quotient
from portakern._rewrite.terms import Term, attempt

# What may stand between a softmax and its log: picking the label's entry, and a floor.
_BEFORE_THE_LOG = ("add", "clamp", "gather", "max", "min", "mul", "reduce_sum")
_MOST_STEPS = 5


def near_miss(log: Term) -> Exception:
    """What to raise for a `log` or a `custom_jvp` call that is no log-sum-exp."""
    node = log.value.node
    assert node is not None
    operands = [Term.of(value, log.constants) for value in node.inputs]
    if node.name == "log" and _is_from_softmax(operands[0]):
        return Leave("it takes the log of a softmax, which can underflow; use `log_softmax`")
    is_own = node.name == "custom_jvp_call" and log.value.inside is None
    has_log_sum = is_own and _primitives(node.equation) >= {"exp", "reduce_sum", "log"}
    if has_log_sum and any(map(_is_projected, operands)):
        return Leave("the log-softmax has a derivative of its own; use `jax.nn.log_softmax`")
    return Mismatch()


def _is_projected(logits: Term) -> bool:
    return any(paths(logits, is_product))


def _is_from_softmax(term: Term, depth: int = _MOST_STEPS) -> bool:
    sides = attempt(quotient, term)
    if sides and (sides[0].op, sides[1].op) == ("exp", "reduce_sum"):
        return _is_projected(sides[0].operands()[0])
    if not depth or term.op not in _BEFORE_THE_LOG:
        return False
    return any(_is_from_softmax(Term.of(v, term.constants), depth - 1) for v in term.node.inputs)


def _primitives(equation: Any) -> set[str]:
    inner = (e for body in _compat.jaxprs_in_params(equation.params) for e in body.eqns)
    return {equation.primitive.name}.union(*map(_primitives, inner))
