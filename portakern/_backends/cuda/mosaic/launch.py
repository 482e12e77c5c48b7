"""What the programs share: the grid, the TMA pipeline, and products on the tensor cores.

A thread block has one warpgroup that fetches its own operands, which lets several blocks share a
multiprocessor and suits work that memory limits. Or it has two that compute and a third that
fetches for both, which suits work that the tensor cores limit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.cuda.hopper import ROWS

MATRIX = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
_FETCHER_REGISTERS = 24  # the fewest allowed, which leaves 240 for each of the others


def launch(
    name: str,
    body: Callable[..., None],
    operands: Any,
    results: Any,
    *,
    grid: Sequence[int],
    warpgroups: int,
    scratch: Sequence[Any] = (),
) -> Any:
    """Runs `body(position, operands, results, *scratch)`. The grid's last axis varies fastest."""
    inputs, input_tree = jax.tree.flatten(operands)
    outputs, output_tree = jax.tree.flatten(results)

    def entry(*refs: Any) -> None:
        # One axis, because CUDA's other two stop at 65,535.
        index, position = lax.axis_index("block"), []
        for size in reversed(grid):
            position.append(lax.rem(index, size))
            index = lax.div(index, size)
        end = len(inputs) + len(outputs)
        body(
            position[::-1],
            jax.tree.unflatten(input_tree, refs[: len(inputs)]),
            jax.tree.unflatten(output_tree, refs[len(inputs) : end]),
            *refs[end:],
        )

    threads: Any = {"num_threads": warpgroups + 1, "thread_name": "wg"} if warpgroups > 1 else {}
    with jax.enable_x64(False):
        return jax.tree.unflatten(
            output_tree,
            plgpu.kernel(
                entry,
                out_type=tuple(outputs),
                scratch_types=tuple(scratch),
                grid=(math.prod(grid),),
                grid_names=("block",),
                kernel_name=f"portakern_{name}",
                compiler_params=plgpu.CompilerParams(
                    approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
                ),
                **threads,
            )(*inputs),
        )


def warpgroup(warpgroups: int) -> Any:
    return lax.axis_index("wg") if warpgroups > 1 else 0


def stream(
    compute: Callable[[Callable[..., Any]], None],
    sources: dict[str, tuple[Any, tuple[Any, ...], Callable[..., Any]]],
    *,
    steps: tuple[Any, ...],
    stages: int,
    warpgroups: int,
    delay_release: int = 0,
) -> None:
    """Pipelines blocks of `sources`, each an array, a block's shape and a block's index.

    Each computing warpgroup runs `compute(loop)`, which must call `loop(step, carry)` once. That
    folds `step(indices, blocks, carry)` over the grid `steps`. With two warpgroups, the grid must
    not be empty.
    """
    refs = [ref for ref, _, _ in sources.values()]
    specs = [
        plgpu.BlockSpec(shape, index, delay_release=delay_release)
        for _, shape, index in sources.values()
    ]
    common: Any = {"grid": steps, "in_specs": specs, "max_concurrent_steps": stages}
    given: list[Callable[..., Any]] = []

    def body(indices: Any, *rest: Any) -> Any:
        return given[0](indices, dict(zip(sources, rest[:-1], strict=True)), rest[-1])

    def context(run: Any) -> None:
        def loop(step: Callable[..., Any], carry: Any) -> Any:
            given.append(step)
            return run(carry)

        compute(loop)

    if warpgroups == 1:
        context(lambda carry: plgpu.emit_pipeline(body, init_carry=carry, **common)(*refs))
    else:
        plgpu.emit_pipeline_warp_specialized(
            body,
            compute_context=context,
            num_compute_wgs=warpgroups,
            wg_axis="wg",
            memory_registers=_FETCHER_REGISTERS,
            **common,
        )(*refs)


def release_loads() -> None:
    """A step that loads from its blocks into registers must call this, or TMA may overtake it."""
    plgpu.commit_smem()


def transposed(ref: Any) -> Any:
    return ref.transpose((1, 0))


def row_products(left: Any, right: Any) -> jax.Array:
    """`left @ right.T` for two blocks in shared memory."""

    def multiply(total: Any) -> jax.Array:
        plgpu.wgmma(total, left, transposed(right))
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, right.shape[0]), jnp.float32))


def add_product(total: jax.Array, left: jax.Array, right: Any) -> jax.Array:
    """`total + left @ right`, with `left` in registers."""
    return pl.run_state(lambda ref: plgpu.wgmma(ref, left, right))(plgpu.ACC.init(total))


def zeros(columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), MATRIX)


def indices(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def per_row(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=PER_ROW, optimized=False)


def per_column(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=PER_COLUMN, optimized=False)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int = 0) -> jax.Array:
    return lax.broadcast_in_dim(vector, shape, [axis])


def write(*copies: tuple[Any, Any]) -> None:
    """Copies what this warpgroup stored in shared memory out to global memory."""
    plgpu.commit_smem()
    for source, destination in copies:
        plgpu.copy_smem_to_gmem(source, destination)
    plgpu.wait_smem_to_gmem(0)


def padded(array: jax.Array, sizes: dict[int, int]) -> jax.Array:
    """Zeros extend each axis in `sizes` to that size."""
    widths = [(0, sizes.get(axis, size) - size) for axis, size in enumerate(array.shape)]
    return jnp.pad(array, widths) if any(after for _, after in widths) else array
