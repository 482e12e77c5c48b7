"""Cases for `dot_product_attention`.

Kernels treat a few queries unlike many, so most options appear with both. Compiling is what takes
the time, so options that cannot hide each other's faults share a case.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from portakern._ops.attention import attend, dot_product_attention, oracle, variants
from portakern._trials.case import FLOATS, Case, Draw, Maker, edited, normal
from portakern._trials.sums import Sum

_DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks", "scale")
_KEY = np.array([7, 2024], np.uint32)


def case(
    name: str,
    shape: tuple[int, ...],
    *,
    value_size: int | None = None,
    gradients: bool = True,
    condition: float = 1,
    padding: Any = None,
    **options: Any,
) -> Case:
    """`shape` is (batch, queries, keys, heads, key heads, head size)."""
    batch, queries, keys, heads, key_heads, size = shape
    arguments = {
        "query": normal(batch, queries, heads, size),
        "key": normal(batch, keys, key_heads, size),
        "value": normal(batch, keys, key_heads, value_size or size),
    } | options
    made = Case(
        "dot_product_attention",
        name,
        attend if "dropout_mod" in options else dot_product_attention,
        oracle.dot_product_attention,
        arguments,
        tuple(name for name in _DIFFERENTIABLE if gradients and callable(arguments.get(name))),
        roundings=4,  # the weights, the result, the logits' gradient and the gradient itself
        condition=condition,
        result_dtypes=(None, "float32") if options.get("return_residual") else (None,),
        padding=padding,
    )
    return variants.with_variants(made)


def _ints(*values: Any) -> np.ndarray:
    return np.array(values, np.int32)


def _mask(*shape: int) -> Maker:
    return lambda draw: draw.rng.random(shape) < 0.7


def _runs(*shape: int, gap: slice = slice(0)) -> Maker:
    """A mask that shows each query one run of keys, which may be empty, less those in `gap`."""

    def make(draw: Draw) -> np.ndarray:
        first, end = draw.rng.integers(-20, shape[-1] + 20, (2, *shape[:-1], 1))
        mask = (first <= np.arange(shape[-1])) & (np.arange(shape[-1]) < end)
        mask[..., gap] = False
        return mask

    return make


def _segments(*lengths: tuple[int, ...]) -> np.ndarray:
    """Ids that are neither sorted nor positive, and come back after a gap."""
    return _ints(*(np.repeat([5, -1, 0, 5][: len(row)], row) for row in lengths))


def _cache(batch: int, keys: int, heads: int, size: int, lengths: np.ndarray) -> dict[str, Any]:
    unused = np.arange(keys) >= lengths[:, None]
    filled = edited(normal(batch, keys, heads, size), unused, np.nan)
    return {"key": filled, "value": filled, "key_value_seq_lengths": lengths}


def _for_few_and_many(name: str, queries: int) -> list[Case]:
    """The cases that run both on a decoding step's queries and on several blocks of them."""
    keys = 300
    shape, logits = (2, queries, keys, 4, 2, 24), (2, 4, queries, keys)
    last_row, padding = np.s_[:, :, -1], np.s_[0, -1]
    cases = [
        *case(
            "causal_offsets",
            shape,
            is_causal=True,
            query_offset=_ints(keys - queries, -1),
            return_residual=True,
        ).in_dtypes(FLOATS if queries < 8 else FLOATS[:1]),
        case(
            "nan_past_the_length",
            shape,
            **_cache(2, keys, 2, 24, _ints(197, 1)),
            query=edited(normal(2, queries, 4, 24), padding, np.nan),
            query_seq_lengths=_ints(queries - 1, queries),
            padding=padding,
        ),
        case(
            "window_and_traced_scale",
            shape,
            value_size=7,
            local_window_size=(40, 3),
            query_offset=_ints(110, keys + 39),
            scale=normal(mean=-0.3, std=0, dtype="float32"),
        ),
        case(
            "blind_rows",
            shape,
            mask=edited(_mask(*logits), np.s_[0, :, 0], False),
            bias=edited(normal(*logits), last_row, -np.inf),
            return_residual=True,
        ),
        # float32 loses the logits beside -1e9 and float64 does not, so that query is zero.
        case(
            "huge_bias_on_a_row",
            shape,
            query=edited(normal(2, queries, 4, 24), np.s_[:, -1], 0),
            bias=edited(normal(1, 1, queries, keys), last_row, -1e9),
        ),
        case(
            "segments_sinks_and_cap",
            shape,
            segment_ids=(
                _segments((1, queries - 2, 1), (queries - 1, 1)),
                _segments((100, 97, 3, 100), (keys,)),
            ),
            sinks=normal(4, mean=2),
            logits_soft_cap=1.5,
            bias=normal(4, 1, keys),
            return_residual=True,
        ),
        case("dropout", shape, dropout_rate=0.3, dropout_key=_KEY, query_offset=_ints(-2, 50)),
        *case(
            "alibi_and_causal_mods",
            shape,
            score_mod=variants.alibi(4),
            mask_mod=variants.CAUSAL,
            query_offset=_ints(keys - queries, -1),
            return_residual=True,
        ).in_dtypes(FLOATS[:2]),
        case(
            "gated_scores_in_documents",
            shape,
            score_mod=variants.gated(2, queries, keys, 4),
            mask_mod=variants.documents(2, keys),
            logits_soft_cap=3.0,
            bias=normal(2, 1, 1, keys),
        ),
        case(
            "image_offsets_and_neighbours",
            shape,
            score_mod=variants.offsets_in_an_image(4),
            mask_mod=variants.NEIGHBOURS,
            sinks=normal(4),
        ),
        case(
            "finite_fill_and_the_codes_dropout",
            shape,
            score_mod=variants.FINITE_FILL,
            dropout_mod=variants.bernoulli(*logits),
        ),
    ]
    return [dataclasses.replace(each, name=f"{name}_{each.name}") for each in cases]


