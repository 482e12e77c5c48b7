#include "gemm.h"

namespace portakern {
namespace {

template <int kRows, int kVectors>
[[gnu::noinline]] void GemmTile(LeftOperand left, Rows<const float> right, Rows<float> out,
                                int64_t depth, Into into) {
  F32 sums[kRows][kVectors] = {};
  const float* inputs = left.data;
  const float* columns = right.data;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k) {
    F32 vectors[kVectors];
    PK_UNROLL for (int v = 0; v < kVectors; ++v) vectors[v] = Load(columns + v * kLanes);
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 input = Splat(inputs[r * left.row_stride]);
      PK_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += input * vectors[v];
    }
    inputs += left.depth_stride;
    columns += right.stride;
  }
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = out[r] + v * kLanes;
      Store(to, into == Into::kAdd ? Load(to) + sums[r][v] : sums[r][v]);
    }
  }
}

}  // namespace

void Gemm(LeftOperand left, Rows<const float> right, Rows<float> out, int64_t rows, int64_t depth,
          int64_t columns, Into into) {
  for (int64_t column = 0; column < columns; column += kGemmColumns) {
    WithConstant<kGemmVectors>(CeilDiv(columns - column, kLanes), [&](auto vectors) {
      for (int64_t row = 0; row < rows; row += kGemmRows) {
        const LeftOperand part{left.data + row * left.row_stride, left.row_stride,
                               left.depth_stride};
        WithConstant<kGemmRows>(rows - row, [&](auto height) {
          GemmTile<decltype(height)::value, decltype(vectors)::value>(
              part, right.From(0, column), out.From(row, column), depth, into);
        });
      }
    });
  }
}

void TransposeBlock(Rows<const float> from, Rows<float> to, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      F32 square[kLanes];
      PK_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Load(from[row + i] + column);
      Transpose(square);
      PK_UNROLL for (int i = 0; i < kLanes; ++i) Store(to[column + i] + row, square[i]);
    }
  }
}

}  // namespace portakern
