"""What the programs share: the grid, and the copies between global and shared memory.

A thread block has one warpgroup that fetches its own operands, which lets several blocks share a
multiprocessor. On Hopper it may instead have two that compute and a third that fetches for both,
which suits work that the tensor cores limit.

Before Hopper, Pallas copies with `cp.async`, which checks no bounds and goes wrong in silence on a
block whose axes are not the array's last two. So on every chip but Hopper, arrays are padded to
whole blocks, and every block has such axes.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda import chips, tiling
from portakern._backends.cuda.mosaic import products

# An array, the shape of a block with None for each leading axis, and a step's block.
Source = tuple[Any, tuple[int | None, ...], Callable[..., Any]]
_FETCHER_REGISTERS = 24  # the fewest allowed, which leaves 240 for each of the others
_SWIZZLE_BYTES, _TILE_ROWS = 128, 8


@dataclasses.dataclass(frozen=True)
class Program:
    """A kernel for the compute capability `sm`, in which `warpgroups` compute."""

    name: str
    sm: int
    warpgroups: int = 1

    @property
    def cores(self) -> products.Wgmma | products.Mma:
        return products.Wgmma() if self._is_hopper else products.Mma()

    @property
    def _is_hopper(self) -> bool:
        return tiling.has_wgmma(self.sm)

    def launch(
        self,
        body: Callable[..., None],
        operands: Any,
        results: Any,
        *,
        grid: Sequence[int],
        scratch: Sequence[Any] = (),
        sums: Sequence[jax.Array] = (),
        is_exact: bool = False,
    ) -> tuple[Any, list[jax.Array]]:
        """Runs `body(position, operands, results, *sums, *scratch)`, for the results and the sums.

        The grid's last axis varies fastest. Unless it `is_exact`, `tanh` and such have 11 bits.
        """
        inputs, input_tree = jax.tree.flatten(operands)
        outputs, output_tree = jax.tree.flatten(results)

        def entry(*refs: Any) -> None:
            # One axis, because CUDA's other two stop at 65,535.
            index, position = lax.axis_index("block"), []
            for size in reversed(grid):
                position.append(lax.rem(index, size))
                index = lax.div(index, size)
            start = len(inputs) + len(sums)
            body(
                position[::-1],
                jax.tree.unflatten(input_tree, refs[: len(inputs)]),
                jax.tree.unflatten(output_tree, refs[start : start + len(outputs)]),
                *refs[len(inputs) : start],
                *refs[start + len(outputs) :],
            )

        threads = {"num_threads": self.warpgroups + 1, "thread_name": "wg"}
        with jax.enable_x64(False), _lowering_for(self.sm):
            found, sums = _call(
                entry,
                inputs,
                list(sums),
                out_type=tuple(outputs),
                scratch_types=tuple(scratch),
                grid=(math.prod(grid),),
                grid_names=("block",),
                kernel_name=f"portakern_{self.name}",
                compiler_params=plgpu.CompilerParams(
                    approx_math=not is_exact, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
                ),
                **(threads if self.warpgroups > 1 else {}),
            )
        return jax.tree.unflatten(output_tree, found), list(sums)

    def warpgroup(self) -> Any:
        return lax.axis_index("wg") if self.warpgroups > 1 else 0

    def tile(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=self._transforms(dtype))

    def tiles(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Shared memory for a tile of each warpgroup's own."""
        return self.tile((self.warpgroups, *shape), dtype)

    def staging(self, shape: tuple[int, ...], dtype: Any) -> list[Any]:
        """The scratch that `store` needs, if no other tile is free."""
        return [self.tiles(shape, dtype)] if self._is_hopper else []

    def arrivals(self, copies: int) -> list[Any]:
        """The scratch that `fetch` needs."""
        barriers = plgpu.Barrier(num_arrivals=copies, num_barriers=self.warpgroups)
        return [barriers] if self.sm >= chips.HOPPER else []

    def whole_blocks(self, size: int, block: int) -> int:
        """How long a streamed axis must be. Hopper's TMA reads zeros past the end."""
        return max(round_up(size, _TILE_ROWS), block) if self._is_hopper else round_up(size, block)

    def fetch(self, copies: Sequence[tuple[Any, Any]], *arrivals: Any) -> None:
        """Copies each source to its tile, and waits for them."""
        barrier = arrivals[0].at[self.warpgroup()] if arrivals else None
        for source, tile in copies:
            plgpu.copy_gmem_to_smem(source, tile, barrier, oob_mode=self._bounds)
        if barrier is not None:
            plgpu.barrier_wait(barrier)
        else:
            plgpu.wait_gmem_to_smem(0)

    def store(
        self, destination: Any, value: jax.Array, *staging: Any, is_transposed: bool = False
    ) -> None:
        """On Hopper it goes through a tile, if there is one, so that TMA writes whole lines."""
        value = value.astype(destination.dtype)
        is_staged = self._is_hopper and bool(staging)
        tile = view = staging[0].at[self.warpgroup()] if is_staged else destination
        if is_transposed:
            value = plgpu.layout_cast(value, plgpu.Layout.WGMMA_TRANSPOSED)
            view = products.transposed(tile)
        if self._is_hopper:
            view[...] = value
        else:  # A warp's share of a row is less than a sector of global memory.
            plgpu.store(view, value, optimized=False)
        if is_staged:
            self.fence()
            plgpu.copy_smem_to_gmem(tile, destination)
            plgpu.wait_smem_to_gmem(0)

    def fence(self) -> None:
        """Orders this warpgroup's loads and stores in shared memory before TMA's and `wgmma`'s.

        Pallas orders `cp.async` by itself.
        """
        if self.sm >= chips.HOPPER:
            plgpu.commit_smem()

    def stream(
        self,
        compute: Callable[[Callable[..., Any]], None],
        sources: Mapping[str, Source],
        *,
        steps: tuple[Any, ...],
        stages: int,
        lag: int = 0,
        small: Mapping[str, Source] | None = None,
    ) -> None:
        """Pipelines blocks of `sources`, and of `small`, which are too small for `cp.async`.

        Each computing warpgroup runs `compute(loop)`, which must call `loop(step, carry)` once.
        That folds `step(indices, blocks, carry)` over the grid `steps`. With two warpgroups, the
        grid must not be empty. A block is refilled `lag` steps after its own.
        """
        in_place = {} if self._is_hopper else dict(small or {})
        copied = {n: s for n, s in {**sources, **(small or {})}.items() if n not in in_place}
        specs = [
            plgpu.BlockSpec(
                shape,
                index,
                transforms=self._transforms(ref.dtype),
                delay_release=lag,
                oob_fill_mode=self._bounds,
            )
            for ref, shape, index in copied.values()
        ]
        refs = [ref for ref, _, _ in copied.values()]
        common: Any = {"grid": steps, "in_specs": specs, "max_concurrent_steps": stages}
        given: list[Callable[..., Any]] = []

        def body(indices: Any, *rest: Any) -> Any:
            blocks = {name: _block(source, indices) for name, source in in_place.items()}
            carry = given[0](indices, blocks | dict(zip(copied, rest[:-1], strict=True)), rest[-1])
            if small or not self._is_hopper:  # The step has loaded what TMA is about to refill.
                self.fence()
            return carry

        def context(run: Any) -> None:
            def loop(step: Callable[..., Any], carry: Any) -> Any:
                given.append(step)
                return run(carry)

            compute(loop)

        if self.warpgroups == 1:
            context(lambda carry: plgpu.emit_pipeline(body, init_carry=carry, **common)(*refs))
        else:
            plgpu.emit_pipeline_warp_specialized(
                body,
                compute_context=context,
                num_compute_wgs=self.warpgroups,
                wg_axis="wg",
                memory_registers=_FETCHER_REGISTERS,
                **common,
            )(*refs)

    @property
    def _bounds(self) -> Any:
        return plgpu.OOBFillMode.ZEROS if self._is_hopper else plgpu.OOBFillMode.PROMISE_IN_BOUNDS

    def _transforms(self, dtype: Any) -> tuple[Any, ...]:
        """`wgmma` tells Mosaic what it needs. `cp.async` follows strides only into tiles."""
        tile = _TILE_ROWS, _SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
        kinds: Any = plgpu.TilingTransform, plgpu.SwizzleTransform
        return () if self._is_hopper else (kinds[0](tile), kinds[1](_SWIZZLE_BYTES))


