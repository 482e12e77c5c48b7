"""Plans and launches `product.cu`: a few rows times quantized weights."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from portakern._backends.cuda import chips, limits
from portakern._backends.cuda.nvrtc import launcher, weights
from portakern._backends.cuda.nvrtc.launcher import LANES
from portakern._backends.cuda.nvrtc.program import enumerator, program, stored
from portakern.extend import ROW_BLOCK, Call, QuantizedArray, rounded_for

_TILE_ROWS = 8  # of one mma
_SHARED_BYTES = 47 << 10  # 48 KiB need no asking on any chip, and the norm's sums take the rest


class Norm(NamedTuple):
    """An RMS norm of the rows."""

    scale: jax.Array
    epsilon: float


def configure(call: Call) -> list[dict[str, Any]]:
    """The fields of a `Product`, best guess first."""
    chip = chips.chip_of(call)
    return [
        {"target": launcher.target_of(call), "warps": each * chip.multiprocessors, "steps": steps}
        for each, steps in ((16, 4), (32, 2), (16, 2))
    ]


@dataclasses.dataclass(frozen=True)
class Product:
    """Multiplies rows [M, K] by quantized weights.

    Attributes:
      target: what NVRTC compiles for.
      warps: how many to aim at on the whole GPU.
      steps: of 32 rows of the weight, that a warp loads before it uses any.
    """

    target: str
    warps: int
    steps: int

    def plain(
        self, x: jax.Array, w: QuantizedArray, input_format: str | None, sizes: Any = None
    ) -> jax.Array:
        """`x @ w`, or with `sizes` a ragged product."""
        rounded = rounded_for(x, w, input_format)
        if x.dtype != jnp.float32:
            return self.launch(rounded.astype(x.dtype), [w], sizes=sizes)[0]
        # Each row becomes two of float16, which together hold 22 of its 24 bits.
        scaled, scales = _within_float16(rounded)
        upper = jax.lax.reduce_precision(scaled, 8, 10)  # XLA may drop a cast down and up again
        rows = jnp.stack([upper, scaled - upper], 1).reshape(-1, x.shape[1]).astype(jnp.float16)
        doubled = None if sizes is None else 2 * sizes
        (out,) = self.launch(rows, [w], sizes=doubled, row_scales=scales.repeat(2), is_wide=True)
        return out[0::2] + out[1::2]

    def gated(
        self,
        x: jax.Array,
        gate: QuantizedArray,
        up: QuantizedArray,
        down: QuantizedArray,
        activation: str,
        input_format: str | None = None,
        norm: Norm | None = None,
        residual: Any = None,
    ) -> jax.Array:
        """`gated_mlp`. With `input_format`, `gate` and `up` must have one size of group."""
        is_float16 = x.dtype == jnp.float16
        x = rounded_for(x, gate, input_format).astype(x.dtype)
        is_wide = is_float16 or input_format is not None
        (hidden,) = self.launch(x, [gate, up], activation=activation, norm=norm, is_wide=is_wide)
        hidden, scales = rounded_for(hidden, down, input_format), None
        if is_float16:  # the hidden values may pass 65504 though the result does not
            hidden, scales = self._shrunk(hidden)
        return self.launch(hidden.astype(x.dtype), [down], row_scales=scales, residual=residual)[0]

    def launch(
        self,
        x: jax.Array,
        parts: Sequence[QuantizedArray],
        *,
        norm: Norm | None = None,
        sizes: Any = None,
        activation: str | None = None,
        row_scales: Any = None,
        biases: Sequence[Any] = (),
        residual: Any = None,
        is_wide: bool = False,
    ) -> Sequence[jax.Array]:
        """A result for each weight, or with an activation one for the pair. `x` has 16 bits."""
        (rows, features), experts = x.shape, 0 if sizes is None else len(sizes)
        depth = features + parts[0].padding[0]
        columns = [w.shape[-1] for w in (parts[:1] if activation else parts)]
        row_tiles, tiles = _tiles(rows, experts)
        grid = sum(-(-count // LANES) for count in columns), tiles
        steps = self._steps(parts, row_tiles)
        warps = self._warps(math.prod(grid), row_tiles, len(parts) * depth // (steps * ROW_BLOCK))
        shared = rows * (2 * (depth + 32) + 4 * warps * (LANES + 1))
        if norm and (shared > _SHARED_BYTES or rows > _TILE_ROWS or depth > features):
            x, norm = _normed(x, norm), None

        compiled = program(
            "product",
            is_float16=x.dtype == jnp.float16,
            is_result_wide=is_wide,
            rows=rows,
            depth=depth,
            experts=experts,
            activation=enumerator("Activation", activation or "none"),
            is_normed=norm is not None,
            norm_scales=stored(norm.scale.dtype if norm else x.dtype),
            epsilon=norm.epsilon if norm else 0.0,
            row_tiles=row_tiles,
            warps=warps,
            unroll=steps,
            **weights.constants(parts, x.dtype, steps),
        )
        dtype = jnp.float32 if is_wide else x.dtype
        arguments = {
            "x": jnp.pad(x, ((0, 0), (0, depth - features))),
            "norm_scale": norm and norm.scale,
            "group_sizes": sizes,
            "row_scales": row_scales,
            "residual": residual,
            "weights": list(map(weights.fields, parts)),
            "biases": list(biases or [None] * len(columns)),
            "results": [jax.ShapeDtypeStruct((rows, count), dtype) for count in columns],
        }
        return launcher.launch(compiled, self.target, arguments, grid=grid, threads=warps * LANES)

    def _shrunk(self, x: jax.Array) -> Sequence[jax.Array]:
        """As `_within_float16`, in float16 and in one launch, where XLA takes up to four."""
        warps = min(-(-x.shape[1] // (4 * LANES)), 16)
        compiled = program("shrink", is_float16=True, columns=x.shape[1], warps=warps)
        arguments = {
            "rows": x,
            "result": jax.ShapeDtypeStruct(x.shape, jnp.float16),
            "scales": jax.ShapeDtypeStruct((len(x),), x.dtype),
        }
        return launcher.launch(
            compiled, self.target, arguments, grid=(len(x),), threads=warps * LANES
        )

    def _steps(self, parts: Sequence[QuantizedArray], row_tiles: int) -> int:
        """The inputs and the scales of all the steps must fit in registers."""
        run = min(weights.run_of(w, self.steps) for w in parts)
        return min(self.steps, 4 * run // ROW_BLOCK, 4 if row_tiles <= 2 else 2)

    def _warps(self, blocks: int, row_tiles: int, chunks: int) -> int:
        """Of a block. With more rows, each needs more registers and more shared memory."""
        wanted = min(self.warps // blocks, chunks, 16 if row_tiles == 1 else 8)
        return 1 << max(wanted, 4).bit_length() - 1


def most_tiles(rows: int, experts: int) -> int:
    return _tiles(rows, experts)[1]


def _tiles(rows: int, experts: int) -> tuple[int, int]:
    """A tile's height, in eights of rows, and how many tiles there can be."""
    # Twice the mean, so that most groups read their weight once.
    typical = min(-(-2 * rows // experts), rows) if experts else rows
    row_tiles = -(-min(typical, limits.FEW_ROWS) // _TILE_ROWS)
    # Each group can leave one tile part filled, and so can the rows past the last.
    return row_tiles, min(-(-rows // (row_tiles * _TILE_ROWS)) + experts, rows)


def _within_float16(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """float32 rows scaled to reach 2^15, and the factor that restores each."""
    scales = jnp.max(jnp.abs(x) * 2.0**-15, -1, initial=2.0**-126)
    return x / scales[:, None], scales


def _normed(x: jax.Array, norm: Norm) -> jax.Array:
    """For rows that do not fit in a block's shared memory."""
    wide = x.astype(jnp.float32)
    factors = jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + norm.epsilon)
    return (wide * factors * norm.scale.astype(jnp.float32)).astype(x.dtype)
