"""Lets a portable form suit its blocks and operands to the platform that it is lowered for."""

import dataclasses
from contextlib import AbstractContextManager
from typing import Any

import jax

# Part of JAX's cache keys, so a trace made for one class of platform never serves the other.
_for_accelerator = jax.make_user_context(False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSize:
    """A CPU wants blocks that stay in its caches; an accelerator, few steps that fill the chip."""

    cpu: int
    accelerator: int

    def __call__(self) -> int:
        return self.accelerator if _for_accelerator.value else self.cpu


def as_left_factor(array: jax.Array) -> jax.Array:
    """The same values, in a type that the platform's XLA can multiply in any layout."""
    if jax.__version_info__ >= (0, 12) or _for_accelerator.value or array.dtype != "bfloat16":
        return array
    # Where a CPU has bfloat16 products, an older XLA fails at run time on a transposed one.
    return jax.lax.optimization_barrier(array.astype("float32"))


def sized_for(platform: str) -> AbstractContextManager[Any]:
    return _for_accelerator(platform != "cpu")
