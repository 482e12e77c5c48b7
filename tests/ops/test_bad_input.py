"""Wrong arguments raise when tracing, with the argument's name and what would work."""

import re

import jax
import numpy as np
import pytest

import portakern as pk


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def ints(*shape):
    return np.ones(shape, np.int32)


KEY = ones(2, 7, 2, 8)
GOOD = {
    pk.dot_product_attention: {"query": ones(2, 5, 4, 8), "key": KEY, "value": KEY},
    pk.rms_norm: {"x": ones(3, 8)},
    pk.layer_norm: {"x": ones(3, 8)},
    pk.rope: {"x": ones(2, 5, 4, 8), "positions": ints(5)},
    pk.matmul: {"x": ones(3, 8), "w": ones(8, 4)},
    pk.gated_mlp: {"x": ones(3, 8), "gate": ones(8, 6), "up": ones(8, 6), "down": ones(6, 4)},
    pk.ragged_dot: {"lhs": ones(3, 8), "rhs": ones(2, 8, 4), "group_sizes": ints(2)},
    pk.linear_cross_entropy: {"x": ones(3, 8), "w": ones(8, 4), "labels": ints(3)},
    pk.depthwise_conv: {"x": ones(2, 5, 8), "w": ones(3, 8)},
    pk.group_norm: {"x": ones(2, 5, 8), "groups": 2},
    pk.linear_scan: {"decay": ones(8), "x": ones(2, 5, 8)},
    pk.selective_scan: {
        **dict.fromkeys(("x", "step"), ones(2, 5, 8)),
        "a": ones(8, 3),
        **dict.fromkeys(("b", "c"), ones(2, 5, 3)),
    },
    pk.hadamard: {"x": ones(3, 8), "block_size": 4},
    pk.gated_delta_rule: {
        **dict.fromkeys(("query", "key"), KEY),
        "value": ones(2, 7, 4, 3),
        **dict.fromkeys(("log_decay", "beta"), ones(2, 7, 4)),
    },
    pk.quantize: {"w": ones(8, 4), "format": "int4"},
}
BAD = {
    pk.dot_product_attention: [
        ({"query": "text"}, "query must be an array, got str"),
        ({"query": ints(2, 5, 4, 8)}, "query must be float32, bfloat16, float16 or float64"),
        ({"query": ones(1, 2, 5, 4, 8)}, "query must have up to 4 dimensions"),
        ({"key": ones(2, 7, 3, 8)}, "key has 3 heads, which does not divide query's 4"),
        ({"key": ones(2, 7, 2, 9)}, "key must have query's batch size and head size"),
        ({"key": KEY.astype(np.float16)}, "key must have query's dtype, float32"),
        ({"value": ones(2, 6, 2, 8)}, "value must have key's batch size, length and heads"),
        ({"bias": ones(2, 5, 7)}, "bias must broadcast to (2, 4, 5, 7)"),
        ({"mask": ones(5, 7)}, "mask must hold booleans"),
        ({"scale": np.nan}, "scale must be a finite Python number"),
        ({"scale": 10**400}, "scale must be a finite Python number"),
        ({"is_causal": "yes"}, "is_causal must be True or False"),
        ({"query_seq_lengths": ints(3)}, "query_seq_lengths must have shape (2,)"),
        ({"key_value_seq_lengths": ones(2)}, "key_value_seq_lengths must hold integers"),
        ({"query_offset": 1.5}, "query_offset must hold integers"),
        ({"local_window_size": (1, 2, 3)}, "local_window_size must be an integer, a (left, right)"),
        ({"logits_soft_cap": 0}, "logits_soft_cap must be a finite Python number above 0"),
        ({"dropout_rate": 1}, "dropout_rate must be at least 0 and below 1"),
        ({"dropout_rate": 0.1}, "needs a dropout_key"),
        ({"dropout_rate": 0.1, "dropout_key": ones(2)}, "dropout_key must be one random key"),
        (
            {"dropout_rate": 0.1, "dropout_key": ones(3, dtype=np.uint32)},
            "dropout_key must be one random key",
        ),
        ({"segment_ids": ints(2, 5)}, "pass a pair if lengths differ"),
        ({"segment_ids": np.int64([[0, 2**32]])}, "segment_ids must fit in int32"),
        ({"sinks": ones(2)}, "sinks must have shape (4,)"),
        ({"implementation": "fast"}, "The known ones are xla, native"),
    ],
    pk.rms_norm: [
        ({"x": 1.0}, "x must have shape [..., D]"),
        ({"scale": ones(3)}, "scale must have shape (8,)"),
        ({"epsilon": -1}, "epsilon must be a finite Python number of at least 0"),
    ],
    pk.layer_norm: [
        ({"x": ints(3, 8)}, "x must be float32"),
        ({"bias": ones(1, 8)}, "bias must have shape (8,)"),
    ],
    pk.rope: [
        ({"x": ones(5, 4, 8)}, "x must be (batch, length, heads, head_dim)"),
        ({"x": ones(2, 5, 4, 7)}, "rotary_dim must be even"),
        ({"positions": ints(3, 5)}, "positions must have shape (5,) or (2, 5)"),
        ({"rotary_dim": 10}, "at most the head size, 8"),
        ({"base": 1}, "base must be a finite Python number above 1"),
        ({"base": 500, "scaling": {"rope_theta": 100}}, "give only one of them"),
        ({"scaling": "yarn"}, "scaling must be a mapping"),
        ({"scaling": {"rope_type": "dynamic"}}, "supported are default, linear, llama3, yarn"),
        ({"scaling": {"rope_type": "linear"}}, "needs factor"),
        ({"scaling": {"factor": 2}}, "cannot honour factor"),
        ({"scaling": {"type": "linear", "factor": 0}}, "scaling['factor'] must be"),
    ],
    pk.matmul: [
        ({"x": 2.0}, "x must have shape [..., K]"),
        ({"w": ones(4, 8)}, "w must have shape (8, N)"),
        ({"w": ones(8, 4, dtype=np.int8)}, "w must be float32"),
        ({"w": None}, "w must be an array"),
        ({"input_format": "int4"}, "input_format must be None or one of int8, fp8"),
    ],
    pk.gated_mlp: [
        ({"gate": ones(7, 6)}, "gate must have shape (8, N)"),
        ({"up": ones(8, 5)}, "up must have the shape of gate"),
        ({"down": ones(4, 6)}, "down must have shape (6, N)"),
        ({"activation": jax.nn.silu}, "activation must be one of silu, gelu, gelu_exact, relu"),
    ],
    pk.ragged_dot: [
        ({"lhs": ones(8)}, "lhs must have shape (M, K)"),
        ({"rhs": ones(8, 4)}, "rhs must have shape (E, 8, N)"),
        ({"group_sizes": ones(2)}, "group_sizes must hold integers"),
        ({"group_sizes": ints(3)}, "group_sizes must have shape (2,)"),
    ],
    pk.linear_cross_entropy: [
        ({"w": ones(8, 0)}, "w must have at least one column"),
        ({"labels": ones(3)}, "labels must hold integers"),
        ({"labels": ints(4)}, "labels must have shape (3,)"),
        ({"reduction": "max"}, "reduction must be one of mean, sum, none"),
        ({"ignore_index": 2**31}, "ignore_index must be a 32-bit integer"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        ({"z_loss": -1}, "z_loss must be a finite Python number"),
    ],
    pk.depthwise_conv: [
        ({"x": ones(5, 8)}, "x must have shape [B, *space, C], with 1 to 3 spatial axes"),
        ({"x": ints(2, 5, 8)}, "x must be float32"),
        ({"w": ones(3, 1, 8)}, "w must have shape [*window, 8]"),
        ({"w": ones(3, 4)}, "w must have shape [*window, 8]"),
        ({"w": ones(0, 8)}, "with a positive size for each spatial axis"),
        ({"strides": 0}, "strides must be a positive integer"),
        ({"strides": 1.0}, "strides must be a positive integer"),
        ({"dilation": (1, 1)}, "dilation must be a positive integer, or one for each of x's 1"),
        ({"padding": "FULL"}, "padding must be one of SAME, VALID, CAUSAL"),
        ({"padding": (2, 0)}, "as in [(1, 0)]; got (2, 0)"),
        ({"padding": -3}, "padding must not crop more than x (2, 5, 8) has"),
    ],
    pk.group_norm: [
        ({"x": ones(8)}, "x must have shape [B, *space, C], got (8,)"),
        ({"x": ints(2, 5, 8)}, "x must be float32"),
        ({"groups": 3}, "groups is 3, which does not divide the 8 channels"),
        ({"groups": 0}, "groups must be a positive Python integer"),
        ({"groups": 2.0}, "groups must be a positive Python integer"),
        ({"scale": ones(2)}, "scale must have shape (8,)"),
        ({"epsilon": -1}, "epsilon must be a finite Python number"),
    ],
    pk.linear_scan: [
        ({"x": ones(8)}, "x must have at least 2 dimensions"),
        ({"x": ints(2, 5, 8)}, "x must be float32"),
        ({"decay": ones(8, dtype=np.complex64)}, "decay must be float32"),
        ({"decay": ones(2, 5)}, "decay must broadcast to x (2, 5, 8)"),
        ({"decay": ones(1, 2, 5, 8)}, "decay must broadcast to x (2, 5, 8)"),
        ({"state": ones(8)}, "state must have shape (2, 8)"),
        ({"reverse": "yes"}, "reverse must be True or False"),
    ],
    pk.selective_scan: [
        ({"x": ones(5, 8)}, "x and a must have 3 and 2 dimensions"),
        ({"a": ones(3, 8)}, "and the same channels. Got x (2, 5, 8) and a (3, 8)"),
        ({"step": ones(2, 5, 1)}, "step must have shape (2, 5, 8)"),
        ({"b": ints(2, 5, 3)}, "b must be float32"),
        ({"c": ones(2, 3, 5)}, "c must have shape (2, 5, 3)"),
        ({"state": ones(2, 3, 8)}, "state must have shape (2, 8, 3)"),
        ({"lengths": ones(2)}, "lengths must hold integers"),
        ({"lengths": 3}, "lengths must have shape (2,)"),
    ],
    pk.hadamard: [
        ({"block_size": 3}, "block_size must be a power of two from 2 to 512"),
        ({"block_size": 16}, "does not divide the last axis of x, 8"),
    ],
    pk.gated_delta_rule: [
        ({"value": ones(2, 7, 3, 3)}, "key has 2 heads, which does not divide value's 3"),
        ({"key": ones(7, 2, 8)}, "key and value must have 4 dimensions"),
        ({"query": ones(2, 7, 4, 8)}, "query must have shape (2, 7, 2, 8)"),
        ({"log_decay": ones(2, 7, 4, 8)}, "log_decay must have shape (2, 7, 4)"),
        ({"beta": ints(2, 7, 4)}, "beta must be float32"),
        ({"state": ones(2, 4, 3, 8)}, "state must have shape (2, 4, 8, 3)"),
        ({"lengths": ones(2)}, "lengths must hold integers"),
        ({"lengths": 3}, "lengths must have shape (2,)"),
        ({"scale": "1"}, "scale must be a finite Python number"),
    ],
    pk.quantize: [
        ({"format": "int9"}, "format must be one of int1, int2"),
        ({"group_size": (1, 2, 3)}, "a pair of them, 'channel', 'tensor' or None"),
        ({"zero_point": True}, "zero_point must be None, 'integer' or 'float'"),
        ({"format": "nf4", "zero_point": "float"}, "zero_point needs one of int1 to int8"),
        ({"second_level": 1}, "second_level must be True or False"),
        ({"format": "mxfp4", "second_level": True}, "second_level does not go with mxfp4"),
        ({"rotation": 3}, "rotation must be a power of two"),
        ({"rotation": 16}, "does not divide the weight's rows, 8"),
        ({"w": ones(8)}, "w must be floats of shape [..., K, N]"),
        ({"w": ints(8, 4)}, "w must be floats"),
        ({"group_size": 0}, "group_size must be a positive integer"),
    ],
}


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        pytest.param(op, changes, message, id=f"{op.__name__}-{'-'.join(changes)}")
        for op, cases in BAD.items()
        for changes, message in cases
    ],
)
def test_a_wrong_argument_is_named(op, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax.eval_shape(lambda: op(**GOOD[op] | changes))


def test_a_strict_implementation_raises_with_the_kernels_reason():
    w = pk.quantize(ones(48, 4), "int8", group_size=24)
    with pytest.raises(ValueError, match=r"implementation='native' cannot run.*not 24"):
        pk.matmul(ones(3, 48), w, implementation="native")
