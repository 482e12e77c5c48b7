// Products of a few rows with a float weight, which is read once, in the order that it is stored.

#include "products.h"

namespace portakern {
namespace {

// The weight is [K, N]: adds kDepth of its rows to the result at a time.
template <int kRows, int kDepth, class T>
void AddWeightRows(Rows<const float> x, Rows<const T> weight, int64_t columns, Rows<float> out) {
  const int64_t ahead = kDepth * weight.stride * int64_t{sizeof(T)};
  const auto add = [&](int64_t column, int64_t count) {
    F32 sums[kRows];
    PK_UNROLL for (int r = 0; r < kRows; ++r) sums[r] = F32{};
    PK_UNROLL for (int k = 0; k < kDepth; ++k) {
      const F32 values = LoadFirst(weight[k] + column, count);
      PK_UNROLL for (int r = 0; r < kRows; ++r) sums[r] += values * x[r][k];
    }
    PK_UNROLL for (int r = 0; r < kRows; ++r)
        Store(out[r] + column, Load(out[r] + column) + sums[r]);
  };
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  int64_t column = 0;
  for (; column + kLine <= columns; column += kLine) {
    PK_UNROLL for (int k = 0; k < kDepth; ++k) Prefetch(weight[k] + column, ahead);
    PK_UNROLL for (int64_t i = 0; i < kLine; i += kLanes) add(column + i, kLanes);
  }
  for (; column < columns; column += kLanes) add(column, columns - column);
}

// The weight is [N, K]: a dot product for each column.
template <int kRows, class T>
void AddColumnDots(Rows<const float> x, const T* column, int64_t depth, Rows<float> out) {
  constexpr int kChains = kRows <= 2 ? 4 : 2;  // enough to hide a multiply-add's latency
  constexpr int64_t kAheadBytes = 2048;
  F32 sums[kRows][kChains] = {};
  int64_t k = 0;
  for (; k + kChains * kLanes <= depth; k += kChains * kLanes) {
    PK_UNROLL for (int c = 0; c < kChains; ++c) {
      const int64_t at = k + c * kLanes;
      if (c * kLanes * sizeof(T) % kCacheLine == 0) Prefetch(column + at, kAheadBytes);
      const F32 values = Load(column + at);
      PK_UNROLL for (int r = 0; r < kRows; ++r) sums[r][c] += values * Load(x[r] + at);
    }
  }
  for (; k < depth; k += kLanes) {
    const F32 values = LoadFirst(column + k, depth - k);
    PK_UNROLL for (int r = 0; r < kRows; ++r) sums[r][0] += values * LoadFirst(x[r] + k, depth - k);
  }
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int c = 1; c < kChains; ++c) sums[r][0] += sums[r][c];
    *out[r] += SumLanes(sums[r][0]);
  }
}

template <int kRows, class T>
void AddProduct(Rows<const float> x, const T* data, const Weight& weight, Range depth,
                Range columns, Rows<float> out) {
  if (weight.transposed) {
    for (int64_t n = columns.begin; n < columns.end; ++n) {
      AddColumnDots<kRows>(x.From(0, depth.begin), data + n * weight.stride + depth.begin,
                           depth.size(), out.From(0, n - columns.begin));
    }
    return;
  }
  constexpr int kDepth = 8;
  const Rows<const T> rows{data + columns.begin, weight.stride};
  int64_t k = depth.begin;
  for (; k + kDepth <= depth.end; k += kDepth) {
    AddWeightRows<kRows, kDepth>(x.From(0, k), rows.From(k, 0), columns.size(), out);
  }
  for (; k < depth.end; ++k) {
    AddWeightRows<kRows, 1>(x.From(0, k), rows.From(k, 0), columns.size(), out);
  }
}

}  // namespace

void AddStreamedProduct(Rows<const float> x, int64_t rows, const Weight& weight, Range depth,
                        Range columns, Rows<float> out) {
  weight.floats.Visit([&](const auto* data) {
    WithConstant<kFewRows>(rows, [&](auto height) {
      AddProduct<decltype(height)::value>(x, data, weight, depth, columns, out);
    });
  });
}

}  // namespace portakern
