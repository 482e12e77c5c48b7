// A user's elementwise function, as a short list of vector instructions. Each runs over a whole
// tile that stays in the cache, so the cost of interpreting it is slight and no compiler is needed.
//
// A lane is 32 bits: a float, an integer, or a boolean that is all ones or all zeros.
#pragma once

#include <string_view>
#include <vector>

#include "simd.h"

namespace portakern {

// A tile's values, `width` to a row. The width is a whole number of vectors.
struct TileShape {
  int64_t height, width;
};

// A step of 0 repeats the first row, or the first vector of each row.
struct TileView {
  const float* data = nullptr;
  int64_t row_step = 0, lane_step = 1;

  template <class Vector = F32>
  PK_INLINE Vector At(int64_t row, int64_t lane) const {
    return Read<Vector>(data + row * row_step + lane * lane_step);
  }
};

// What the program's owner does, since only it knows where the values come from and go.
enum class Access : uint8_t {
  kNone,
  kConstant,    // its bits
  kInput,       // the tile of that number
  kElement,     // an operand
  kDiagonal,    // a table, and the operands of its rows and its columns
  kTake,        // a table; the input is the index
  kResult,      // the input is the result
  kAddElement,  // these three add their last input to the gradient of what was read
  kAddDiagonal,
  kAddTake,
};

struct Instruction {
  static constexpr int kMost = 4;
  // Leaves each output, whole and in order, in one of `outputs`.
  using Function = void (*)(const TileView* inputs, float* const* outputs, TileShape shape);

  Access access = Access::kNone;
  Function function = nullptr;
  int output_count = 0, input_count = 0, number_count = 0;
  int32_t outputs[kMost] = {}, inputs[kMost] = {}, numbers[kMost] = {};

  bool IsAddition() const { return access >= Access::kAddElement; }
};

class Program {
 public:
  Program() = default;
  // `text` has, for each instruction, its name, its output and input registers, and its numbers.
  // Throws std::invalid_argument unless it reads only what exists, and ends in its result.
  Program(std::string_view text, int64_t inputs, int64_t operands);

  bool empty() const { return instructions_.empty(); }
  int64_t registers() const { return registers_; }
  const std::vector<Instruction>& instructions() const { return instructions_; }
  bool ReadsInput(int32_t number) const;

 private:
  std::vector<Instruction> instructions_;
  int64_t registers_ = 0;
};

}  // namespace portakern
