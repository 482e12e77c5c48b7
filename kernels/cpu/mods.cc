#include "mods.h"

namespace portakern {

TileView Mods::Run(const Program& program, const LogitTile& tile, const TileView* inputs,
                   const OperandSums* sums) const {
  thread_local Scratch<float> scratch;
  thread_local Scratch<TileView> view_scratch;
  const TileShape shape = tile.shape();
  const int64_t size = PaddedStride(tile.Room());
  // Each register has a room, which it need not use, and one more is spare.
  const Rows<float> rooms{scratch.Reserve((program.registers() + 1) * size), size};
  TileView* const views = view_scratch.Reserve(program.registers());
  for (const Instruction& each : program.instructions()) {
    TileView given[Instruction::kMost];
    for (int i = 0; i < each.input_count; ++i) given[i] = views[each.inputs[i]];
    float* const outputs[] = {rooms[each.outputs[0]], rooms[each.outputs[1]]};
    TileView& made = views[each.outputs[0]];
    const auto operand = [&](int i) -> const Operand& { return operands[each.numbers[i]]; };
    switch (each.access) {
      case Access::kNone:
        each.function(given, outputs, shape);
        for (int i = 0; i < each.output_count; ++i) {
          views[each.outputs[i]] = {outputs[i], shape.width, 1};
        }
        break;
      case Access::kConstant:
        Write(outputs[0], Splat(each.numbers[0]));
        made = {outputs[0], 0, 0};
        break;
      case Access::kInput:
        made = inputs[each.numbers[0]];
        break;
      case Access::kElement:
        made = tile.Elements(operand(0), outputs[0]);
        break;
      case Access::kDiagonal:
        made = tile.Diagonals(operand(0), operand(1), operand(2), outputs[0]);
        break;
      case Access::kTake:
        made = tile.Taken(operand(0), given[0], outputs[0]);
        break;
      case Access::kAddElement:
        tile.AddToElements(operand(0), sums[each.numbers[0]], given[0]);
        break;
      case Access::kAddDiagonal:
        tile.AddToDiagonals(operand(0), operand(1), operand(2), sums[each.numbers[0]], given[0],
                            rooms[program.registers()]);
        break;
      case Access::kAddTake:
        tile.AddToTaken(operand(0), sums[each.numbers[0]], given[0], given[1]);
        break;
      case Access::kResult:
        return given[0];
    }
  }
  return {};
}

}  // namespace portakern
