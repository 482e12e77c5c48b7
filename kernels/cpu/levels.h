// Rounds an operand to int8 levels while it is packed, as _ops/matmul/rounding.py defines.
#pragma once

#include <functional>

#include "buffers.h"
#include "byte_dot.h"
#include "gemm.h"

namespace portakern {

// How many terms a tile adds up in integers, at most, before it scales them.
constexpr int64_t kLevelPiece = 1024;
constexpr int64_t kRotationBlock = 64;
// Two cache lines of floats, where the lines lie side by side.
constexpr int64_t kLinesAtOnce = 32;

struct Rounding {
  int64_t group = 0;  // the terms that share a scale, or 0 if nothing is rounded
  bool rotates = false;

  explicit operator bool() const { return group != 0; }
  bool FitsPieces() const { return kLevelPiece % group == 0 || group % kLevelPiece == 0; }
  // Scales are kept for each span, and a segment is rounded at once.
  int64_t Span() const { return std::min(group, kLevelPiece); }
  int64_t Segment() const { return std::max(group, kLevelPiece); }
  int64_t Terms(int64_t depth) const {
    return RoundUp(depth, rotates ? kRotationBlock : Levels::kDepth);
  }
};

// Gets a vector of lines from `line` on: a row for each word, and one for each span's scales.
using LevelWriter =
    std::function<void(int64_t line, Rows<const float> words, Rows<const float> scales)>;

// Rounds one segment of the rows `lines` of `from`. `bias` is added to each level.
void RoundLines(Matrix from, Range lines, Range segment, Rounding rounding, uint32_t bias,
                const LevelWriter& write);

}  // namespace portakern
