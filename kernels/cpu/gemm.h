// The matrix product inside every kernel, for operands that are already in the cache.
#pragma once

#include "pairs.h"

namespace portakern {

// The tile of the result that is held in registers.
constexpr int kGemmRows = 6;
constexpr int kGemmVectors = kRegisters / 8;
constexpr int64_t kGemmColumns = kGemmVectors * kLanes;

// Its elements are broadcast one by one, so it may lie either way round.
struct LeftOperand {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride = 1;
};

template <class T>
struct Rows {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Rows From(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

enum class Into { kOverwrite, kAdd };

// A tile of a product, in registers.
template <class Form, int kRows, int kVectors, class Sum = F32>
class GemmSums {
 public:
  // One step of the depth: a column of the left operand, by a row of the right.
  PK_INLINE void Add(const float* left, int64_t row_stride, const float* right) {
    F32 vectors[kVectors];
    PK_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = Load(right + v * kLanes);
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kVectors; ++v) {
        Form::AddProduct(sums_[r][v], left + r * row_stride, vectors[v]);
      }
    }
  }

  // Every row starts from these bits.
  PK_INLINE void Start(const float* row) {
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kVectors; ++v) sums_[r][v] = Read<Sum>(row + v * kLanes);
    }
  }

  PK_INLINE void Leave(Rows<float> out, Into into) const {
    Leave(out, into, [](int, int, F32 sum) { return sum; });
  }

  // Leaves finish(row, vector, sum) for each.
  template <class Finish>
  PK_INLINE void Leave(Rows<float> out, Into into, Finish finish) const {
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* to = out[r] + v * kLanes;
        const F32 sum = finish(r, v, sums_[r][v]);
        Store(to, into == Into::kAdd ? Load(to) + sum : sum);
      }
    }
  }

 private:
  Sum sums_[kRows][kVectors] = {};
};

// out[rows, columns] = left[rows, depth] * right[depth, columns]. The columns are rounded up to
// whole vectors, for which `right` and `out` must have room. With `pairs`, the operands hold those,
// and the depth counts them.
void Gemm(LeftOperand left, Rows<const float> right, Rows<float> out, int64_t rows, int64_t depth,
          int64_t columns, Into into, bool pairs = false);

// As Gemm, but it first rounds float32 operands to pairs. One of left's strides must be 1.
void RoundedGemm(LeftOperand left, Rows<const float> right, Rows<float> out, int64_t rows,
                 int64_t depth, int64_t columns, Into into);

// to[columns, rows] = from[rows, columns], both rounded up to whole vectors.
void TransposeBlock(Rows<const float> from, Rows<float> to, int64_t rows, int64_t columns);

}  // namespace portakern
