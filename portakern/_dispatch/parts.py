"""Lets a composite op hand a part of its work to another op's kernel.

Where no kernel takes the part, these give None. The composite then computes it as it likes, which
may be in more bits than the other op's result has.
"""

from collections.abc import Collection
from typing import Any

import jax

from portakern._dispatch import inside, registry
from portakern._dispatch.op import Op, Site
from portakern._dispatch.primitives import call_p, forward_for
from portakern._dispatch.rules.computation import Backward, Decision


def by_kernel(op: Op, /, **arguments: Any) -> jax.Array | None:
    """The result of an op that has only one."""
    if (site := inside.site.get()) is None:
        return None
    forward, args = forward_for(op, None, None, arguments)
    if not _is_handed_over(forward.decide(site, args), site):
        return None
    return call_p.bind(*args, computation=forward)[0]


def gradients_by_kernel(
    op: Op, cotangent: jax.Array, result: jax.Array, wanted: Collection[str], /, **arguments: Any
) -> dict[str, jax.Array] | None:
    """The gradients in the arguments named in `wanted`, for an op with no residuals."""
    if (site := inside.site.get()) is None or not wanted:
        return None
    forward, args = forward_for(op, None, None, arguments)
    if not _is_handed_over(forward.decide_backward(site, args), site):
        return None
    places = forward.tree.unflatten(range(len(args)))
    backward = Backward(forward, tuple(places[name] for name in wanted), len(args), 1)
    gradients = call_p.bind(*args, result, cotangent, computation=backward)
    return dict(zip(wanted, gradients, strict=True))


def _is_handed_over(decision: Decision, site: Site) -> bool:
    if inside.explaining.get():
        return registry.names_on(site.platform, decision.op) != [registry.PORTABLE]
    return decision.choice.kernel is not None
