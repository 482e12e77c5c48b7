"""Describes quantized weights to `product.cu`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from portakern._backends.cuda.nvrtc.program import enumerator, record, stored
from portakern.extend import FORMATS, ROW_BLOCK, Integers, Minifloats, QuantizedArray, Table

_LEAST_RUN = 8  # the rows that one lane holds


def objection(weights: Sequence[Any]) -> str | None:
    for w in weights:
        if not isinstance(w, QuantizedArray):
            return "it takes only quantized weights"
        if w.zero_points is not None and not FORMATS[w.format].is_integer:
            return f"it takes zero points only in integer formats, not {w.format}"
        if w.group_size % _LEAST_RUN and w.scales.shape[-2] != 1:
            return f"it takes groups of a multiple of {_LEAST_RUN} rows, not {w.group_size}"
    return None


def has_table(w: QuantizedArray) -> bool:
    """Whether its levels are looked up, and so rounded to 16 bits. All others are exact."""
    return isinstance(FORMATS[w.format].numbers, Table) and FORMATS[w.format].bits > 1


def run_of(w: QuantizedArray, steps: int) -> int:
    """The longest run of rows, within that many steps, that never straddles two groups."""
    return math.gcd(w.group_size if w.scales.shape[-2] > 1 else 0, steps * ROW_BLOCK)


def fields(w: QuantizedArray) -> dict[str, Any]:
    """Those of a `Weight`."""
    return {
        "codes": w.codes,
        "scales": w.scales,
        "shifts": _shifts(w),
        "outer_scales": w.outer_scales,
    }


def constants(weights: Sequence[QuantizedArray], dtype: Any, steps: int) -> dict[str, Any]:
    kinds = [_kind(w, steps) for w in weights]
    distinct = list(dict.fromkeys(kinds))
    parts = (
        {
            "kind": distinct.index(kind),
            "columns": w.shape[-1],
            "stored_columns": w.shape[-1] + w.padding[1],
        }
        for w, kind in zip(weights, kinds, strict=True)
    )
    low, high = _table(weights, dtype)
    return {
        "kinds": distinct,
        "parts": [record("Part", part) for part in parts],
        "low_bytes": low,
        "high_bytes": high,
    }


def _shifts(w: QuantizedArray) -> Any:
    return w.offsets if w.zero_points is None else w.zero_points


def _kind(w: QuantizedArray, steps: int) -> str:
    row, shifts = FORMATS[w.format], _shifts(w)
    families = {Integers: "integers", Minifloats: "minifloats", Table: "table"}
    bytes_are = enumerator("Stored", "e8m0" if row.power_scales else "e4m3")
    shift = "none" if shifts is None else "offsets" if w.zero_points is None else "zero_points"
    kind = {
        "numbers": enumerator("Numbers", "signs" if row.bits == 1 else families[type(row.numbers)]),
        "bits": row.bits,
        "exponent_bits": getattr(row.numbers, "exponent_bits", 0),
        "tile_width": w.codes.shape[-1],
        "group_size": w.group_size,
        "groups": w.scales.shape[-2],
        "run": run_of(w, steps),
        "scales": bytes_are if w.scales.dtype == np.uint8 else stored(w.scales.dtype),
        "shift": enumerator("Shift", shift),
        "shifts": stored(np.int8 if shifts is None else shifts.dtype),
    }
    return record("Kind", kind)


def _table(weights: Sequence[QuantizedArray], dtype: Any) -> list[list[str]]:
    """The low bytes of the 16 levels, and the high ones, as four words each."""
    numbers = next((FORMATS[w.format].numbers for w in weights if has_table(w)), None)
    levels = np.array(getattr(numbers, "levels", [0] * 16), dtype)
    sides = levels.view(np.uint8).reshape(16, 2).T.copy().view(np.uint32)
    return [[f"{word:#x}U" for word in side] for side in sides.tolist()]
