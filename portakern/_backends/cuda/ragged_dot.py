"""`ragged_dot` and its gradient in Mosaic GPU."""

from typing import Any

import jax

from portakern._backends.blockwise.sizes import round_up
from portakern._backends.cuda import chips, limits, tiling, weights
from portakern.extend import Call, Kernel, QuantizedArray

_TALLEST_TILE = 2 * tiling.ROWS


def _height(lhs: Any, rhs: Any, sm: int) -> int:
    # Twice the mean, so that most groups read their weight once.
    rows = 2 * -(-lhs.shape[0] // rhs.shape[0])
    if isinstance(rhs, QuantizedArray):
        return weights.tile_height(rows, sm)
    return tiling.tile_rows(rows, tiling.ROWS, tiling.most_warpgroups(sm) * tiling.ROWS)


def supports(call: Call) -> str | None:
    lhs, rhs, _ = call.arrays

    def rows() -> int:
        return lhs.shape[0] + rhs.shape[0] * _height(lhs, rhs, chips.chip_of(call).capability)

    if isinstance(rhs, QuantizedArray):
        return weights.objection(call, rows, [rhs])
    if reason := tiling.objection(call):
        return reason
    if rhs.dtype != lhs.dtype:
        return f"it takes float weights of the rows' dtype, not {rhs.dtype}"
    if call.options["input_format"]:
        return "it takes input_format only with quantized weights"
    sides = [round_up(size, _TALLEST_TILE) for size in rhs.shape[1:]]
    return limits.size_objection((rows(), max(sides)), (rhs.shape[0], *sides))


def _configure(call: Call) -> list[dict[str, int]]:
    lhs, rhs, _ = call.arrays
    height = _height(lhs, rhs, (chip := chips.chip_of(call)).capability)
    if isinstance(rhs, QuantizedArray):
        return weights.candidates(chip, height)
    shapes = [(256, 3), (128, 5)] if height == _TALLEST_TILE else [(128, 3), (64, 4)]
    return [{"sm": chip.capability, "width": width, "stages": stages} for width, stages in shapes]


def _forward(lhs: Any, rhs: Any, sizes: Any, *, input_format: Any, **settings: Any) -> jax.Array:
    from portakern._backends.cuda.mosaic import grouped, tiles

    layout = tiles.Tiles(sizes, lhs.shape[0], _height(lhs, rhs, settings["sm"]))
    if isinstance(rhs, QuantizedArray):
        rows = layout.spread(weights.operand(lhs, rhs, input_format))
        settings |= {"height": layout.height, "groups": layout.groups}
        return layout.gathered(weights.multiply(rows, rhs, lhs.dtype, **settings))
    return layout.gathered(grouped.product(layout.spread(lhs), rhs, layout, **settings))


def _backward(
    cotangent: Any,
    saved: Any,
    lhs: Any,
    rhs: Any,
    sizes: Any,
    *,
    input_format: Any,
    **settings: Any,
) -> tuple[Any, Any]:
    from portakern._backends.cuda.mosaic import grouped, tiles

    if isinstance(rhs, QuantizedArray):
        return None, None
    layout = tiles.Tiles(sizes, lhs.shape[0], _height(lhs, rhs, settings["sm"]), least=1)
    cotangent = layout.spread(cotangent)
    d_lhs = layout.gathered(grouped.product(cotangent, rhs, layout, transposed=True, **settings))
    return d_lhs, grouped.weight_gradient(layout.spread(lhs), cotangent, layout, **settings)


KERNEL = Kernel(
    "ragged_dot",
    name=tiling.NAME,
    forward=_forward,
    backward=_backward,
    options=("input_format",),
    supports=supports,
    configure=_configure,
    verify=True,
)
