// Reads a call's mods, as portakern/_backends/cpu/mods.py lays them out.
#pragma once

#include <array>

#include "handlers.h"
#include "mods.h"

namespace portakern {

using LogitShape = std::array<int64_t, 4>;

// It must broadcast to `full`. A fifth dimension makes it a table.
inline Operand OperandFrom(const ffi::AnyBuffer& buffer, const LogitShape& full) {
  const auto shape = buffer.dimensions();
  const ffi::DataType type = buffer.element_type();
  const bool is_table = shape.size() == 5 && shape[2] == 1 && shape[3] == 1 && shape[4] > 0;
  Require((shape.size() == 4 || is_table) && (type == ffi::F32 || type == ffi::S32 ||
                                              type == ffi::U32 || (type == ffi::PRED && !is_table)),
          "an array of the logits has the wrong type");
  const int64_t length = is_table ? shape[4] : 1;
  int64_t strides[4], size = length;
  for (int axis = 3; axis >= 0; size *= shape[axis--]) {
    Require(shape[axis] == 1 || shape[axis] == full[axis], "an array does not broadcast");
    strides[axis] = shape[axis] == 1 ? 0 : size;
  }
  return {{buffer.untyped_data(), strides[0], strides[1], strides[2], strides[3]},
          type == ffi::PRED,
          length,
          size};
}

// Their operands are the call's last, from `first` on. Only a backward pass has a gradient.
inline Mods ModsFrom(const ffi::RemainingArgs& operands, size_t first,
                     const ffi::Dictionary& attributes, const LogitShape& full) {
  Mods mods;
  for (size_t i = first; i < operands.size(); ++i) {
    mods.operands.push_back(OperandFrom(OperandOf(operands, i), full));
  }
  const auto read = [&](std::string_view name, int64_t inputs) {
    const auto text = attributes.get<std::string_view>(name);
    Program program(text.has_value() ? *text : "", inputs,
                    static_cast<int64_t>(mods.operands.size()));
    for (const Instruction& each : program.instructions()) {
      Require(!each.IsAddition() || inputs == Mods::kInputs, "only a gradient has sums");
      const bool reads_lanes = each.access > Access::kElement;
      for (int i = 0; reads_lanes && i < each.number_count; ++i) {
        const Operand& operand = mods.operands[each.numbers[i]];
        Require(!operand.is_boolean, "a mod's operand has the wrong type");
      }
    }
    return program;
  };
  mods.score = read("score_mod", Mods::kScores + 1);
  mods.score_gradient = read("score_gradient", Mods::kInputs);
  mods.mask = read("mask_mod", 0);
  mods.dropout = read("dropout_mod", 0);
  return mods;
}

}  // namespace portakern
