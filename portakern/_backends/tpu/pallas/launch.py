"""Starts a kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from portakern._backends.tpu.chips import Chip
from portakern._backends.tpu.pallas.only_tpu import only_tpu

# An array, or the type of one, and how the grid walks over it.
Blocked = tuple[Any, pl.BlockSpec]


def nbytes(*arrays: Any) -> int:
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in jax.tree.leaves(arrays))


def launch(
    kernel: Callable[..., None],
    name: str,
    chip: Chip,
    *,
    grid: tuple[Any, ...],
    parallel: int,
    cost: pl.CostEstimate,
    inputs: dict[str, Any],
    outputs: dict[str, Blocked | list[Blocked] | None],
    scalars: Sequence[jax.Array] = (),
    scratch: dict[str, Any] | None = None,
    aliases: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Runs `kernel(*scalars, **inputs, **outputs, **scratch)`, and gives the outputs by name.

    An input is `Blocked`, a dict or a list of such, or None. The first `parallel` axes of the grid
    may be shared among cores. `aliases` maps an input to the output that takes over its memory.
    """
    scratch = scratch or {}
    (ins, outs), tree = _flatten(inputs, outputs, scratch)
    positions = tree.unflatten(range(tree.num_leaves))
    shared = {
        len(scalars) + positions[0][source]: positions[1][target] - len(ins)
        for source, target in (aliases or {}).items()
    }

    def body(*refs: Any) -> None:
        named_inputs, named_outputs, named_scratch = tree.unflatten(refs[len(scalars) :])
        kernel(*refs[: len(scalars)], **named_inputs, **named_outputs, **named_scratch)

    # Under `shard_map`, Pallas asks how each result varies. Dispatch hides that from a kernel.
    unvarying = jax.sharding.ManualAxisType()
    # Mosaic has no 64-bit types, which Python's numbers would otherwise become.
    with jax.enable_x64(False):
        call = pl.pallas_call(
            body,
            out_shape=[result.update(manual_axis_type=unvarying) for result, _ in outs],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=len(scalars),
                grid=grid,
                in_specs=[spec for _, spec in ins],
                out_specs=[spec for _, spec in outs],
                scratch_shapes=jax.tree.leaves(scratch),
            ),
            input_output_aliases=shared,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=[pltpu.PARALLEL] * parallel
                + [pltpu.ARBITRARY] * (len(grid) - parallel),
                vmem_limit_bytes=chip.vmem_limit,
            ),
            cost_estimate=cost,
            name=f"portakern_{name}",
        )
        results = only_tpu(call, *scalars, *(array for array, _ in ins))
    return jax.tree.unflatten(jax.tree.structure(outputs, _is_blocked), results)


def _is_blocked(value: Any) -> bool:
    return isinstance(value, tuple)


def _flatten(inputs: Any, outputs: Any, scratch: Any) -> tuple[list[list[Blocked]], Any]:
    leaves = [jax.tree.leaves(group, _is_blocked) for group in (inputs, outputs)]
    return leaves, jax.tree.structure([inputs, outputs, scratch], _is_blocked)
