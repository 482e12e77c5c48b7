// The sweep over a linear layer's logits that portakern/_ops/cross_entropy/loss.py describes.
#pragma once

#include "matmul.h"

namespace portakern {

struct LogitSweep {
  Matrix x;
  int64_t tokens = 0;
  Weight weight;
  const int32_t* labels = nullptr;
  float soft_cap = 0;                        // 0 is none
  bool extended = false;                     // adds two statistics and one coefficient
  const float* coefficients = nullptr;       // [tokens, 4 or 5]; null if no gradient is wanted
  Rounding x_rounding{}, weight_rounding{};  // of the two gradients' products
  bool in_bfloat16 = false;                  // whether the logits' gradient must be rounded to that

  float* statistics = nullptr;  // [tokens, 3 or 5]
  float* d_x = nullptr;         // null if it is not wanted
  float* d_weight = nullptr;    // likewise; laid out as the weight is stored

  int64_t StatisticCount() const { return extended ? 5 : 3; }
  int64_t CoefficientCount() const { return extended ? 5 : 4; }
};

void SweepLogits(const Workers& workers, const LogitSweep& sweep);

}  // namespace portakern
