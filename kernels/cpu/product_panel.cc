// Products of many float rows: a panel of the weight is laid out as Gemm reads it, in float32 or in
// pairs, and is used for them all.

#include "products.h"

namespace portakern {
namespace {

// In words. A panel takes half of an L2 cache of 512 KiB.
constexpr int64_t kPanelDepth = 512;
constexpr int64_t kMostRowsInPlace = 64;
// With this many fetched for each strip, a whole panel fetches the next tile of rows.
constexpr int kRowsAhead = CeilDiv(kGemmRows, kPanelColumns / kGemmColumns);

// Strips of kGemmColumns columns, each contiguous, as Gemm reads them.
struct Panel {
  float* data;

  Rows<float> At(int64_t column) const {
    const int64_t lane = column % kGemmColumns;
    return {data + (column - lane) * kPanelDepth + lane, kGemmColumns};
  }
};

template <class Form, class T>
void ExpandRows(Rows<const T> from, int64_t depth, int64_t columns, Panel panel) {
  constexpr int64_t kLead = 8 * Form::kDepth;
  for (int64_t k = 0; k < depth; k += Form::kDepth) {
    for (int64_t n = 0; n < columns; n += kLanes) {
      PK_UNROLL for (int64_t i = 0; i < Form::kDepth; ++i) {
        Prefetch(from[k] + n, (kLead + i) * from.stride * int64_t{sizeof(T)});
      }
      Store(panel.At(n)[k / Form::kDepth],
            Form::Across(from[k] + n, from.stride, depth - k, columns - n));
    }
  }
}

template <class Form, class T>
void ExpandColumns(Rows<const T> from, int64_t depth, int64_t columns, Panel panel) {
  for (int64_t n = 0; n < columns; n += kLanes) {
    for (int64_t k = 0; k < depth; k += kLanes * Form::kDepth) {
      F32 square[kLanes];
      PK_UNROLL for (int i = 0; i < kLanes; ++i) {
        const T* column = from[std::min(n + i, columns - 1)] + k;
        Prefetch(column, kLanes * from.stride * int64_t{sizeof(T)});
        square[i] = Form::Along(column, depth - k);
      }
      Transpose(square);
      PK_UNROLL for (int i = 0; i < kLanes; ++i)
          Store(panel.At(n)[k / Form::kDepth + i], square[i]);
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
  const int64_t halves = CeilDiv(down.size(), kRowBlock) * 2, stride = PaddedStride(across.size());
  thread_local Scratch<float> scratch;
  const Rows<float> scales{scratch.Reserve(2 * halves * stride), stride};
  const Rows<float> offsets = scales.From(halves, 0);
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

template <class Form, class T>
void ExpandFloats(const T* data, const Weight& weight, Range depth, Range columns, Panel panel) {
  const Rows<const T> stored{data, weight.stride};
  if (weight.transposed) {
    ExpandColumns<Form>(stored.From(columns.begin, depth.begin), depth.size(), columns.size(),
                        panel);
  } else {
    ExpandRows<Form>(stored.From(depth.begin, columns.begin), depth.size(), columns.size(), panel);
  }
}

void Expand(const Weight& weight, Range depth, Range columns, bool pairs, Panel panel) {
  if (weight.IsQuantized()) return ExpandCodes(weight, depth, columns, panel);
  if (pairs) {
    return ExpandFloats<Pairs>(static_cast<const BFloat16*>(weight.floats.data), weight, depth,
                               columns, panel);
  }
  weight.floats.Visit(
      [&](const auto* data) { ExpandFloats<Singles>(data, weight, depth, columns, panel); });
}

// One strip of a tile of rows. Meanwhile it fetches kRowsAhead rows from `ahead`.
template <class Form, int kRows, int kVectors>
[[gnu::noinline]] void MultiplyStrip(Rows<const float> x, const float* strip, int64_t words,
                                     const float* ahead, Rows<float> out, Into into) {
  constexpr int64_t kLine = kCacheLine / sizeof(float);
  GemmSums<Form, kRows, kVectors> sums;
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = kVectors; v > 0; v -= kLine / kLanes) {
      Prefetch<1>(out[r], v * int64_t{sizeof(F32)} - 1);
    }
  }
  const auto add = [&](int64_t k) { sums.Add(x.data + k, x.stride, strip + k * kGemmColumns); };
  int64_t k = 0;
  for (; k + kLine <= words; k += kLine) {
    PK_UNROLL for (int r = 0; r < kRowsAhead; ++r) Prefetch(ahead + k, r * x.stride * 4);
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < kLine; ++i) add(k + i);
  }
  _Pragma("GCC unroll 1") for (; k < words; ++k) add(k);
  sums.Leave(out, into);
}

// A tile of rows stays in L1 while the panel streams past it from L2. So the rows and the result
// are each passed once, and need no room in a cache however many they are.
template <class Form>
void MultiplyPanel(Rows<const float> x, int64_t rows, Panel panel, int64_t words, int64_t columns,
                   Rows<float> out, Into into) {
  ForEachPiece({0, rows}, kGemmRows, [&](Range tile) {
    WithConstant<kGemmRows>(tile.size(), [&](auto height) {
      int64_t ahead = tile.end;
      ForEachPiece({0, columns}, kGemmColumns, [&](Range strip) {
        WithConstant<kGemmVectors>(CeilDiv(strip.size(), kLanes), [&](auto vectors) {
          MultiplyStrip<Form, decltype(height)::value, vectors>(
              x.From(tile.begin, 0), panel.At(strip.begin).data, words,
              x[std::min(ahead, rows - 1)], out.From(tile.begin, strip.begin), into);
        });
        ahead += kRowsAhead;
      });
    });
  });
}

// For few rows by a small weight, laying it out costs more than it saves. One panel's sums are
// the same to the bit either way.
bool IsReadInPlace(int64_t rows, const Weight& weight) {
  return rows <= kMostRowsInPlace && weight.rows <= kPanelDepth &&
         weight.rows * weight.columns <= kPanelDepth * kPanelColumns && !weight.IsQuantized() &&
         weight.floats.type == FloatType::kFloat32 && !weight.transposed &&
         weight.columns % kLanes == 0;
}

}  // namespace

void PanelProduct(const Inputs& inputs, Range rows, const Weight& weight, Range depth,
                  Range columns, Rows<float> out, Into into) {
  if (IsReadInPlace(rows.size(), weight)) {
    const Rows<const float> x = inputs.Values().From(rows.begin, 0);
    const Rows<const float> stored{static_cast<const float*>(weight.floats.data), weight.stride};
    return Gemm({x.data, x.stride}, stored.From(0, columns.begin), out, rows.size(), weight.rows,
                columns.size(), into);
  }
  thread_local Scratch<float> scratch;
  const Panel panel{scratch.Reserve(kPanelDepth * kPanelColumns)};
  const bool pairs = inputs.ArePairs();
  const int64_t per_word = pairs ? Pairs::kDepth : 1;
  const int64_t panels = CeilDiv(depth.size(), kPanelDepth * per_word);
  const int64_t step = RoundUp(CeilDiv(depth.size(), panels), kColumnUnit);
  ForEachPiece(columns, kPanelColumns, [&](Range part) {
    ForEachPiece(depth, step, [&](Range down) {
      Expand(weight, down, part, pairs, panel);
      WithForm(pairs, [&](auto form) {
        MultiplyPanel<decltype(form)>(inputs.Values().From(rows.begin, down.begin / per_word),
                                      rows.size(), panel, CeilDiv(down.size(), per_word),
                                      part.size(), out.From(0, part.begin - columns.begin),
                                      down.begin == depth.begin ? into : Into::kAdd);
      });
    });
  });
}

}  // namespace portakern
