"""Random shapes and options, against the oracles. The examples are the same in every run."""

import jax
import numpy as np
import pytest
from dispatch.helpers import QUICK
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from portakern._ops.attention import cases as attention
from portakern._ops.cross_entropy import cases as cross_entropy
from portakern._ops.gated_mlp import cases as gated_mlp
from portakern._ops.hadamard import cases as hadamard
from portakern._ops.matmul import cases as matmul
from portakern._ops.norms import cases as norms
from portakern._ops.ragged_dot import cases as ragged_dot
from portakern._ops.rope import cases as rope
from portakern._trials.case import FLOATS, normal
from portakern._trials.quantized import LEVELS
from portakern._trials.run import run_case
from portakern._trials.weights import Quantized


@st.composite
def quantized_kinds(draw):
    format = draw(st.sampled_from(list(LEVELS)))
    return Quantized(
        format,
        draw(st.sampled_from([32, 16, 48, 64, 96, 128, 4096])),
        draw(st.sampled_from(["bfloat16", "float16", "float32", "uint8"])),
        draw(st.sampled_from([None, "zero_points", "offsets"])) if "int" in format else None,
        outer=draw(st.booleans()),
    )


WEIGHTS = quantized_kinds() | st.sampled_from([None, "float32", "bfloat16", "float16"])


def sizes(*edges, most):
    """Any size, but often one beside the edge of a block."""
    return st.sampled_from([e + d for e in edges for d in (0, 1, -1)]) | st.integers(1, most)


def integers(draw, count, low, high):
    values = st.lists(st.integers(low, high), min_size=count, max_size=count)
    return np.array(draw(values), np.int32)


@st.composite
def attention_cases(draw):
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys = draw(sizes(2, 64, 128, most=140)), draw(sizes(96, 192, 256, most=600))
    heads = key_heads * group

    def broadcast():
        return [size if draw(st.booleans()) else 1 for size in (batch, heads, queries, keys)]

    def segments(length):
        return np.sort(np.random.default_rng(length).integers(0, 3, (batch, length), np.int32))

    makers = {
        "bias": lambda: normal(*broadcast()),
        "mask": lambda: attention._mask(*broadcast()),
        "scale": lambda: draw(st.sampled_from([0.05, -0.1, 0.0])),
        "is_causal": lambda: True,
        "query_seq_lengths": lambda: queries - integers(draw, batch, -2, queries + 2),
        "key_value_seq_lengths": lambda: keys - integers(draw, batch, -2, keys + 2),
        "local_window_size": lambda: (draw(st.integers(0, keys)), draw(st.integers(-2, 100))),
        "return_residual": lambda: True,
        "query_offset": lambda: integers(draw, batch, -queries, keys),
        "logits_soft_cap": lambda: draw(st.sampled_from([0.5, 50.0])),
        "dropout_rate": lambda: draw(st.sampled_from([0.1, 0.9])),
        "segment_ids": lambda: (segments(queries), segments(keys)),
        "sinks": lambda: normal(heads),
        "value_size": lambda: draw(st.integers(1, 70)),
    }
    options = {name: make() for name, make in makers.items() if draw(st.integers(0, 2)) == 2}
    shape = (batch, queries, keys, heads, key_heads, draw(st.integers(1, 70)))
    return attention.case("random", shape, dropout_key=np.uint32([1, keys]), **options)


@st.composite
def matmul_cases(draw):
    rows, weight = draw(sizes(2, 5, 12, 264, most=40)), draw(WEIGHTS)
    return matmul.case(
        "random",
        (rows, draw(sizes(32, 256, most=400)), draw(sizes(16, 256, 512, 1024, most=300))),
        weight,
        draw(st.sampled_from([None, "int8", "fp8"])),
        transposed=not isinstance(weight, Quantized) and draw(st.booleans()),
        gradients=draw(st.booleans()),
    )


@st.composite
def gated_mlp_cases(draw):
    return gated_mlp.case(
        "random",
        (draw(sizes(2, 5, most=30)), *(draw(sizes(32, 256, most=150)) for _ in range(3))),
        (*[draw(WEIGHTS)] * 2, draw(WEIGHTS)),
        draw(st.sampled_from([None, "int8"])),
        activation=draw(st.sampled_from(["silu", "gelu", "gelu_exact", "relu"])),
    )


