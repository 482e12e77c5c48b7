// Views of XLA's float buffers, and ranges of their indices.
#pragma once

#include <algorithm>

#include "scratch.h"
#include "simd.h"

namespace portakern {

// kLevels are int8s that were rounded already. Only RoundLines reads them.
enum class FloatType { kFloat32, kBFloat16, kFloat16, kLevels };

// A buffer of float32, bfloat16 or float16. Offsets count elements.
struct Floats {
  void* data = nullptr;
  FloatType type = FloatType::kFloat32;

  // Calls `function` with a pointer of the buffer's own type.
  template <class Function>
  PK_INLINE void Visit(Function function) const {
    switch (type) {
      case FloatType::kFloat32:
        return function(static_cast<float*>(data));
      case FloatType::kBFloat16:
        return function(static_cast<BFloat16*>(data));
      case FloatType::kFloat16:
        return function(static_cast<Float16*>(data));
      case FloatType::kLevels:
        __builtin_unreachable();
    }
  }

  int64_t ElementBytes() const {
    return type == FloatType::kFloat32 ? 4 : type == FloatType::kLevels ? 1 : 2;
  }

  Floats From(int64_t offset) const {
    return {static_cast<char*>(data) + offset * ElementBytes(), type};
  }

  // Writes `count` values to `to`, then zeros up to a whole number of vectors.
  void Read(int64_t offset, int64_t count, float* to) const {
    Visit([&](const auto* from) {
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) Store(to + i, Load(from + offset + i));
      if (i < count) Store(to + i, LoadFirst(from + offset + i, count - i));
    });
  }

  // `from` must be readable up to a whole number of vectors.
  void Write(int64_t offset, int64_t count, const float* from) const {
    Visit([&](auto* to) {
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) Store(to + offset + i, Load(from + i));
      if (i < count) StoreFirst(to + offset + i, Load(from + i), count - i);
    });
  }
};

// Element (row, column) is at row * stride + column, or the other way round if it is transposed.
struct Matrix {
  Floats floats;
  int64_t stride = 0;
  bool transposed = false;

  Matrix FromRow(int64_t row) const {
    return {floats.From(transposed ? row : row * stride), stride, transposed};
  }
  Matrix Transposed() const { return {floats, stride, !transposed}; }
};

// Rows a power of two apart fall into the same cache sets, so make the stride an odd line count.
constexpr int64_t PaddedStride(int64_t floats) { return RoundUp(floats, 16) | 16; }

// A half-open range of indices.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Range Within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  // The smallest range that holds both.
  Range Joined(Range other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }

  // The `index`th piece of `step` indices; the last may be shorter.
  Range Piece(int64_t index, int64_t step) const {
    return Within({begin + index * step, begin + (index + 1) * step});
  }
};

// Calls `function` on each piece of `step` indices in turn.
template <class Function>
PK_INLINE void ForEachPiece(Range range, int64_t step, Function function) {
  for (int64_t begin = range.begin; begin < range.end; begin += step) {
    function(Range{begin, std::min(begin + step, range.end)});
  }
}

}  // namespace portakern
