"""The conformance cases in the TPU interpreter."""

import multiprocessing
import re

import pytest
from tpu import interpreter
from tpu.cases import CASES, SHARED

DECLINES = (
    "it does not take (bias|mask|dropout_key|dropout_rate|transposed|extended|compute_format)\\b",
    "its score_mod cannot index an array",
    "it takes bfloat16 and float32, not float16",
    "it takes no empty array",
    "it takes quantized weights",
    "it takes formats of 4 and 8 bits",
    "it would copy every weight",
    "it takes pages of a multiple of 16",
)
QUICK = (
    "dot_product_attention_groups_of_3_float32",
    "matmul_int4_gradient_bfloat16",
    "linear_cross_entropy_values_only_float32",
)
# A chip's own blocks hold most cases whole. These make every loop and grid axis take several steps.
SMALL_BLOCKS = {
    "block_rows": 128,
    "block_keys": 128,
    "span": 256,
    "decode_block": 128,
    "block_columns": 256,
    "batch_tokens": 256,
    "step_pages": 2,
    "height": 4,
    "most_depth": 128,
}
CUT_SMALL = (
    "dot_product_attention_packed_float32",
    "dot_product_attention_many_queries_window_and_traced_scale_float32",
    "dot_product_attention_segments_sinks_and_cap_alone_float32",
    "dot_product_attention_decoding_segments_sinks_and_cap_alone_float32",
    "dot_product_attention_gated_scores_alone_float32",
    "dot_product_attention_decoding_gated_scores_alone_float32",
    "dot_product_attention_buckets_round_a_gap_float32",
    "dot_product_attention_decoding_buckets_round_a_gap_float32",
    "dot_product_attention_neighbours_float32",
    "dot_product_attention_dense_mask_float32",
    "dot_product_attention_lowest_fill_float32",
    "paged_attention_prompts_and_tokens_float32",
    "paged_attention_alibi_round_a_gap_float32",
    "paged_attention_documents_float32",
    "matmul_several_blocks_float32",
    "ragged_dot_one_large_group_float32",
    "linear_cross_entropy_several_blocks_float32",
)


@pytest.fixture(scope="module")
def interpret():
    """In a process of its own, since the interpreter needs a backend that is set up for it."""
    with multiprocessing.get_context("spawn").Pool(1, interpreter.prepare_process) as pool:
        yield lambda *arguments: pool.apply_async(interpreter.interpret, arguments).get(600)


def kernels_for(case):
    """The kernels that a case must run. Attention has two for its values."""
    if case.op == "dot_product_attention":
        backward = {"attention_backward"} if case.wrt or case.name == "jacrev" else set()
        backward |= {"attention_sums"} if "fill" in case.name else set()
        return [{forward} | backward for forward in ("attention", "attention_decode")]
    forward, *backward = {
        "paged_attention": ("attention_paged",),
        "matmul": ("matmul", "matmul_transposed"),
        "ragged_dot": ("ragged_dot", "ragged_dot_transposed", "ragged_dot_weight_gradient"),
        "linear_cross_entropy": ("cross_entropy", "cross_entropy_gradients"),
    }[case.op]
    return [{forward, *backward[: len(case.wrt)]}]


def check(name, report):
    assert report.passed, report.text
    assert report.kernels in kernels_for(CASES[name])


@pytest.mark.parametrize("name", QUICK)
def test_a_few_cases_pass(interpret, name):
    check(name, interpret(name))


@pytest.mark.thorough
@pytest.mark.parametrize("name", [n for n in SHARED if n not in QUICK])
def test_a_case_passes_or_is_declined_for_a_known_reason(interpret, name):
    report = interpret(name)
    if report.declined:
        assert any(re.match(reason, report.declined) for reason in DECLINES), report.text
    else:
        check(name, report)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CUT_SMALL)
def test_a_case_passes_in_small_blocks(interpret, name):
    check(name, interpret(name, SMALL_BLOCKS))