def _block(source: Source, indices: Any) -> Any:
    ref, shape, index = source
    pairs = zip(index(*indices), shape, strict=True)
    return ref.at[tuple(i if size is None else pl.ds(i * size, size) for i, size in pairs)]


def _call(entry: Any, inputs: list[Any], sums: list[jax.Array], **options: Any) -> Any:
    kernel = plgpu.kernel(entry, **options)
    if not sums:
        return kernel(*inputs), sums

    def adding(refs: Any) -> None:
        for ref, result in zip(refs[0], kernel(*inputs, *refs[1]), strict=True):
            ref[...] = result

    return pl.run_state(adding)(([jnp.empty_like(t) for t in options["out_type"]], sums))


@dataclasses.dataclass(frozen=True)
class _Gpu(jax.sharding.AbstractDevice):
    compute_capability: str


def _lowering_for(sm: int) -> contextlib.AbstractContextManager[Any]:
    """Mosaic takes a chip that is not the default device for a Hopper."""
    if tiling.has_wgmma(sm):
        return contextlib.nullcontext()
    mesh = jax.sharding.get_abstract_mesh()
    device = _Gpu(f"sm_{sm}", None, "cuda", f"{sm // 10}.{sm % 10}")
    return jax.sharding.use_abstract_mesh(mesh.update(abstract_device=device))


def padded(array: jax.Array, sizes: dict[int, int]) -> jax.Array:
    """Zeros extend each axis in `sizes` to that size."""
    widths = [(0, sizes.get(axis, size) - size) for axis, size in enumerate(array.shape)]
    return jnp.pad(array, widths) if any(after for _, after in widths) else array


def side_by_side(array: jax.Array, length: int, size: int) -> jax.Array:
    """[B, T, N, H] as [B, length, N * size], in which a head's rows are a block."""
    return padded(array, {1: length, 3: size}).reshape(array.shape[0], length, -1)
