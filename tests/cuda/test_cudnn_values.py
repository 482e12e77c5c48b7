"""What we give cuDNN and make of its answers, against the oracle, with a stand-in for cuDNN."""

import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest
from cuda import cudnn_stand_in
from cuda.chips import A100
from cuda.on_cpu import on_cpu, outcome_of

import portakern as pk
from portakern._ops.attention import mods
from portakern._ops.attention.cases import CASES, case
from portakern._trials.case import edited, normal

SHAPE = (3, 21, 33, 4, 2, 16)


def ints(*values):
    return np.array(values, np.int32)


def nan_past(lengths, length, heads):
    return edited(normal(3, length, heads, 16), np.arange(length) >= lengths[:, None], np.nan)


def padded(name, queries, keys, **options):
    arrays = {"key": nan_past(keys, 33, 2), "value": nan_past(keys, 33, 2)}
    lengths = {"query_seq_lengths": queries, "key_value_seq_lengths": keys}
    return case(name, SHAPE, **arrays, **lengths, return_residual=True, **options)


_LEFT_PADDING = (np.arange(33) >= ints(0, 7, 33)[:, None])[:, None, None]
_SLOPES = (np.float32([1, 0.5, 0.25, 0.01])[:, None, None] * np.arange(1000, 1033)).astype("f4")
OWN = [
    padded("lengths", ints(21, 0, 5), ints(0, 33, 9)),
    padded("window_past_the_keys", ints(21, 21, 3), ints(4, 33, 40), local_window_size=(3, 0)),
    padded("lengths_and_bias", ints(20, 21, 1), ints(32, 1, -4), bias=normal(3, 1, 21, 33)),
    case("left_padding", SHAPE, mask=_LEFT_PADDING, is_causal=True, return_residual=True),
    case("far_alibi", SHAPE, bias=_SLOPES, is_causal=True, return_residual=True),
    case("prompt_in_a_cache", SHAPE, is_causal=True, query_offset=ints(0, 5, -3)),
    case("two_sided_window", SHAPE, local_window_size=(2, 5)),
    case("window_behind_the_query", SHAPE, local_window_size=(6, -2), is_causal=True),
    case("causal_with_more_queries", (1, 33, 21, 2, 2, 8), is_causal=True),
    case("odd_heads", (1, 9, 9, 2, 1, 20), value_size=7, is_causal=True),
]


def narrowed(shared):
    """The case less what cuDNN does not take."""
    dropped = ("sinks", "logits_soft_cap", "dropout_rate", "dropout_key", "scale")
    arguments = {name: a for name, a in shared.arguments.items() if name not in dropped}
    wrt = tuple(name for name in shared.wrt if name in arguments)
    return dataclasses.replace(shared, dtype="bfloat16", arguments=arguments, wrt=wrt)


def is_taken(shared):
    made = shared.draw().made
    has_mods = any(name in made for name in mods.NAMES)
    return min(made["query"].shape[-3], made["key"].shape[-3]) > 1 and not has_mods


SHARED = [narrowed(c) for c in CASES if c.dtype == "float32" and is_taken(c)]


@pytest.fixture
def calls():
    version = mock.patch.object(cudnn_stand_in.binding, "check_cudnn_version", return_value=9_12_00)
    with version, cudnn_stand_in.installed() as mocks:
        yield mocks


def with_marks(cases, usual):
    return [
        pytest.param(c, id=repr(c), marks=[] if usual(c) else [pytest.mark.thorough]) for c in cases
    ]


@pytest.mark.parametrize(
    "case",
    [
        *with_marks([c for own in OWN for c in own.in_dtypes(["bfloat16"])], lambda c: True),
        *with_marks([c for own in OWN for c in own.in_dtypes(["float16"])], lambda c: False),
        *with_marks(SHARED, lambda c: c.name.startswith(("few_queries_b", "few_queries_h"))),
    ],
)
def test_values_and_gradients(case, calls):
    outcome = outcome_of(case, "cudnn", A100)
    assert outcome.passed, outcome
    forward, backward = calls
    assert forward.called
    # An A100 has no backward pass for heads of 256, so the portable one runs.
    assert backward.called == (case.name != "head_size_256")


@pytest.mark.usefixtures("calls")
def test_nan_in_padded_queries_and_their_cotangents_reaches_nothing():
    lengths = ints(6, 2, 0)
    arrays = np.random.default_rng(0).normal(size=(4, 3, 6, 2, 8)).astype(np.float16)
    is_padding = (np.arange(6) >= lengths[:, None])[..., None, None]
    with on_cpu("cudnn", A100) as name:
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}

        @jax.jit
        def results(cotangent, *inputs):
            def attend(*inputs):
                return pk.dot_product_attention(*inputs, **options, implementation=name)

            out, pullback = jax.vjp(attend, *inputs)
            return out, *pullback(cotangent)

        spoilt, clean = (np.array(results(*np.where(is_padding, x, arrays))) for x in (np.nan, 0))
    assert np.isfinite(spoilt).all()
    np.testing.assert_array_equal(spoilt, clean)
    assert not (spoilt * is_padding).any()
