// Keeps sums of very many terms accurate, at no cost to those of few.
#pragma once

#include <utility>
#include <vector>

#include "buffers.h"

namespace portakern {

// A float32 sum drifts once its terms are tiny beside it: by up to 1e-5 after this many additions,
// and 1e-2 after a million.
constexpr int64_t kMostAdditions = 1024;

// Watches an array of running sums, and now and then moves them into doubles.
class LongSums {
 public:
  LongSums() = default;
  LongSums(float* sums, int64_t count, int64_t steps_per_move = kMostAdditions)
      : sums_(sums), count_(count), steps_per_move_(steps_per_move) {}

  // Call this before each step that adds to the sums.
  void Step() {
    if (steps_++ < steps_per_move_) return;
    steps_ = 1;
    moved_.resize(count_);
    for (int64_t i = 0; i < count_; ++i) moved_[i] += std::exchange(sums_[i], 0.0F);
  }

  // Leaves the whole sums in the array.
  void Finish() {
    for (size_t i = 0; i < moved_.size(); ++i) sums_[i] = static_cast<float>(moved_[i] + sums_[i]);
    moved_ = std::vector<double>();
  }

 private:
  float* sums_ = nullptr;
  int64_t count_ = 0, steps_per_move_ = 0, steps_ = 0;
  std::vector<double> moved_;
};

}  // namespace portakern
