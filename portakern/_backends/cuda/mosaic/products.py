"""A warpgroup's products on the tensor cores: `wgmma` on Hopper, and `mma` on every other chip.

A left factor has `ROWS` rows. A right one is a block of shared memory.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.cuda.mosaic import inline, vectors
from portakern._backends.cuda.tiling import ROWS

Factors = Callable[[Any], tuple[Any, Any]]  # two blocks, from what a step has fetched


def transposed(ref: Any) -> Any:
    return ref.transpose((1, 0))


class Wgmma:
    """It reads shared memory itself, and runs while the warpgroup goes on."""

    def row_products(self, left: Any, right: Any) -> jax.Array:
        """`left @ right.T`, for two blocks."""

        def multiply(total: Any) -> jax.Array:
            plgpu.wgmma(total, left, transposed(right))
            return total[...]

        return pl.run_scoped(multiply, plgpu.ACC((ROWS, right.shape[0]), jnp.float32))

    def add_product(self, total: jax.Array, left: jax.Array, right: Any) -> jax.Array:
        """`total + left @ right`, with `left` in registers. It is rounded to the block's dtype."""
        narrow = left.astype(right.dtype)
        return pl.run_state(lambda ref: plgpu.wgmma(ref, narrow, right))(plgpu.ACC.init(total))

    def lag(self, steps: Any) -> int:
        """How many steps `summed` holds a block after its own, so that two products overlap."""
        return 0 if isinstance(steps, int) and steps == 1 else 1

    def summed(self, loop: Any, factors: Factors, width: int, lag: int) -> jax.Array:
        """The sum of the products of a pipeline's steps."""

        def accumulate(total: Any) -> jax.Array:
            def step(_: Any, fetched: Any, carry: Any) -> Any:
                plgpu.wgmma(total, *factors(fetched))
                plgpu.wgmma_wait(lag)
                return carry

            loop(step, ())
            return total[...]

        return pl.run_scoped(accumulate, plgpu.ACC((ROWS, width), jnp.float32))


class Mma:
    """It takes both factors from registers. Its methods mean what `Wgmma`'s do."""

    def row_products(self, left: Any, right: Any) -> jax.Array:
        return _added(vectors.zeros(right.shape[0]), _left(left), transposed(right))

    def add_product(self, total: jax.Array, left: jax.Array, right: Any) -> jax.Array:
        return _added(total, inline.as_left_factor(left.astype(right.dtype)), right)

    def lag(self, steps: Any) -> int:
        return 0

    def summed(self, loop: Any, factors: Factors, width: int, lag: int) -> jax.Array:
        def step(_: Any, fetched: Any, total: jax.Array) -> jax.Array:
            left, right = factors(fetched)
            return _added(total, _left(left), right)

        return loop(step, vectors.zeros(width))


def _left(block: Any) -> jax.Array:
    return plgpu.load(block, layout=plgpu.Layout.MMA_LHS(block.dtype))


def _added(total: jax.Array, left: jax.Array, right: Any) -> jax.Array:
    return plgpu.mma(total, left, plgpu.load(right, layout=plgpu.Layout.MMA_RHS(left.dtype)))
