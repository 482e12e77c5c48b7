"""The conformance cases of the ops that have a TPU kernel, by name, and a few more."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from portakern._backends import tpu
from portakern._ops.attention import cases as attention
from portakern._ops.attention import variants
from portakern._ops.cross_entropy import cases as cross_entropy
from portakern._ops.matmul import cases as matmul
from portakern._ops.paged import cases as paged
from portakern._trials.case import edited, normal
from portakern.testing import _cases

SHARED = {repr(case): case for kernel in tpu.load().kernels for case in _cases.CASES[kernel.op]}


def _without_bias(name, queries):
    """The shared cases have sinks and a cap only beside a bias, which the kernels decline."""
    query_ids = np.int32([[5] * (queries - 2) + [7, 0], [0] * queries])  # no key is in 7
    key_ids = np.int32([np.repeat([5, -1, 0, 5], [128, 69, 3, 100]), [0] * 300])
    return attention.case(
        name,
        (2, queries, 300, 3, 3, 24),
        segment_ids=(query_ids, key_ids),
        sinks=normal(3, mean=2),
        logits_soft_cap=1.5,
        return_residual=True,
    )


def _gated(name, queries, **options):
    """It reads rows, columns, pairs and a scalar. The shared case has a bias beside them."""
    return attention.case(
        name,
        (2, queries, 260, 2, 1, 8),
        score_mod=variants.gated(2, queries, 260, 2),
        mask_mod=variants.documents(2, 260),
        logits_soft_cap=3.0,
        sinks=normal(2),
        **options,
    )


def _without_nan(case):
    """The kernel gets NaN in whole blocks that are hidden, and passes only if it skips them."""

    def oracle(**arguments):
        return case.oracle(**jax.tree.map(_cleared, arguments))

    return dataclasses.replace(case, oracle=oracle)


def _cleared(leaf):
    return np.nan_to_num(leaf) if isinstance(leaf, np.ndarray) else leaf


def _with_a_gap(name, queries, **options):
    case = attention.case(
        name,
        (1, queries, 650, 2, 1, 8),
        value=edited(normal(1, 650, 1, 8), np.s_[:, 128:512], np.nan),
        score_mod=variants.buckets(2),
        mask_mod=variants.GLOBAL_AND_LOCAL,
        query_offset=650 - queries,
        **options,
    )
    return _without_nan(case)


def _pages_with_a_gap():
    """Sequence 1's pages from 2 to 5 lie between the first keys and the window."""
    batch = paged.Batch([40, 140], [9, 11], padding=3)

    def cache(draw):
        made = batch.cache(draw)
        made.values[draw.made["page_table"][1, 2:6]] = np.nan
        return made

    mods = {"score_mod": variants.alibi(4), "mask_mod": variants.GLOBAL_AND_LOCAL}
    return _without_nan(paged.attend("alibi_round_a_gap", batch, cache=cache, **mods))


# It is NaN where the key is hidden, and query 2 has only the lowest float, as in Transformers.
_LOWEST = np.finfo(np.float32).min
_ROOTS = variants.Variant(
    lambda _, score, b, h, q, k: jnp.where(q == 2, _LOWEST, score * jnp.sqrt(q - k + 1) / 8),
    lambda _, x, b, h, q, k: (
        np.where(q == 2, _LOWEST, x * (slope := np.sqrt(np.maximum(q - k + 1, 0)) / 8)),
        slope * (q != 2),
        {},
    ),
)


def dense(heads, queries, keys):
    """A mask that is an array of pairs, but for some keys of each head."""

    def function(a, b, h, q, k):
        return a["pairs"][q, k] & a["keys"][h, k]

    shapes = {"pairs": (queries, keys), "keys": (heads, keys)}
    makers = {n: lambda draw, s=s: draw.rng.random(s) < 0.7 for n, s in shapes.items()}
    return variants.Variant(function, function, makers)


_OWN = (
    _without_bias("segments_sinks_and_cap_alone", 150),
    _without_bias("decoding_segments_sinks_and_cap_alone", 3),
    attention.case(
        "dense_mask", (1, 20, 260, 2, 2, 8), mask_mod=dense(2, 20, 260), gradients=False
    ),
    _gated("gated_scores_alone", 130),
    _gated("decoding_gated_scores_alone", 3, gradients=False),
    _with_a_gap("buckets_round_a_gap", 130),
    _with_a_gap("decoding_buckets_round_a_gap", 2, gradients=False),
    attention.case(
        "neighbours", (1, 200, 200, 1, 1, 8), mask_mod=variants.NEIGHBOURS, gradients=False
    ),
    attention.case("lowest_fill", (1, 20, 20, 1, 1, 8), score_mod=_ROOTS, mask_mod=variants.CAUSAL),
    _pages_with_a_gap(),
    paged.attend("documents", paged.Batch([40, 75], [1, 11]), mask_mod=variants.documents(2, 80)),
    matmul.case("several_blocks", (130, 300, 523), "int4", gradients=True),
    cross_entropy.case("several_blocks", (300, 150, 523), label_smoothing=0.1),
)
CASES = SHARED | {repr(case): case for case in _OWN}
