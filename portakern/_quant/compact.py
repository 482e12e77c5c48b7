"""Weights whose scales and offsets are kept as multiples of a unit, as in GGUF's K types."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from portakern._quant.array import STATIC, QuantizedArray
from portakern._quant.formats import FORMATS
from portakern._quant.units import UNIT_ROWS, multiplied_out

_LEAVES = (
    *("codes", "scale_multiples", "zero_points", "offset_multiples", "outer_scales", "row_order"),
    *("scale_units", "offset_units"),
)


@functools.partial(jax.tree_util.register_dataclass, data_fields=_LEAVES, meta_fields=STATIC)
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompactArray(QuantizedArray):
    """`scales` and `offsets` mean what they always do, and are worked out when they are read.

    Attributes:
      scale_multiples: int8 in the shape of `scales`.
      offset_multiples: likewise, for the value of code 0.
      scale_units, offset_units: float16 [..., tiles, K / 256, tile width].
    """

    scales: Any = dataclasses.field(init=False, default=property(lambda w: w._in_float32()[0]))
    offsets: Any = dataclasses.field(init=False, default=property(lambda w: w._in_float32()[1]))
    scale_multiples: Any
    offset_multiples: Any
    scale_units: Any
    offset_units: Any

    @property
    def _group_leaves(self) -> tuple[Any, Any]:
        return self.scale_multiples, self.offset_multiples

    @property
    def _unit_leaves(self) -> tuple[Any, Any]:
        return self.scale_units, self.offset_units

    def _in_float32(self) -> tuple[Any, Any]:
        """The leaves may be NumPy's, JAX's or only types."""
        multiply = functools.partial(multiplied_out, FORMATS[self.format].bits)
        parts = *self._group_leaves, *self._unit_leaves
        if isinstance(self.scale_multiples, jax.ShapeDtypeStruct):
            return jax.eval_shape(multiply, *parts)  # type: ignore[no-any-return]
        return multiply(*parts)

    def _with_float_scales(self) -> QuantizedArray:
        kept = {name: getattr(self, name) for name in ("codes", "row_order", *STATIC)}
        scales, offsets = self._in_float32()
        return QuantizedArray(scales=scales, offsets=offsets, **kept)

    def _scales_and_offsets(self, pick: Callable[[Any, int], Any]) -> tuple[Any, Any]:
        multiples = (pick(leaf, 1) for leaf in self._group_leaves)
        units = (pick(leaf, UNIT_ROWS // self.group_size) for leaf in self._unit_leaves)
        return multiplied_out(FORMATS[self.format].bits, *multiples, *units)

    def _check_leaves(self, name: str) -> None:
        super()._check_leaves(name)
        if self.scale_units.shape[-2] * UNIT_ROWS != self._stored_rows:
            raise ValueError(
                f"{name} is a part of a GGUF weight, cut between {UNIT_ROWS} rows that share a "
                "scale. To cut it there, load the model onto the mesh, or save it and load that."
            )
