"""Gated linear recurrences, as a loop, as an associative scan, or as sums of logarithms."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from portakern._ops.scans.linear import linear_scan
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.graph import Node, Value, bind, differentiated_as, opened
from portakern._rewrite.match import Match, Operands, Pattern, at_most, float_type, type_name
from portakern._rewrite.readers import associative, recurrence
from portakern._rewrite.readers.associative import Time
from portakern._rewrite.readers.expressions import Array
from portakern._rewrite.readers.loops import Loop
from portakern._rewrite.readers.recurrence import Recurrence
from portakern._rewrite.terms import Term, attempt, either_order

_FEW_VALUES, _FEW_LANES = 1 << 12, 7


def _find(term: Term) -> Match:
    name = term.value.node and term.value.node.name
    if name == "scan":
        return _in_a_loop(Loop(term.node, term.constants), term)
    if name == "exp":
        return _in_logarithms(term)
    if any(
        u.name == "pad" and any(c[2] for c in u.params["padding_config"]) for u in term.value.users
    ):
        raise Mismatch  # It is an inner level of the scan.
    found = recurrence.of_associative_scan(term)
    layout, dtype = _layout(term.axes, found.tokens.time), _float_type(found, term)

    def compute(operands: Operands) -> jax.Array:
        every, _ = _run(found, layout, dtype, operands, {})
        return axes.arrange(every, layout, term.layout)

    return Match(term.value, _inputs(found, 1), compute, _detail(dtype, layout))


def _in_a_loop(loop: Loop, term: Term) -> Match:
    new, (time,) = Term.of(loop.new, term.constants), axes.fresh([loop.node.params["length"]])
    found, size = recurrence.of_loop(loop, new, time), math.prod(loop.new.shape)
    # The op stores every h, which must be no more than the loop reads or writes anyway.
    streams = (*loop.outputs, *loop.slices)
    if not loop.outputs or not any(at_most(size // math.prod(v.shape), 1) for v in streams):
        raise Mismatch
    # XLA's loop is faster for a state that fills no vector, and for a decay that is one number.
    decays = (array.term for array in found.decay.arrays if array.term)
    if at_most(size, _FEW_LANES) or all(term.number is not None for term in decays):
        raise Mismatch
    # The arrays were most likely transposed for the loop, and the op takes them as they were.
    labels = axes.flat(time, new.axes)
    orders = (each.axes for each in found.terms if set(each.axes) == set(labels))
    layout, dtype = _layout(next(orders, labels), time), _float_type(found, new)

    def compute(operands: Operands) -> Any:
        known: dict[Value, Any] = {}
        every, last = _run(found, layout, dtype, operands, known)
        every = axes.arrange(every, layout, (time, *new.layout)).astype(new.dtype)
        first = jnp.asarray(operands[loop.initial])[None]
        before = [every[1:], first] if found.tokens.reverse else [first, every[:-1]]
        known |= {loop.new: every, loop.carry: jnp.concatenate(before)}
        last = axes.arrange(last, (layout[0], *layout[2:]), new.layout)
        return loop.results(last, operands, known)

    inputs = [*_inputs(found, size), *loop.inputs(loop.outputs, (loop.new, loop.carry), size)]
    match = Match(term.value, [*inputs, loop.initial], compute, _detail(dtype, layout))
    return match if _gains_forward(found, loop, layout) else _for_the_gradient(match, loop.node)


def _gains_forward(found: Recurrence, loop: Loop, layout: Layout) -> bool:
    """On the CPU, XLA's loop makes one pass, while the op needs its decay and its input stored."""
    arrays = [each for each in (found.decay, found.x) if isinstance(each, Array)]
    terms = [each.term for each in arrays if each.term and each.term.value not in loop.moving]
    are_stored = sum(set(term.axes) == set(axes.flat(*layout)) for term in terms) == 2
    saves_transposes = bool(layout[0])
    return are_stored or saves_transposes or any(n.name == "dot_general" for n in loop.graph.nodes)


def _for_the_gradient(match: Match, loop: Node) -> Match:
    """The match, but the CPU keeps the loop unless it is differentiated."""
    inputs = list(dict.fromkeys((*loop.inputs, *match.inputs)))

    def by_the_op(*arrays: jax.Array) -> list[jax.Array]:
        results = match.compute(Operands(dict(zip(inputs, arrays, strict=True))))
        return [x.astype(value.dtype) for x, value in zip(results, loop.outputs, strict=True)]

    def as_written(*arrays: jax.Array) -> list[jax.Array]:
        return list(bind(loop, [arrays[inputs.index(value)] for value in loop.inputs]))

    def forward(*arrays: jax.Array) -> list[jax.Array]:
        return jax.lax.platform_dependent(*arrays, cpu=as_written, default=by_the_op)

    def compute(operands: Operands) -> list[jax.Array]:
        return differentiated_as(forward, by_the_op)(*(operands[value] for value in inputs))

    detail = f"{match.detail}; on the CPU, only under a gradient"
    return Match(match.result, inputs, compute, detail)


