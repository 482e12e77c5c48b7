// Products of many float rows: a panel of the weight is expanded to float32 and used for them all.

#include "products.h"

namespace portakern {
namespace {

constexpr int64_t kPanelDepth = 256;
constexpr int64_t kPanelColumns = 256;

// Strips of kGemmColumns columns, each contiguous, as Gemm reads them.
struct Panel {
  float* data;

  Rows<float> At(int64_t column) const {
    const int64_t lane = column % kGemmColumns;
    return {data + (column - lane) * kPanelDepth + lane, kGemmColumns};
  }
};

template <class T>
void ExpandRows(Rows<const T> from, int64_t depth, int64_t columns, Panel panel) {
  constexpr int64_t kRowsAhead = 8;
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t n = 0; n < columns; n += kLanes) {
      Prefetch(from[k] + n, kRowsAhead * from.stride * int64_t{sizeof(T)});
      Store(panel.At(n)[k], LoadFirst(from[k] + n, columns - n));
    }
  }
}

template <class T>
void ExpandColumns(Rows<const T> from, int64_t depth, int64_t columns, Panel panel) {
  for (int64_t n = 0; n < columns; n += kLanes) {
    for (int64_t k = 0; k < depth; k += kLanes) {
      F32 square[kLanes];
      PK_UNROLL for (int i = 0; i < kLanes; ++i) {
        const T* column = from[std::min(n + i, columns - 1)] + k;
        Prefetch(column, kLanes * from.stride * int64_t{sizeof(T)});
        square[i] = LoadFirst(column, depth - k);
      }
      Transpose(square);
      PK_UNROLL for (int i = 0; i < kLanes; ++i) Store(panel.At(n)[k + i], square[i]);
    }
  }
}

// Writes a block of stored rows, for a vector of stored columns. The groups' values are a row for
// each half of the block.
template <class Codes>
void ExpandBlock(PackedBlock block, Rows<const float> scales, const float* offsets,
                 Rows<float> to) {
  PK_UNROLL for (int word = 0; word < Codes::kBits; ++word) {
    Prefetch(block.words + word * block.stride,
             kPanelDepth / kRowBlock * Codes::kBits * block.stride * 4);
  }
  PK_UNROLL for (int half = 0; half < 2; ++half) {
    const F32 scale = Load(scales[half]);
    const F32 offset = offsets ? Load(offsets + half * scales.stride) : F32{};
    F32 values[kHalfBlock];  // A store between the loads would make the compiler repeat them.
    PK_UNROLL for (int i = 0; i < kHalfBlock; ++i) {
      values[i] = Codes::Level(block, half * int{kHalfBlock} + i) * scale + offset;
    }
    PK_UNROLL for (int i = 0; i < kHalfBlock; ++i) Store(to[half * kHalfBlock + i], values[i]);
  }
}

void ExpandCodes(const Weight& weight, Range depth, Range columns, Panel panel) {
  void (*expand)(PackedBlock, Rows<const float>, const float*, Rows<float>) = nullptr;
  WithDecoder(weight.format, [&](auto codes) { expand = ExpandBlock<decltype(codes)>; });
  const Range down = weight.transposed ? columns : depth;
  const Range across = weight.transposed ? depth : columns;
  constexpr int64_t kSide = std::max(kPanelDepth, kPanelColumns), kHalves = kSide / kHalfBlock;
  thread_local Scratch<float> scratch;
  const Rows<float> scales{scratch.Reserve(2 * kHalves * kSide), kSide};
  const Rows<float> offsets = scales.From(kHalves, 0);
  weight.DecodeGroups({down.begin, RoundUp(down.end, kRowBlock)}, kHalfBlock, across, scales,
                      offsets);
  alignas(kCacheLine) float block[kRowBlock][kLanes];
  for (int64_t n = 0; n < across.size(); n += kLanes) {
    for (int64_t k = 0; k < down.size(); k += kRowBlock) {
      const int64_t half = k / kHalfBlock;
      expand(weight.BlockAt((down.begin + k) / kRowBlock, across.begin + n), scales.From(half, n),
             weight.HasShifts() ? offsets[half] + n : nullptr,
             weight.transposed ? Rows<float>{block[0], kLanes} : panel.At(n).From(k, 0));
      for (int64_t i = 0; weight.transposed && i < kRowBlock; i += kLanes) {
        TransposeBlock({block[i], kLanes}, panel.At(k + i).From(n, 0), kLanes, kLanes);
      }
    }
  }
}

void Expand(const Weight& weight, Range depth, Range columns, Panel panel) {
  if (weight.IsQuantized()) return ExpandCodes(weight, depth, columns, panel);
  weight.floats.Visit([&](const auto* data) {
    using Stored = Rows<std::remove_pointer_t<decltype(data)>>;
    if (weight.transposed) {
      const Stored from = Stored{data, weight.stride}.From(columns.begin, depth.begin);
      ExpandColumns(from, depth.size(), columns.size(), panel);
    } else {
      const Stored from = Stored{data, weight.stride}.From(depth.begin, columns.begin);
      ExpandRows(from, depth.size(), columns.size(), panel);
    }
  });
}

}  // namespace

void AddPanelProduct(Rows<const float> x, int64_t rows, const Weight& weight, Range depth,
                     Range columns, Rows<float> out) {
  thread_local Scratch<float> scratch;
  const Panel panel{scratch.Reserve(kPanelDepth * kPanelColumns)};
  ForEachPiece(columns, kPanelColumns, [&](Range part) {
    ForEachPiece(depth, kPanelDepth, [&](Range down) {
      Expand(weight, down, part, panel);
      ForEachPiece({0, part.size()}, kGemmColumns, [&](Range strip) {
        Gemm({x[0] + down.begin, x.stride}, panel.At(strip.begin),
             out.From(0, part.begin - columns.begin + strip.begin), rows, down.size(), strip.size(),
             Into::kAdd);
      });
    });
  });
}

}  // namespace portakern
