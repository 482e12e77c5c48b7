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

// Writes a block of stored rows, for a vector of stored columns.
template <int kBits>
PK_INLINE void ExpandBlock(const Weight& weight, int64_t row, int64_t column, Rows<float> to) {
  constexpr int kWordRows = 32 / kBits;
  const int64_t stride = weight.tile_width;
  const uint32_t* codes = weight.CodesOf(column) + row / kWordRows * stride;
  const F32 scale = Load(weight.ScalesOf(column) + row / weight.group_size * stride);
  for (int64_t k = 0; k < kRowBlock; k += kWordRows, codes += stride) {
    Prefetch(codes, kPanelDepth / kWordRows * stride * 4);
    const U32 word = Read<U32>(codes);
    PK_UNROLL for (int i = 0; i < kWordRows; ++i) Store(to[k + i], LevelOf<kBits>(word, i) * scale);
  }
}

template <int kBits>
void ExpandCodes(const Weight& weight, Range depth, Range columns, Panel panel) {
  if (!weight.transposed) {
    for (int64_t n = 0; n < columns.size(); n += kLanes) {
      for (int64_t k = 0; k < depth.size(); k += kRowBlock) {
        ExpandBlock<kBits>(weight, depth.begin + k, columns.begin + n, panel.At(n).From(k, 0));
      }
    }
    return;
  }
  alignas(kCacheLine) float block[kRowBlock][kLanes];
  for (int64_t k = 0; k < depth.size(); k += kLanes) {
    for (int64_t n = 0; n < columns.size(); n += kRowBlock) {
      ExpandBlock<kBits>(weight, columns.begin + n, depth.begin + k, {block[0], kLanes});
      for (int64_t i = 0; i < kRowBlock; i += kLanes) {
        TransposeBlock({block[i], kLanes}, panel.At(n + i).From(k, 0), kLanes, kLanes);
      }
    }
  }
}

void Expand(const Weight& weight, Range depth, Range columns, Panel panel) {
  if (weight.IsQuantized()) {
    weight.WithBits(
        [&](auto bits) { ExpandCodes<decltype(bits)::value>(weight, depth, columns, panel); });
    return;
  }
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

void AddPanelProduct(Rows<const float> x, int64_t rows, const Weight& weight, Range columns,
                     Rows<float> out) {
  thread_local Scratch<float> scratch;
  const Panel panel{scratch.Reserve(kPanelDepth * kPanelColumns)};
  ForEachPiece(columns, kPanelColumns, [&](Range part) {
    ForEachPiece({0, weight.rows}, kPanelDepth, [&](Range depth) {
      Expand(weight, depth, part, panel);
      ForEachPiece({0, part.size()}, kGemmColumns, [&](Range strip) {
        Gemm({x[0] + depth.begin, x.stride}, panel.At(strip.begin),
             out.From(0, part.begin - columns.begin + strip.begin), rows, depth.size(),
             strip.size(), Into::kAdd);
      });
    });
  });
}

}  // namespace portakern
