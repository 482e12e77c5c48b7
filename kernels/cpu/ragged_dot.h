// Matmuls over groups of rows.
#pragma once

#include <vector>

#include "matmul.h"

namespace portakern {

// Sizes are data: a negative one counts as 0, and the groups stop at `rows`.
std::vector<Range> GroupRanges(const int32_t* sizes, int64_t count, int64_t rows);

// Group e's rows meet weights.Expert(e). Rows past the last group give 0.
void RaggedDot(const Workers& workers, Matrix x, int64_t rows, const std::vector<Range>& groups,
               const Weight& weights, bool as_int8, Matrix out);

// out[e] = x[group e]^T * d_out[group e], for contiguous x and d_out.
void RaggedWeightGradient(const Workers& workers, Matrix x, Matrix d_out,
                          const std::vector<Range>& groups, Rounding rounding, Floats out);

}  // namespace portakern
