#include "gemm.h"

#include "buffers.h"

namespace portakern {
namespace {

template <class Form, int kRows, int kVectors>
[[gnu::noinline]] void GemmTile(LeftOperand left, Rows<const float> right, Rows<float> out,
                                int64_t depth, Into into) {
  GemmSums<Form, kRows, kVectors> sums;
  const float* inputs = left.data;
  const float* columns = right.data;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k) {
    sums.Add(inputs, left.row_stride, columns);
    inputs += left.depth_stride;
    columns += right.stride;
  }
  sums.Leave(out, into);
}

template <class Form>
void GemmIn(LeftOperand left, Rows<const float> right, Rows<float> out, int64_t rows, int64_t depth,
            int64_t columns, Into into) {
  for (int64_t column = 0; column < columns; column += kGemmColumns) {
    WithConstant<kGemmVectors>(CeilDiv(columns - column, kLanes), [&](auto vectors) {
      for (int64_t row = 0; row < rows; row += kGemmRows) {
        const LeftOperand part{left.data + row * left.row_stride, left.row_stride,
                               left.depth_stride};
        WithConstant<kGemmRows>(rows - row, [&](auto height) {
          GemmTile<Form, decltype(height)::value, decltype(vectors)::value>(
              part, right.From(0, column), out.From(row, column), depth, into);
        });
      }
    });
  }
}

// Pairs the rows of from[depth, columns].
Rows<float> PairRows(Rows<const float> from, int64_t depth, int64_t columns,
                     Scratch<float>& scratch) {
  const int64_t stride = RoundUp(columns, kLanes);
  const Rows<float> to{scratch.Reserve(CeilDiv(depth, 2) * stride), stride};
  for (int64_t k = 0; k < depth; k += 2) {
    for (int64_t n = 0; n < columns; n += kLanes) {
      Store(to[k / 2] + n, Pairs::Across(from[k] + n, from.stride, depth - k, columns - n));
    }
  }
  return to;
}

LeftOperand PairLeft(LeftOperand left, int64_t rows, int64_t depth, Scratch<float>& scratch) {
  if (left.depth_stride != 1) {
    const Rows<float> paired = PairRows({left.data, left.depth_stride}, depth, rows, scratch);
    return {paired.data, 1, paired.stride};
  }
  const int64_t stride = RoundUp(CeilDiv(depth, 2), kLanes);
  const Rows<float> to{scratch.Reserve(rows * stride), stride};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < depth; k += 2 * kLanes) {
      Store(to[row] + k / 2, Pairs::Along(left.data + row * left.row_stride + k, depth - k));
    }
  }
  return {to.data, stride};
}

}  // namespace

void Gemm(LeftOperand left, Rows<const float> right, Rows<float> out, int64_t rows, int64_t depth,
          int64_t columns, Into into, bool pairs) {
  WithForm(pairs, [&](auto form) {
    GemmIn<decltype(form)>(left, right, out, rows, depth, columns, into);
  });
}

void RoundedGemm(LeftOperand left, Rows<const float> right, Rows<float> out, int64_t rows,
                 int64_t depth, int64_t columns, Into into) {
  thread_local Scratch<float> left_scratch, right_scratch;
  Gemm(PairLeft(left, rows, depth, left_scratch), PairRows(right, depth, columns, right_scratch),
       out, rows, CeilDiv(depth, 2), columns, into, /*pairs=*/true);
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
