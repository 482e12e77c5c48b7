"""Which calls share a record in the store."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from portakern._dispatch.leaves import arrays_in, format_of, is_quantized, leading_dtype
from portakern._dispatch.op import Call, Op

Kind = Mapping[str, Any]  # It goes through JSON.
_ROW_CLASSES = {"1-8": 8, "9-128": 128, "129+": math.inf}
# Groups of this many rows or more behave alike: a small case has only one of them.
_LARGEST_GROUP = 512


def of_tuning(op: Op, call: Call) -> Kind | None:
    """What the calls that one of `portakern tune`'s probes stands for share. None if symbolic."""
    arrays = arrays_in((call.arrays, call.options))
    kind = {"op": call.op, "dtype": leading_dtype(arrays) or format_of(arrays[0])}
    if weights := list(filter(is_quantized, arrays)):
        kind["weight"] = weights[0].format
    kind |= op.kind(call) if op.kind else {}
    if not isinstance(rows := kind.pop("rows", math.prod(arrays[0].shape[:-1])), int):
        return None
    return kind | {"rows": next(name for name, most in _ROW_CLASSES.items() if rows <= most)}


def of_race(kind: Kind, options: Sequence[str], kernels: Collection[str], gradient: bool) -> Kind:
    """A finer class, which `sized` completes."""
    return {**kind, "options": list(options), "kernels": sorted(kernels), "gradient": gradient}


def sized(kind: Kind, work: int) -> Kind:
    return {**kind, "work": 4 ** round(math.log(max(work, 1), 4))}


def of_verification(call: Call, kernel: str, options: Sequence[str]) -> Kind:
    arrays = list(map(_in_detail, arrays_in(call.arrays)))
    return {"op": call.op, "arrays": arrays, "options": list(options), "kernels": [kernel]}


def is_tuned_ahead(kind: Kind) -> bool:
    return "kernels" not in kind


def _in_detail(array: Any) -> str:
    if not is_quantized(array):
        return str(array.dtype)
    parts = {
        name: getattr(array, name) for name in ("scales", "zero_points", "offsets", "outer_scales")
    }
    held = ", ".join(f"{part.dtype} {name}" for name, part in parts.items() if part is not None)
    return f"{array.format} by {min(array.group_size, _LARGEST_GROUP)} with {held}"