def _far_below_zero(draw: Draw) -> np.ndarray:
    """With keys near 1, the first query's logits are all near -100, where exp(-x) overflows."""
    query = draw.rng.normal(size=(1, 192, 1, 16))
    query[:, 0] = -25
    return query.astype(draw.dtype)


def _shared_value(query: Any, key: Any, value: Any, implementation: str | None) -> Any:
    attend = functools.partial(dot_product_attention, implementation=implementation)
    return jax.vmap(attend, (0, 0, None))(query, key, value)


def _shared_value_oracle(query: Any, key: Any, value: Any) -> Any:
    out, plain = oracle.dot_product_attention(query, key, np.stack([value] * len(query)))

    def pullback(cotangent: np.ndarray) -> dict[str, Sum]:
        gradients = plain(cotangent)
        return gradients | {"value": gradients["value"].summed_to(value.shape)}

    return out, pullback


def _jacobian(query: Any, **arguments: Any) -> Any:
    return jax.jacrev(functools.partial(dot_product_attention, **arguments))(query)


def _jacobian_oracle(**arguments: Any) -> Any:
    out, pullback = oracle.dot_product_attention(**arguments)
    rows = [pullback(unit.reshape(out.shape))["query"] for unit in np.eye(out.value.size)]
    stacked = Sum(np.stack([row.value for row in rows]), np.stack([row.terms for row in rows]))
    return stacked.reshape(*out.shape, *arguments["query"].shape), None


_BIAS_SHAPES = ((), (2, 1, 1, 100), (1, 4, 70, 1), (2, 1, 70, 100), (4, 70, 100))

