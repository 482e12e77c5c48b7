"""Forms that pay only on the CPU. Any other platform lowers the equation that the code had."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

from portakern._rewrite.graph import Node
from portakern._rewrite.match import Operands

if TYPE_CHECKING:  # Importing jax.extend imports Pallas, which is slow.
    from jax.extend.core import Primitive


def only_on_the_cpu(form: Callable[..., Any], node: Node, operands: Operands) -> Any:
    """`form` takes the operands and the parameters of `node`, and gives what its primitive does."""
    arrays = [operands[value] for value in node.inputs]
    return _either(form, node.equation.primitive, tuple(node.params.items()), *arrays)


# Outside `jit`, the choice would follow the default device and not the arrays' own.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _either(
    form: Callable[..., Any],
    primitive: "Primitive",
    items: tuple[tuple[str, Any], ...],
    *arrays: jax.Array,
) -> Any:
    cpu, default = (functools.partial(each, **dict(items)) for each in (form, primitive.bind))
    return jax.lax.platform_dependent(*arrays, cpu=cpu, default=default)
