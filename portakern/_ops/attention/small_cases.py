"""Small cases of `dot_product_attention`, which show that a kernel follows each option.

A kernel gets the first case of an option that it takes, for a few queries and for many. So those
with many options come first, and each option also has one in which it stands alone.
"""

from typing import Any

import numpy as np

from portakern._ops.attention import cases, mods, variants
from portakern._trials.case import Case, normal

_KEYS = 128
_TOGETHER = (
    *("scale", "is_causal", "query_offset", "local_window_size", "logits_soft_cap", "sinks"),
    *("query_seq_lengths", "key_value_seq_lengths", "segment_ids", "return_residual"),
)
# The others have no effect without a partner.
_ALONE = (*(name for name in _TOGETHER if name != "query_offset"), "bias", "mask")
_DROPOUT = ("dropout_rate", "dropout_key")
_GROUPS = {
    "every_option": (*_TOGETHER, "bias", "mask", *_DROPOUT),
    "positions": _TOGETHER,
    "causal_offset": ("is_causal", "query_offset"),
    "window_offset": ("local_window_size", "query_offset"),
    "dropout": _DROPOUT,
    "dropout_offset": (*_DROPOUT, "query_offset"),
    "mods": ("score_mod", "mask_mod", "query_offset"),
    **{name: (name,) for name in (*_ALONE, *mods.NAMES)},
}


def _values(queries: int) -> dict[str, Any]:
    """Every option leaves some keys for the others to act on.

    The first sequence ends before its queries' position, the second goes on past it, and the third
    has fewer queries.
    """
    keys = np.arange(_KEYS, dtype=np.int32)
    return {
        "bias": normal(3, 2, queries, _KEYS, std=2),
        "mask": lambda draw: draw.rng.random((3, 2, queries, _KEYS)) < 0.6,
        "scale": 0.25,
        "is_causal": True,
        "query_seq_lengths": np.array([queries, queries, queries // 2], np.int32),
        "key_value_seq_lengths": np.array([26, _KEYS, _KEYS], np.int32),
        "local_window_size": (24, 0),
        "return_residual": True,
        "query_offset": np.array([40, 20, 20], np.int32),
        "logits_soft_cap": 1.0,
        "dropout_rate": 0.4,
        "dropout_key": np.array([7, 2024], np.uint32),
        "segment_ids": (np.zeros((3, queries), np.int32), np.stack([keys // 4 % 2] * 3)),
        "sinks": normal(2, mean=4, std=0.5),
        "score_mod": variants.buckets(2),
        "mask_mod": variants.GLOBAL_AND_LOCAL,
        "dropout_mod": variants.bernoulli(3, 2, queries, _KEYS),
    }


def _cases(variant: str, queries: int, size: int, groups: dict[str, Any]) -> list[Case]:
    found = []
    for name, options in groups.items():
        values = {option: _values(queries)[option] for option in options}
        if "local_window_size" in options and "is_causal" in options:
            values["local_window_size"] = (24, 24)  # or it would do the causal mask's work
        shape = (3, queries, _KEYS, 2, 2, size)
        case = cases.case(f"{name}_{queries}_by_{size}", shape, **values)
        found += case.showing(*(f"{option}={variant}" for option in options))
    return found


# A kernel that takes only one head size most likely takes 64 or 128.
CASES = [
    *cases.CASES,
    *cases.case("one_query", (2, 1, 2 * _KEYS, 8, 2, 128)).showing(),
    *cases.case("many_queries", (1, 2 * _KEYS, 2 * _KEYS, 4, 2, 128)).showing(),
    *cases.case("narrow_heads", (2, _KEYS, _KEYS, 2, 2, 64)).showing(),
    *(
        case
        for size in (64, 128)
        for variant, queries in (("many", _KEYS), ("few", 1))
        for case in _cases(variant, queries, size, _GROUPS)
    ),
]