CASES = [
    *case("causal", (2, 192, 192, 4, 2, 80), is_causal=True).in_dtypes(),
    *case(
        "every_option",
        (2, 70, 100, 6, 2, 24),
        value_size=40,
        bias=normal(1, 6, 70, 100, dtype="float32"),
        mask=_mask(2, 1, 70, 100),
        scale=0.3,
        is_causal=True,
        local_window_size=50,
        query_offset=20,
        query_seq_lengths=_ints(70, 33),
        key_value_seq_lengths=_ints(80, 100),
        logits_soft_cap=4.0,
        dropout_rate=0.1,
        dropout_key=_KEY,
        segment_ids=(_segments((30, 40), (70,)), _segments((50, 50), (100,))),
        sinks=normal(6),
        return_residual=True,
    ).in_dtypes(),
    *_for_few_and_many("few_queries", 3),
    *_for_few_and_many("many_queries", 150),
    case("short_sequences", (3, 16, 21, 2, 2, 32), value_size=16, bias=normal(1, 2, 16, 21)),
    case("one_token", (1, 1, 1, 1, 1, 1)),
    case("length_1025", (1, 1025, 1025, 1, 1, 24), is_causal=True),
    case("length_4092", (1, 9, 4092, 1, 1, 24)),
    case("head_size_256", (1, 65, 97, 3, 3, 256), value_size=129),
    *case(
        "long_cache",
        (1, 1, 4092, 8, 1, 80),
        is_causal=True,
        query_offset=4000,
        sinks=normal(8),
        return_residual=True,
        gradients=False,
    ).in_dtypes(),
    *(
        case(f"groups_of_{group}", (3, 1, 131, 2 * group, 2, size), gradients=False)
        for group, size in ((1, 256), (3, 64), (5, 17), (7, 128), (9, 32))
    ),
    case(
        "logits_far_below_zero",
        (1, 192, 192, 1, 1, 16),
        query=_far_below_zero,
        key=normal(1, 192, 1, 16, mean=1, std=0.05),
        mask=_mask(192, 192),
        condition=10,  # a float32 logit of -100 is itself only good to 64 roundings
    ),
    case(
        "nan_in_all_the_padding",
        (2, 20, 30, 2, 1, 8),
        **_cache(2, 30, 1, 8, _ints(30, 11)),
        query=edited(normal(2, 20, 2, 8), np.s_[1, 7:], np.inf),
        bias=edited(
            edited(normal(2, 1, 20, 30), np.s_[1, :, 7:], np.nan), np.s_[1, ..., 11:], np.nan
        ),
        query_seq_lengths=_ints(20, 7),
        scale=normal(mean=0.3, std=0, dtype="float32"),
        sinks=normal(2),
        logits_soft_cap=2.0,
        padding=np.s_[1, 7:],
    ),
    case("window_of_one", (1, 70, 70, 2, 2, 8), local_window_size=(0, 0)),
    case("key_lengths_alone", (3, 20, 100, 2, 1, 8), key_value_seq_lengths=_ints(96, 0, 100)),
    *case("mask_of_runs", (2, 71, 301, 2, 1, 17), mask=_runs(2, 2, 71, 301)).in_dtypes(FLOATS[:2]),
    case("mask_of_runs_with_a_gap", (1, 70, 301, 2, 1, 8), mask=_runs(70, 301, gap=slice(99, 101))),
    case("few_queries_mask_of_runs", (9, 1, 301, 2, 1, 8), mask=_runs(9, 1, 1, 301)),
    case("key_mask", (2, 20, 100, 2, 1, 8), mask=_mask(2, 1, 1, 100)),
    case("query_mask", (2, 20, 100, 2, 1, 8), mask=_mask(20, 1), query_offset=-7, is_causal=True),
    case("packed", (2, 300, 300, 2, 1, 8), segment_ids=_segments((1, 130, 150, 19), (256, 44))),
    case(
        "wild_positions",
        (4, 20, 30, 2, 1, 8),
        is_causal=True,
        query_offset=_ints(2**31 - 1, -(2**31), 3, 3),
        query_seq_lengths=_ints(2**31 - 1, 20, -1, 20),
        key_value_seq_lengths=_ints(2**31 - 1, 30, 30, -(2**31)),
    ),
    *case(
        "learned_buckets",
        (2, 256, 384, 2, 2, 64),
        score_mod=variants.buckets(2),
        mask_mod=variants.GLOBAL_AND_LOCAL,
    ).in_dtypes(FLOATS[:2]),
    case(
        "mods_beside_masks",
        (2, 70, 300, 6, 2, 8),
        score_mod=variants.buckets(6),
        mask_mod=variants.GLOBAL_AND_LOCAL,
        mask=_mask(2, 1, 70, 300),
        query_offset=_ints(200, 0),
        **_cache(2, 300, 2, 8, _ints(260, 50)),
    ),
    *case(
        "every_mod",
        (2, 20, 40, 2, 1, 8),
        bias=normal(1, 2, 20, 40, dtype="float32"),
        logits_soft_cap=2.0,
        score_mod=variants.gated(2, 20, 40, 2),
        mask_mod=variants.GLOBAL_AND_LOCAL,
        dropout_mod=variants.bernoulli(2, 2, 20, 40),
    ).in_dtypes(("float32", "bfloat16")),
    case(
        "mods_with_no_keys",
        (2, 3, 0, 2, 1, 8),
        score_mod=variants.alibi(2),
        mask_mod=variants.CAUSAL,
    ),
    case(
        "many_short_sequences",
        (300, 7, 7, 4, 4, 32),
        bias=normal(4, 7, 7),
        mask=_mask(300, 1, 1, 7),
    ),
    case("no_keys", (2, 3, 0, 2, 1, 8), sinks=normal(2), return_residual=True),
    *(
        case(
            "bias_" + ("x".join(map(str, shape)) or "scalar"),
            (2, 70, 100, 4, 2, 8),
            bias=normal(*shape),
        )
        for shape in _BIAS_SHAPES
    ),
    dataclasses.replace(
        case("vmap_with_shared_value", (3, 10, 12, 2, 1, 8), value=normal(12, 1, 8)),
        function=_shared_value,
        oracle=_shared_value_oracle,
    ),
    dataclasses.replace(
        case("jacrev", (1, 3, 5, 2, 1, 4), is_causal=True, gradients=False),
        function=_jacobian,
        oracle=_jacobian_oracle,
    ),
]
