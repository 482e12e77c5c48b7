"""The Hadamard transform over blocks of the last axis."""

import functools
from typing import Any

import jax

from portakern._dispatch import dispatch, leading_axes
from portakern._ops import arguments as check
from portakern._ops.define import op
from portakern._ops.matmul import check_activations
from portakern._quant.hadamard import check_block_size, rotate
from portakern._quant.sharding import InUnits


def hadamard(x: Any, block_size: int, *, implementation: str | None = None) -> jax.Array:
    """Multiplies each block of the last axis by Sylvester's matrix over `sqrt(block_size)`.

    The transform is orthonormal, and is its own inverse.

    >>> pk.hadamard(jnp.ones(4), 4).tolist()
    [2.0, 0.0, 0.0, 0.0]

    Args:
      x: floats [..., K]. The result has its shape and dtype.
      block_size: a power of two from 2 to 512 that divides K.
      implementation: the kernel that must run, or None for the best one.
    """
    x = check.as_array("x", x)
    check_activations(x)
    block_size = check_block_size("block_size", block_size, x.shape[-1], "the last axis of x")
    return _checked(x, block_size, check.as_name("implementation", implementation))


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _checked(x: Any, block_size: int, implementation: str | None) -> jax.Array:
    return dispatch(HADAMARD, implementation, x=x, block_size=block_size)[0]


def _axes(x: Any, block_size: int) -> Any:
    axes = (*leading_axes(x.ndim - 1), InUnits("blocks", x.shape[-1] // block_size))
    return {"x": axes}, [axes]


def _portable(x: jax.Array, *, block_size: int) -> jax.Array:
    return rotate(x, block_size).astype(x.dtype)


HADAMARD = op(
    _portable,
    name="hadamard",
    axes=_axes,
    cases=f"{__name__}.cases:CASES",
    probes=f"{__name__}.probes:probes",
    interface=hadamard,
    result_types=lambda x, **_: [jax.ShapeDtypeStruct(x.shape, x.dtype)],
)
