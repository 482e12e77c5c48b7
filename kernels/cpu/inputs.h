// A batch of activations, in the form that one weight's kernel reads.
#pragma once

#include "byte_dot.h"
#include "gemm.h"
#include "parallel.h"
#include "weight.h"

namespace portakern {

// One row's int8 activations over one block of the weight's rows.
struct Int8Block {
  int8_t codes[kRowBlock];
  float scale;
  int32_t start;  // what ByteDot's sum starts from, for a span that begins with this block
};

// Sums run over a span of rows before they are scaled. It lies within one group.
constexpr int64_t kLongestSpan = 128;
inline int64_t SpanOf(const Weight& weight) {
  int64_t span = kLongestSpan;
  while (weight.Groups() > 1 && weight.group_size % span != 0) span /= 2;
  return span;
}

// With no more rows than this, the time goes in reading the weight, so it is decoded in registers.
constexpr int kFewRows = 4;

// Few rows of floats are summed in another order than many. int8 ones are summed in the same.
inline bool AreFew(int64_t rows, const Weight& weight) {
  return rows <= kFewRows && !weight.batch_invariant;
}

// Whether a product is of bfloat16s that the processor multiplies as they are.
inline bool MultipliesPairs(FloatType inputs, int64_t rows, const Weight& weight) {
  return inputs == FloatType::kBFloat16 && !AreFew(rows, weight) && weight.TakesPairs();
}

// How the inputs are rounded, if the product is one of levels that LevelProduct computes.
Rounding LevelRoundingOf(int64_t rows, const Weight& weight, bool as_int8);

// Int8 rows are interleaved in panels of this many, which one pass over the weight serves.
constexpr int kPanelRows = ByteDot<4>::kAccumulators >= 12 ? 6 : 4;

class Inputs {
 public:
  // Takes the first `rows` of x. `as_int8` needs a weight that takes it, and x not transposed.
  void Prepare(const Workers& workers, Matrix x, int64_t rows, const Weight& weight, bool as_int8);

  // Whether what was prepared for `weight` serves `other` too.
  static bool Serves(const Weight& weight, const Weight& other, bool as_int8) {
    if (weight.TakesPairs() != other.TakesPairs()) return false;
    if (!as_int8 && !other.HasShifts()) return weight.IsQuantized() || !other.IsQuantized();
    return weight.format == other.format && weight.group_size == other.group_size &&
           weight.HasShifts() == other.HasShifts();
  }

  // Whether many rows of floats need no copy. A quantized weight takes whole blocks.
  static bool AreReadInPlace(Matrix x, const Weight& weight) {
    return x.floats.type == FloatType::kFloat32 && !x.transposed &&
           (!weight.IsQuantized() || weight.rows % kRowBlock == 0);
  }

  bool IsInt8() const { return as_int8_; }
  bool ArePairs() const { return are_pairs_; }

  Rounding LevelRounding() const { return rounding_; }
  // [spans][rows].
  Rows<const float> LevelScales() const { return scales_; }

  // Floats, pairs or levels. For a quantized weight, they are padded with zeros to whole blocks.
  Rows<const float> Values() const { return values_; }

  // [blocks][rows], for the whole of a panel.
  Rows<const Int8Block> Panel(Range rows) const {
    return {int8_.data() + rows.begin * blocks_, rows.size()};
  }

  // [rows][spans], if the weight has shifts and is not transposed.
  Rows<const float> SpanSums() const { return sums_; }

 private:
  void PrepareLevels(const Workers& workers, Matrix x, int64_t rows, int64_t depth);

  Rounding rounding_;
  bool as_int8_ = false, are_pairs_ = false;
  int64_t blocks_ = 0;
  Rows<const float> values_{};
  Rows<float> sums_{}, scales_{};
  Scratch<float> copy_, sum_scratch_;
  Scratch<Int8Block> int8_;
};

}  // namespace portakern
