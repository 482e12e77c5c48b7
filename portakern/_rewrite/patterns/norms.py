"""RMS and layer norms."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from portakern._ops.norms import LAYER_NORM, RMS_NORM, layer_norm, rms_norm, with_traced_epsilon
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
    float_type,
    type_name,
)
from portakern._rewrite.readers.norms import ROOTS, Norm, longest_norm
from portakern._rewrite.terms import Term

_FEW_VALUES = 1 << 13


def _match(norm: Norm) -> Match:
    op = "layer_norm" if norm.variance.is_centred else "rms_norm"
    try:
        return dataclasses.replace(_replacement(norm), op=op)
    except Leave as reason:
        reason.op = op
        raise


def _replacement(norm: Norm) -> Match:
    result, variance, epsilon, bias = norm.result, norm.variance, norm.epsilon, norm.bias
    if any(axes.without(term.axes, variance.over) for term in filter(None, (*norm.after, bias))):
        raise Mismatch
    scales = norm.scales
    outer = [term for term in scales if axes.without(term.axes, variance.over)]
    if bias is None and at_most(axes.size_of(result.axes), _FEW_VALUES):
        # Such as Gemma's `1 + weight`, which XLA can then fuse, where it would be one more step.
        outer = [t for t in scales if t in outer or t.value.role == Role.COMPUTED]
    scales = [term for term in scales if term not in outer]
    if outer and bias is not None:
        raise Mismatch
    if norm.flaw:
        raise Leave(norm.flaw)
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


NORM = Pattern("rms_norm", ROOTS, functools.partial(longest_norm, _match))
