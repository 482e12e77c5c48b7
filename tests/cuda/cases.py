"""The conformance cases in 16 bits, by name."""

import dataclasses

from portakern.testing._cases import CASES

# Most shared cases are in float32, which these kernels decline. These ones reach code or data
# that no 16-bit case does, so they run in bfloat16 as well.
NARROWED = {
    "dot_product_attention": {
        "few_queries_nan_past_the_length": False,
        "many_queries_nan_past_the_length": True,
        "many_queries_window_and_traced_scale": False,
        "few_queries_segments_sinks_and_cap": False,
        "many_queries_segments_sinks_and_cap": True,
        "head_size_256": True,
        "groups_of_5": False,
        "wild_positions": False,
        "few_queries_dropout": False,
        "many_queries_dropout": True,
        "many_queries_huge_bias_on_a_row": True,
        "many_queries_image_offsets_and_neighbours": True,
        "many_queries_finite_fill_and_the_codes_dropout": True,
        "mask_of_runs_with_a_gap": True,
        "bias_2x1x1x100": True,
    },
    "paged_attention": {"pages_of_one": False, "gated_scores_in_documents": False},
    "matmul": {"smallest_fp8_e4m3_1_rows": False},
    "gated_mlp": {},
    "ragged_dot": {
        "only_empty_groups": True,
        "sizes_beyond_the_rows": True,
        "nan_past_the_last_group": True,
        "one_large_group": True,
        "one_row_among_many_groups": False,
        "large_int4": False,
    },
}


def narrowed(op, name, with_gradients):
    """The case in bfloat16, less the traced scale that the kernels decline."""
    (case,) = (case for case in CASES[op] if (case.name, case.dtype) == (name, "float32"))
    arguments = {k: v for k, v in case.arguments.items() if k != "scale"}
    wrt = tuple(name for name in case.wrt if with_gradients and name in arguments)
    return dataclasses.replace(case, dtype="bfloat16", arguments=arguments, wrt=wrt)


SHARED = {repr(case): case for op in NARROWED for case in CASES[op] if case.dtype.endswith("16")}
EXTRA = {
    repr(case): case
    for op, names in NARROWED.items()
    for case in (narrowed(op, *entry) for entry in names.items())
}
