"""Cases that reach what the shared ones do not in the `cuda` kernels, which are for 16 bits."""

import dataclasses

import numpy as np

from portakern._backends.cuda.limits import HALVES
from portakern._ops.attention.cases import case as attention
from portakern._ops.gated_mlp.cases import case as gated_mlp
from portakern._ops.matmul.cases import case as matmul
from portakern._ops.paged.cases import Batch, attend
from portakern._ops.ragged_dot.cases import case as ragged_dot
from portakern._trials.case import edited, normal
from portakern._trials.weights import Quantized
from portakern.extend import ACTIVATIONS, FORMATS

_INT4 = ("int4",) * 3


def _ints(*values):
    return np.array(values, np.int32)


def _by_turns(cases):
    return [dataclasses.replace(case, dtype=HALVES[i % 2]) for i, case in enumerate(cases)]


def _of(kind, rows=3):
    return matmul(f"{rows}_rows_of_{kind}", (rows, 200, 45), kind)


def _unfilled(shape, unused):
    cache = edited(normal(*shape), unused, np.nan)
    return {"key": cache, "value": cache}


_KEYS = np.arange(700)
_SIZES = np.random.default_rng(0).integers(0, 3, 100) ** 4  # 0, 1 or 16 rows each

# Levels are built in the activations' own type, so these run in both.
_LEVELS = [
    *(_of(Quantized(name, row.group_size)) for name, row in FORMATS.items()),
    *(_of(Quantized(f"int{bits}", shift="zero_points")) for bits in (1, 7, 8)),
    *(
        matmul(f"subnormal_{name}", (1, 64, 19), Quantized(name, codes=[0, 1, 2, 3, 129, 131]))
        for name in ("fp8_e4m3", "fp8_e5m2")
    ),
]
_PRODUCTS = [
    *(_of(Quantized("int4", 64, shift="offsets"), rows) for rows in (9, 17, 32)),
    _of(Quantized("int4", 8, shift="zero_points")),
    *(gated_mlp(name, (2, 70, 100, 33), _INT4, activation=name) for name in ACTIVATIONS),
    gated_mlp("saturated", (3, 64, 50, 19), _INT4, activation="gelu", x=normal(3, 64, std=100)),
    gated_mlp("three_kinds", (12, 128, 80, 33), ("nf4", "mxfp4", Quantized("int3", 16))),
    ragged_dot("many_experts", (_SIZES.sum() + 20, 64, 19), _SIZES, "int4"),
    ragged_dot("only_empty", (16, 32, 19), (0, 0, 0), "int4"),
    ragged_dot("wild_sizes", (16, 32, 19), (-3, 5, 2**31 - 1, 2**31 - 1), "int4"),
    ragged_dot(
        "nan_past_the_groups",
        (16, 32, 19),
        (3, 0, 6),
        "int4",
        lhs=edited(normal(16, 32), np.s_[9:], np.nan),
    ),
]
_ATTENTION = [
    *(
        attention(f"{heads}_heads_of_{size}", (2, queries, 131, 2 * heads, 2, size))
        for queries, heads, size in ((1, 1, 256), (2, 5, 192), (1, 4, 128), (5, 7, 96), (8, 1, 8))
    ),
    attention("other_value_size", (1, 1, 40, 2, 1, 192), value_size=128, scale=-0.1),
    attention(
        "lengths",
        (4, 3, 700, 4, 2, 64),
        **_unfilled((4, 700, 2, 64), _ints(700, 197, 1, 0)[:, None] <= _KEYS),
        key_value_seq_lengths=_ints(700, 197, 1, 0),
        query_seq_lengths=_ints(2, 3, 0, 3),
        return_residual=True,
    ),
    attention(
        "window_in_the_middle",
        (1, 2, 700, 4, 1, 64),
        local_window_size=(300, 3),
        query_offset=503,
    ),
    attention("window_before_the_query", (2, 4, 50, 2, 2, 16), local_window_size=(9, -2)),
    *(
        attention(
            f"sinks_and_cap_over_{keys}_keys",
            (3, 2, keys, 4, 2, 64),
            is_causal=True,
            query_offset=_ints(keys - 2, -1, 20),
            query_seq_lengths=_ints(2, 2, 1),
            sinks=normal(4, mean=2),
            logits_soft_cap=1.5,
            return_residual=True,
        )
        for keys in (40, 700)
    ),
    attention(
        "wild_positions",
        (4, 2, 30, 2, 1, 8),
        local_window_size=(2**31, 0),
        query_offset=_ints(2**29, -(2**31), 3, 3),
        query_seq_lengths=_ints(2**31 - 1, 2, -1, 2),
        key_value_seq_lengths=_ints(2**31 - 1, 30, 30, -(2**31)),
    ),
]
# Pages of 32 tokens, long enough to be shared among blocks, in each format and dtype.
_PAGED = [
    attend(f"shared_{stored}", Batch([300, 33, 0], [2, 2, 0], 0, stored, (8, 2), (64, 64), 32))
    for stored in (None, "int8", "fp8")
]
# The hidden values pass 65504, though the result does not.
_LARGE = gated_mlp(
    "large_quantized_hidden_values",
    (3, 64, 64, 19),
    _INT4,
    x=normal(3, 64, std=500),
    down=lambda draw: _shrunk(Quantized("int4").maker(64, 19)(draw)),
)


def _shrunk(w):
    return dataclasses.replace(w, scales=(w.scales / 256).astype(w.scales.dtype))


CASES = [
    *(each for case in _LEVELS + _PAGED for each in case.in_dtypes(HALVES)),
    *_by_turns(_PRODUCTS + _ATTENTION),
    *_LARGE.in_dtypes(["float16"]),
]
