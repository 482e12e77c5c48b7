"""Norms that have a mean for each channel, or group of them: group, instance and batch norm."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from portakern._ops.group_norm import batch_norm, group_norm
from portakern._rewrite import axes
from portakern._rewrite.axes import Axis, Layout, Mismatch
from portakern._rewrite.graph import Value
from portakern._rewrite.match import (
    Leave,
    Match,
    Operands,
    Pattern,
    check_private,
    float_type,
    type_name,
)
from portakern._rewrite.readers.norms import ROOTS, Norm, longest_norm
from portakern._rewrite.terms import Term, either_order


@dataclasses.dataclass(frozen=True)
class _Reading:
    """The labels of `x`. The channels are the `groups`, and those `within` each."""

    norm: Norm
    x: Term
    epsilon: float
    batch: list[Axis]
    space: Layout
    groups: list[Axis]
    within: list[Axis]

    @property
    def channels(self) -> tuple[Axis, ...]:
        return (*self.groups, *self.within)

    @property
    def inputs(self) -> list[Value]:
        return [term.value for term in (self.x, *self.norm.scales, self.norm.bias) if term]

    def weights(self, operands: Operands) -> tuple[jax.Array | None, jax.Array | None]:
        """The scale and the bias."""
        wide = jnp.promote_types(self.x.dtype, jnp.float32)
        vectors = [operands.arranged(term, self.channels) for term in self.norm.scales]
        scale = functools.reduce(lambda a, b: a.astype(wide) * b, vectors) if vectors else None
        return scale, operands.arranged(self.norm.bias, self.channels) if self.norm.bias else None


def _match(norm: Norm) -> Match:
    variance, epsilon = norm.variance, norm.epsilon
    x = variance.x.source if set(variance.x.source.axes) == set(variance.x.axes) else variance.x
    if not variance.is_centred or set(x.axes) != set(norm.result.axes):
        raise Mismatch
    # Transposing would cost more than the op gains. With channels first, a group is one row of
    # `layer_norm`, whose pattern comes next.
    channels, weights = axes.flat(x.layout[-1]), [*norm.scales, *filter(None, [norm.bias])]
    groups, within = axes.without(channels, variance.over), axes.among(channels, variance.over)
    spatial = axes.without(variance.over, channels)
    batch = axes.without(x.axes, [*spatial, *channels])
    space = tuple(tuple(part) for group in x.layout if (part := axes.among(group, spatial)))
    if not (groups and space) or [*batch, *axes.flat(*space), *groups, *within] != x.axes:
        raise Mismatch
    if any(axes.without(weight.axes, channels) for weight in weights):
        raise Mismatch
    if norm.flaw or isinstance(epsilon, Term):
        raise Leave(norm.flaw or "its epsilon is an array, and the op takes a number")
    float_type(x, norm.result, *weights)
    reading = _Reading(norm, x, epsilon, batch, space, groups, within)
    if not reading.batch and len(channels) == 1 and axes.among(x.layout[0], spatial):
        return _batch_norm(reading)
    return _group_norm(reading)


def _group_norm(reading: _Reading) -> Match:
    result, layout = reading.norm.result, (tuple(reading.batch), *reading.space, reading.channels)
    dtype, groups = float_type(reading.x, result), axes.size_of(reading.groups)
    if not isinstance(groups, int):
        raise Mismatch
    what = "the mean or the variance, or what they give,"
    check_private(reading.norm.variance.sums, result.value, reading.inputs, what)

    def compute(operands: Operands) -> jax.Array:
        x = operands.arranged(reading.x, *layout).astype(dtype)
        y = group_norm(x, groups, *reading.weights(operands), epsilon=reading.epsilon)
        return axes.arrange(y, layout, result.layout)

    detail = f"of {type_name(dtype, *map(axes.size_of, layout))} in {groups} groups"
    return Match(result.value, reading.inputs, compute, detail)


def _batch_norm(reading: _Reading) -> Match:
    """It also gives the code's sums, from which the running averages are taken."""
    variance, normalised = reading.norm.variance, reading.norm.result
    layout, count = (*reading.space, reading.channels), axes.size_of(variance.over)
    dtype, (activation, result) = float_type(reading.x, normalised), _activated(normalised)
    # The op would gather a sharded batch.
    if any(entry is not None for entry in reading.x.value.aval.sharding.spec):
        raise Leave("it is a batch norm of a sharded array, whose statistics XLA sums in place")
    _check_deferrable(variance.sums, result, reading.inputs)

    def compute(operands: Operands) -> list[jax.Array]:
        x = operands.arranged(reading.x, *layout).astype(dtype)
        y, (mean, spread) = batch_norm(
            x, *reading.weights(operands), epsilon=reading.epsilon, activation=activation
        )
        squares = spread + jnp.square(mean) if variance.is_about_zero else spread
        means = [squares if value is variance.squares else mean for value in variance.sums]
        sums = [(m * count).reshape(v.shape) for m, v in zip(means, variance.sums, strict=True)]
        return [axes.arrange(y, layout, normalised.layout), *sums]

    detail = f"of {type_name(dtype, *map(axes.size_of, layout))}"
    detail += f", then {activation}" if activation else ""
    return Match(result, reading.inputs, compute, detail, "batch_norm", variance.sums)


def _activated(normalised: Term) -> tuple[str | None, Value]:
    """`jax.nn.relu` or `jax.nn.relu6`, if nothing else reads the norm, and the last value."""
    user = normalised.value.only_user
    # Only those have the op's derivative at 0 and 6; a bare `maximum` has another.
    if user is None or user.outputs[0].inside is None:
        return None, normalised.value
    name, term = "relu", normalised.with_(user.outputs[0], normalised.layout)
    if len(user.inputs) != 1 or term.value.shape != normalised.value.shape:
        return None, normalised.value
    for inner, ceiling in either_order(term, "min"):
        if ceiling.number == 6:
            name, term = "relu6", inner
    pairs = either_order(term, "max")
    is_relu = any(floor.number == 0 and y.same(normalised) for y, floor in pairs)
    return (name, user.outputs[0]) if is_relu else (None, normalised.value)


def _check_deferrable(sums: Sequence[Value], result: Value, inputs: Sequence[Value]) -> None:
    """Whatever reads the sums before the result must be able to wait for the op."""
    assert result.node is not None
    waiting, seen = list(sums), {result}
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        earlier = [user for user in value.users if user.position < result.node.position]
        if value in inputs or any(user.equation.effects for user in earlier):
            raise Leave("its statistics also feed its weights, or something that has an effect")
        waiting += [output for user in earlier for output in user.outputs]


GROUP_NORM = Pattern("group_norm", ROOTS, functools.partial(longest_norm, _match))
