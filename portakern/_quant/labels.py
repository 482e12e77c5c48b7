"""Names a weight's codes, in its pytree, after how they must be read.

Orbax stores a tree's leaves and their names, and takes all else from the target that it restores
into. Only a name can make it refuse a target of another kind. Stored trees depend on these names.
"""

from typing import Any

from portakern._quant.formats import FORMATS

OPTIONAL_LEAVES = ("zero_points", "offsets", "outer_scales", "row_order")


def label_of(w: Any) -> str:
    """Such as "codes_fp8_e4m3" or "codes_int4_rotated_32_zero_points".

    Plain integers are just "codes". The leaves' shapes tell their widths apart, as they do group
    sizes that are powers of two.
    """
    traits = [f"by_{w.group_size}"] if int(w.group_size).bit_count() > 1 else []
    traits += [f"rotated_{w.rotation}"] if w.rotation else []
    traits += [name for name in OPTIONAL_LEAVES if getattr(w, name) is not None]
    if FORMATS[w.format].is_integer and not traits:
        return "codes"
    return "_".join(["codes", w.format, *traits])
