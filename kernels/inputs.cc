#include "inputs.h"

namespace portakern {
namespace {

void ReadPadded(Floats x, int64_t offset, const Weight& weight, float* to) {
  x.Read(offset, weight.rows, to);
  std::fill(to + weight.rows, to + weight.Blocks() * kRowBlock, 0.0F);
}

// Compares bit patterns, so that a NaN wins and then reaches the result through the scale.
float LargestMagnitude(const float* values, int64_t count) {
  I32 largest = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = Max(largest, BitCast<I32>(Abs(Load(values + i))));
  }
  return BitCast<float>(MaxLane(largest));
}

// Writes the row's blocks `stride` apart.
void QuantizeRow(const float* row, const Weight& weight, Int8Block* to, int64_t stride) {
  int32_t bias = 0;
  weight.WithBits([&](auto bits) { bias = ByteDot<decltype(bits)::value>::kBias; });
  const int64_t span_blocks = SpanOf(weight);
  ForEachPiece({0, weight.Blocks()}, weight.group_size / kRowBlock, [&](Range group) {
    const float largest = LargestMagnitude(row + group.begin * kRowBlock, group.size() * kRowBlock);
    const float divisor = largest == 0 ? 1 : largest;
    ForEachPiece(group, span_blocks, [&](Range span) {
      U32 sum = {};  // unsigned, because a NaN's codes are arbitrary and may overflow
      for (int64_t block = span.begin; block < span.end; ++block) {
        PK_UNROLL for (int64_t i = 0; i < kRowBlock; i += kLanes) {
          const I32 codes = RoundToInt(Load(row + block * kRowBlock + i) / divisor * 127.0F);
          StoreBytes(to[block * stride].codes + i, codes);
          sum += BitCast<U32>(codes);
        }
      }
      to[span.begin * stride].scale = largest / 127;
      to[span.begin * stride].start = BitCast<int32_t>(SumLanes(sum) * uint32_t(-bias));
    });
  });
}

}  // namespace

void Inputs::Prepare(const Workers& workers, Floats x, int64_t stride, Range rows,
                     const Weight& weight, bool as_int8) {
  as_int8_ = as_int8;
  blocks_ = weight.Blocks();
  const int64_t padded = PaddedStride(blocks_ * kRowBlock);
  if (as_int8) {
    int8_.Reserve(rows.size() * blocks_);
  } else {
    values_.Reserve(rows.size() * padded);
  }
  const int64_t threads = workers.ThreadsFor(double(rows.size() * weight.rows) / 2);
  workers.Run(threads, CeilDiv(rows.size(), kPanelRows), [&](int64_t index) {
    const Range panel = Range{0, rows.size()}.Piece(index, kPanelRows);
    thread_local Scratch<float> scratch;
    for (int64_t row = panel.begin; row < panel.end; ++row) {
      float* values = as_int8 ? scratch.Reserve(padded) : values_.data() + row * padded;
      ReadPadded(x, (rows.begin + row) * stride, weight, values);
      if (!as_int8) continue;
      Int8Block* blocks = int8_.data() + panel.begin * blocks_ + (row - panel.begin);
      QuantizeRow(values, weight, blocks, panel.size());
    }
  });
}

}  // namespace portakern