def _layout(labels: Sequence[Axis], time: Time) -> Layout:
    """[B, T, ...], with the labels in their order."""
    if at_most(axes.size_of(labels), _FEW_VALUES):
        raise Mismatch
    batch = tuple(labels[: labels.index(axes.flat(time)[0])])
    return batch, time, *((axis,) for axis in axes.without(labels, (*batch, *time)))


def _float_type(found: Recurrence, h: Term) -> Any:
    """Arithmetic that the code did not do in that order is done in float32 or wider."""
    dtype = float_type(h, *(term for term in found.terms if term.dtype != bool))
    return jnp.promote_types(dtype, "float32") if found.decay.inputs or found.x.inputs else dtype


def _inputs(found: Recurrence, size: Any) -> list[Value]:
    return found.tokens.inputs([*found.terms, *filter(None, [found.state])], size)


def _detail(dtype: Any, layout: Layout) -> str:
    return f"of {type_name(dtype, *map(axes.size_of, layout))}"


def _run(
    found: Recurrence, layout: Layout, dtype: Any, operands: Operands, known: dict[Value, Any]
) -> tuple[jax.Array, jax.Array]:
    read = found.tokens.reader(operands, known)

    def load(term: Term, target: Layout) -> jax.Array:
        array = read(term, *target)
        return array if array.dtype == bool else array.astype(dtype)

    decay, x = (
        each.evaluate({array: load(array.term, layout) for array in each.arrays if array.term})
        for each in (found.decay, found.x)
    )
    state = found.state and operands.arranged(found.state, layout[0], *layout[2:])
    x = jnp.broadcast_to(x, list(map(axes.size_of, layout)))
    if state is None:
        # The code never reads the first decay, which may be infinite or NaN.
        tokens = jax.lax.broadcasted_iota("int32", (1, x.shape[1], *[1] * (x.ndim - 2)), 1)
        decay = jnp.where(tokens == (x.shape[1] - 1 if found.tokens.reverse else 0), 0, decay)
    return linear_scan(decay, x, state=state, reverse=found.tokens.reverse)


def _in_logarithms(term: Term) -> Match:
    """`exp(A + cumlogsumexp(log_x - A))`, where `A` is the running sum of the decay's logarithm."""
    (logs,) = term.operands()
    cut = logs.node if logs.op == "slice" and logs.core.value is logs.value else None
    whole = Term.of(cut.inputs[0] if cut else logs.value, term.constants)
    for running, total in either_order(whole, "add"):
        if found := attempt(_cumlogsumexp, total):
            time, (log_x, again) = found[0], found[1].operands("sub")
            if again.same(running):
                break
    else:
        raise Mismatch
    log_decay, padding = _summed(running, time)
    layout, dtype = _layout(whole.axes, time), float_type(term, log_x, log_decay)
    wide = jnp.promote_types(dtype, "float32")

    def compute(operands: Operands) -> jax.Array:
        decay = jnp.pad(jnp.exp(operands[log_decay.value].astype(wide)), padding)
        x = jnp.exp(operands.arranged(log_x, *layout).astype(wide))
        every, _ = linear_scan(axes.arrange(decay, log_decay.layout, layout), x)
        every = axes.arrange(every, layout, whole.layout)
        return bind(cut, [every])[0] if cut else every

    return Match(term.value, [log_decay.value, log_x.value], compute, _detail(dtype, layout))


def _cumlogsumexp(term: Term) -> tuple[Time, Term]:
    if term.op == "cumlogsumexp" and not term.node.params["reverse"]:
        return term.core.layout[term.node.params["axis"]], term.operands()[0]
    return associative.cumulative(term, _logaddexp)


def _logaddexp(term: Term) -> list[tuple[Term, Term]]:
    call = term.source
    node = call.value.node
    if not (node and call.value.inside):
        return []
    if opened(node.params["call_jaxpr"]).debug_info.func_name != "logaddexp":
        return []
    first, second = map(call.beside, node.inputs)
    return [(first, second), (second, first)]


def _summed(term: Term, time: Time) -> tuple[Term, list[tuple[int, int]]]:
    """What `term` is the running sum of, and the zeros that are put before that sum."""
    layout = term.core.layout
    is_time = [axes.flat(group) == axes.flat(time) for group in layout]
    value, is_padded = term.core.value, term.op in ("pad", "concatenate")
    if is_padded:
        node = term.node
        value, zeros = node.inputs if node.name == "pad" else (node.inputs[-1], node.inputs[0])
        config = [(int(each), 0, 0) for each in is_time]
        shape = tuple(
            size - each for size, each in zip(term.core.value.shape, is_time, strict=True)
        )
        if len(node.inputs) != 2 or term.constants.number(zeros) != 0 or value.shape != shape:
            raise Mismatch
        if list(map(tuple, node.params.get("padding_config", config))) != config:
            raise Mismatch
    sums = value.node
    if (
        not sums
        or sums.name != "cumsum"
        or sums.params["reverse"]
        or not is_time[sums.params["axis"]]
    ):
        raise Mismatch
    return term.with_(sums.inputs[0], layout), [(int(is_padded and each), 0) for each in is_time]


LINEAR_SCAN = Pattern("linear_scan", ("add", "exp", "rev", "scan"), _find)
