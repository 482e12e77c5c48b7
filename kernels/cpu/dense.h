// Float32 products of many rows that are made, or used, a block at a time while they are in the
// cache. Convolutions and MLPs are built on them.
#pragma once

#include <functional>

#include "buffers.h"
#include "gemm.h"
#include "parallel.h"

namespace portakern {

// A matrix [depth, columns] in contiguous strips of kGemmColumns columns, padded with zeros.
class Strips {
 public:
  void Reserve(int64_t depth, int64_t columns);
  // Fills the rows `depth` and the `columns`, which begin a strip. `from` starts at those rows.
  void Fill(LeftOperand from, Range depth, Range columns);
  // Reserves and fills all of it.
  void Pack(const Workers& workers, LeftOperand from, int64_t depth, int64_t columns);

  // out[rows, columns] = left[rows, depth] * this[depth, columns]. Both start at those ranges, and
  // `out` has room for whole vectors.
  void Multiply(LeftOperand left, int64_t rows, Range depth, Range columns, Rows<float> out,
                Into into = Into::kOverwrite) const;

  float* At(int64_t row, int64_t strip_start) const {
    return scratch_.data() + strip_start * depth_ + row * kGemmColumns;
  }

 private:
  Scratch<float> scratch_;
  int64_t depth_ = 0;
};

// How much of a block's depth, or of its columns, is handled at a time.
constexpr int64_t kDensePiece = 256;

// Room for whole vectors of [rows, columns].
inline Rows<float> ReserveRows(Scratch<float>& scratch, int64_t rows, int64_t columns) {
  return {scratch.Reserve(rows * PaddedStride(columns)), PaddedStride(columns)};
}

// Where to leave a product that belongs in `to`: there, if it has whole vectors, so that writing
// it overlaps with the arithmetic.
inline Rows<float> InPlaceOr(Scratch<float>& scratch, Rows<float> to, int64_t rows,
                             int64_t columns) {
  return to.stride % kLanes == 0 ? to : ReserveRows(scratch, rows, columns);
}

// Sets to[0, count) to function(load), where load(row) is the same vector of any row.
template <class Function>
PK_INLINE void MapRow(float* to, int64_t count, Function function) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    Store(to + i, function([i](const float* row) { return Load(row + i); }));
  }
  if (const int64_t rest = count - i) {
    StoreFirst(to + i, function([=](const float* row) { return LoadFirst(row + i, rest); }), rest);
  }
}

// Fetches what a later row holds under row[0, count). The processor does not follow such short
// runs.
PK_INLINE void PrefetchRow(const float* row, int64_t stride, int64_t count) {
  for (int64_t i = 0; i < count * 4; i += kCacheLine) Prefetch(row, 2 * stride * 4 + i);
}

// Shares out blocks of rows, each row of which meets `weights` values.
void ForEachBlock(const Workers& workers, int64_t rows, int64_t weights,
                  const std::function<void(Range)>& task);

// A weight's gradient [planes, depth, columns], and the largest part of a plane for one task.
struct Slabs {
  int64_t depth, columns, most_depth, most_columns, planes = 1;
};

// Writes the sum over some rows for one slab, whose first element is at `to`.
using SlabSum = std::function<void(Range rows, Range depth, Range columns, float* to)>;

// Shares out a sum over `rows` in slabs that start at whole vectors.
void SumBySlabs(const Workers& workers, int64_t rows, Slabs slabs, float* out, const SlabSum& sum);

// Writes some rows and columns of a matrix to `to`.
using BlockReader = std::function<void(Range rows, Range columns, Rows<float> to)>;

// out[depth, columns] = x[rows, depth].T * d_out[rows, columns], with no transposed copy.
void WeightGradient(const Workers& workers, const BlockReader& x, const float* d_out, int64_t rows,
                    int64_t depth, int64_t columns, float* out);

}  // namespace portakern
