// Products of many int8 rows: a panel of the weight is laid out in levels once, for all of them.

#include "products.h"

namespace portakern {
namespace {

// Strips of kGemmColumns columns, each contiguous. `scales` and `starts` are [spans][columns].
struct LevelPanel {
  float* data;
  int64_t words;
  Rows<float> scales, starts;

  Rows<float> At(int64_t column) const {
    const int64_t lane = column % kGemmColumns;
    return {data + (column - lane) * words + lane, kGemmColumns};
  }
};

void RoundFloats(const Weight& weight, Range depth, Range columns, int64_t spans,
                 const LevelPanel& panel) {
  const auto write = [&](int64_t column, Rows<const float> words, Rows<const float> scales) {
    const int64_t n = column - columns.begin;
    const Rows<float> to = panel.At(n);
    for (int64_t k = 0; k < panel.words; ++k) Store(to[k], Load(words[k]));
    for (int64_t i = 0; i < spans; ++i) Store(panel.scales[i] + n, Load(scales[i]));
  };
  const Matrix lines{weight.floats, weight.stride, !weight.transposed};
  RoundLines(lines, columns, depth, weight.rounding, 0, write);
}

template <class Codes>
void CopyCodes(const Weight& weight, Range depth, Range columns, int64_t span,
               const LevelPanel& panel) {
  weight.DecodeGroups(depth, span, columns, panel.scales, panel.scales);
  for (int64_t n = 0; n < columns.size(); n += kLanes) {
    const Rows<float> to = panel.At(n);
    for (int64_t first = 0; first < depth.size(); first += kRowBlock) {
      const PackedBlock block =
          weight.BlockAt((depth.begin + first) / kRowBlock, columns.begin + n);
      PK_UNROLL for (int quad = 0; quad < kBlockQuads; ++quad) {
        const U32 biased = Codes::Bytes(block, quad) + (128U - Codes::kBias) * 0x01010101U;
        if (first / 4 + quad < panel.words) Write(to[first / 4 + quad], biased ^ 0x80808080U);
      }
    }
  }
}

// Each sum starts from minus what the inputs' bias will add to it.
[[maybe_unused]] void FindStarts(const LevelPanel& panel, int64_t columns, int64_t span_words) {
  const auto biases = BitCast<float>(Levels::kBias * 0x01010101U);
  for (int64_t n = 0; n < columns; n += kLanes) {
    ForEachPiece({0, panel.words}, span_words, [&](Range span) {
      I32 sum = {};
      for (int64_t k = span.begin; k < span.end; ++k) {
        Levels::AddProduct(sum, &biases, Load(panel.At(n)[k]));
      }
      Write(panel.starts[span.begin / span_words] + n, -sum);
    });
  }
}

// What a tile reads, from its first row, column and word on.
struct LevelTile {
  Rows<const float> x, x_scales;
  const float* strip;
  Rows<const float> scales, starts;
  int64_t words, span_words;
};

template <int kRows, int kVectors>
[[gnu::noinline]] void MultiplyTile(const LevelTile& tile, Rows<float> out, Into into) {
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    for (int64_t i = 0; i < kVectors * kLanes * 4; i += kCacheLine) Prefetch<1>(out[r], i);
  }
  const float *x = tile.x.data, *strip = tile.strip;
  for (int64_t span = 0, left = tile.words; left > 0; ++span, left -= tile.span_words) {
    GemmSums<Levels, kRows, kVectors, I32> sums;
    if constexpr (Levels::kBias != 0) sums.Start(tile.starts[span]);
    const int64_t count = std::min(left, tile.span_words), stride = tile.x.stride;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < count; ++k) {
      sums.Add(x++, stride, strip);
      strip += kGemmColumns;
    }
    const float *scales = tile.scales[span], *x_scales = tile.x_scales[span];
    // The product of the two scales alone may be too small for a float32.
    sums.Leave(out, span ? Into::kAdd : into, [&](int r, int v, I32 sum) {
      return ToFloat(sum) * Load(scales + v * kLanes) * x_scales[r];
    });
  }
}

// A tile of rows stays in L1 while a piece of the panel streams past it from L2.
void MultiplyPanel(Rows<const float> x, Rows<const float> x_scales, int64_t rows,
                   const LevelPanel& panel, int64_t columns, int64_t span_words, Rows<float> out,
                   Into into) {
  ForEachPiece({0, panel.words}, kLevelPiece / Levels::kDepth, [&](Range words) {
    const int64_t span = words.begin / span_words;
    ForEachPiece({0, rows}, kGemmRows, [&](Range some) {
      WithConstant<kGemmRows>(some.size(), [&](auto height) {
        ForEachPiece({0, columns}, kGemmColumns, [&](Range strip) {
          const LevelTile tile{x.From(some.begin, words.begin),
                               x_scales.From(span, some.begin),
                               panel.At(strip.begin)[words.begin],
                               panel.scales.From(span, strip.begin),
                               panel.starts.From(span, strip.begin),
                               words.size(),
                               span_words};
          WithConstant<kGemmVectors>(CeilDiv(strip.size(), kLanes), [&](auto vectors) {
            MultiplyTile<decltype(height)::value, vectors>(tile, out.From(some.begin, strip.begin),
                                                           words.begin ? Into::kAdd : into);
          });
        });
      });
    });
  });
}

}  // namespace

void LevelProduct(const Inputs& inputs, Range rows, const Weight& weight, Range depth,
                  Range columns, Rows<float> out, Into into) {
  const Rounding rounding = inputs.LevelRounding();
  const int64_t span = rounding.Span(), span_words = span / Levels::kDepth;
  const int64_t segment = weight.IsQuantized() ? kLevelPiece : rounding.Segment();
  ForEachPiece(columns, kPanelColumns, [&](Range part) {
    ForEachPiece(depth, segment, [&](Range down) {
      const int64_t terms = rounding.Terms(down.size());
      const int64_t words = terms / Levels::kDepth, spans = CeilDiv(terms, span);
      thread_local Scratch<float> scratch;
      const Rows<float> room{scratch.Reserve((words + 2 * spans) * kPanelColumns), kPanelColumns};
      const LevelPanel panel{room[0], words, room.From(words, 0), room.From(words + spans, 0)};
      if (Levels::kTakesCodes && weight.IsQuantized()) {
        WithConstant<8>(weight.bits, [&](auto bits) {
          CopyCodes<IntegerCodes<decltype(bits)::value>>(weight, down, part, span, panel);
        });
      } else {
        RoundFloats(weight, down, part, spans, panel);
      }
      if constexpr (Levels::kBias != 0) FindStarts(panel, part.size(), span_words);
      MultiplyPanel(inputs.Values().From(rows.begin, down.begin / Levels::kDepth),
                    inputs.LevelScales().From(down.begin / span, rows.begin), rows.size(), panel,
                    part.size(), span_words, out.From(0, part.begin - columns.begin),
                    down.begin == depth.begin ? into : Into::kAdd);
    });
  });
}

}  // namespace portakern