@st.composite
def ragged_dot_cases(draw):
    rows = draw(sizes(2, 64, most=150))
    return ragged_dot.case(
        "random",
        (rows, draw(sizes(32, most=200)), draw(sizes(16, 128, most=150))),
        integers(draw, draw(st.integers(1, 6)), 0, rows // 2 + 1),
        draw(WEIGHTS),
        draw(st.sampled_from([None, "int8", "fp8"])),
    )


@st.composite
def loss_cases(draw):
    return cross_entropy.case(
        "random",
        (draw(sizes(2, 64, most=100)), draw(sizes(32, most=100)), draw(sizes(16, 512, most=700))),
        draw(WEIGHTS),
        reduction=draw(st.sampled_from(["mean", "sum", "none"])),
        ignore_index=draw(st.sampled_from([-100, 0])),
        label_smoothing=draw(st.sampled_from([0.0, 0.3])),
        z_loss=draw(st.sampled_from([0.0, 0.1])),
        logits_soft_cap=draw(st.sampled_from([None, 2.0])),
    )


@st.composite
def hadamard_cases(draw):
    size, leading = 2 ** draw(st.integers(1, 9)), draw(st.lists(st.integers(1, 5), max_size=2))
    return hadamard.case("random", (*leading, size * draw(st.integers(1, 3))), size)


@st.composite
def norm_cases(draw):
    op, size = draw(st.sampled_from(["rms_norm", "layer_norm"])), draw(st.integers(1, 300))
    names = ("scale", "bias") if op == "layer_norm" else ("scale",)
    leading = draw(st.lists(st.integers(1, 5), max_size=3))
    return norms.case(
        op,
        "random",
        x=normal(*leading, size, mean=draw(st.sampled_from([0, 30]))),
        epsilon=draw(st.sampled_from([1e-6, 0.1])),
        **{name: normal(size) for name in names if draw(st.booleans())},
    )


@st.composite
def rope_cases(draw):
    batch, length, heads = (draw(st.integers(1, 4)) for _ in range(3))
    size = draw(st.integers(2, 70))
    positions = integers(draw, batch * length, -1000, 2**21).reshape(batch, length)
    return rope.case(
        "random",
        (batch, length, heads, size),
        positions if draw(st.booleans()) else positions[0],
        interleaved=draw(st.booleans()),
        rotary_dim=2 * draw(st.integers(0, size // 2)),
        scaling=draw(st.sampled_from([None, *rope._SCALINGS.values()])),
    )


# Each example is compiled, and a native call compiles much sooner than a portable form.
@pytest.mark.parametrize(
    ("cases", "kernel", "examples"),
    [
        pytest.param(attention_cases, "native", 15, id="attention-native"),
        pytest.param(attention_cases, "xla", 3, id="attention-xla"),
        pytest.param(matmul_cases, "native", 20, id="matmul-native"),
        pytest.param(matmul_cases, "xla", 5, id="matmul-xla"),
        pytest.param(gated_mlp_cases, "native", 10, id="gated_mlp-native"),
        pytest.param(gated_mlp_cases, "xla", 3, id="gated_mlp-xla"),
        pytest.param(ragged_dot_cases, "native", 10, id="ragged_dot-native"),
        pytest.param(ragged_dot_cases, "xla", 3, id="ragged_dot-xla"),
        pytest.param(loss_cases, "native", 10, id="loss-native"),
        pytest.param(loss_cases, "xla", 3, id="loss-xla"),
        pytest.param(norm_cases, "native", 12, id="norms-native"),
        pytest.param(norm_cases, "xla", 5, id="norms-xla"),
        pytest.param(rope_cases, "xla", 5, id="rope-xla"),
        pytest.param(hadamard_cases, "xla", 4, id="hadamard-xla"),
    ],
)
def test_random_calls_match_the_oracle(cases, kernel, examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking would compile hundreds of programs
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(), st.sampled_from(FLOATS))
    def check(case, dtype):
        outcome = run_case(*case.in_dtypes([dtype]), kernel, "cpu", QUICK)
        assert outcome.passed, (outcome, jax.tree.map(np.shape, outcome.case.draw().made))

    check()
