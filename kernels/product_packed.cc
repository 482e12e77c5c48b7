// Products that read packed codes straight into registers.

#include "products.h"

namespace portakern {
namespace {

// A slab of a tile is read from memory once and then serves every strip and panel from L1.
constexpr int64_t kStreamingSlabBytes = 2048;
constexpr int64_t kReusedSlabBytes = 16384;

constexpr int VectorsFor(int rows, int accumulators) {
  return accumulators / rows >= 4 ? 4 : accumulators / rows >= 2 ? 2 : 1;
}

// kVectors vectors of columns, walked down a span of blocks at a time.
template <int kBits, int kVectors>
class Strip {
 public:
  PK_INLINE Strip(const Weight& weight, int64_t column, int64_t first_block, int64_t ahead)
      : stride_(weight.tile_width),
        ahead_(ahead),
        group_blocks_(weight.group_size / kRowBlock),
        blocks_left_(group_blocks_ - first_block % group_blocks_) {
    // Vectors past the last column repeat it, and their results are never read.
    const int64_t last = RoundUp(weight.columns, kLanes) - kLanes;
    PK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t first = std::min(column + v * kLanes, last);
      codes_[v] = weight.CodesOf(first) + first_block * kBits * stride_;
      scales_[v] = weight.ScalesOf(first) + first_block / group_blocks_ * stride_;
    }
  }

  PK_INLINE void NextWords(U32 (&words)[kVectors]) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes * 4 % kCacheLine == 0) Prefetch(codes_[v] + word_, ahead_);
      words[v] = Read<U32>(codes_[v] + word_);
    }
    word_ += stride_;
  }

  // The scales of the span that has just been read.
  PK_INLINE void NextScales(int64_t span, F32 (&scales)[kVectors]) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes * 2 % kCacheLine == 0) Prefetch(scales_[v] + scale_, ahead_ / (2 * kBits));
      scales[v] = Load(scales_[v] + scale_);
    }
    blocks_left_ -= span;
    if (blocks_left_ == 0) {
      blocks_left_ = group_blocks_;
      scale_ += stride_;
    }
  }

 private:
  const uint32_t* codes_[kVectors];
  const BFloat16* scales_[kVectors];
  int64_t stride_, ahead_, group_blocks_, blocks_left_;
  int64_t word_ = 0, scale_ = 0;
};

struct Slab {
  const Weight& weight;
  Range blocks;
  int64_t span;
  int64_t prefetch_bytes;
};

template <int kRows, int kVectors>
PK_INLINE void AddTo(Rows<float> out, const F32 (&totals)[kRows][kVectors]) {
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) {
      Store(out[r] + v * kLanes, Load(out[r] + v * kLanes) + totals[r][v]);
    }
  }
}

template <int kBits, int kRows, int kVectors>
[[gnu::noinline]] void AddStrip(const Int8Block* panel, const Slab& slab, int64_t column,
                                Rows<float> out) {
  constexpr int kQuads = 8 / kBits;  // in a word
  Strip<kBits, kVectors> strip(slab.weight, column, slab.blocks.begin, slab.prefetch_bytes);
  F32 totals[kRows][kVectors] = {};
  const Int8Block* x = panel + slab.blocks.begin * kRows;
  for (int64_t left = slab.blocks.size(); left > 0; left -= slab.span) {
    const Int8Block* first = x;
    ByteDot<kBits> dots[kRows][kVectors];
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v].Start(Splat(first[r].start));
    }
    const Int8Block* end = first + std::min(left, slab.span) * kRows;
    do {
      PK_UNROLL for (int word = 0; word < kBits; ++word) {
        U32 words[kVectors];
        strip.NextWords(words);
        PK_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          PK_UNROLL for (int r = 0; r < kRows; ++r) {
            const I32 inputs =
                Splat(Read<int32_t>(x[r].codes + ptrdiff_t{4} * (word * kQuads + quad)));
            PK_UNROLL for (int v = 0; v < kVectors; ++v) {
              dots[r][v].Add(QuadOf<kBits>(words[v], quad), inputs);
            }
          }
        }
      }
      PK_UNROLL for (int r = 0; r < kRows; ++r) {
        PK_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v].EndBlock();
      }
      x += kRows;
    } while (x != end);
    F32 scales[kVectors];
    strip.NextScales(slab.span, scales);
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[r][v] += ToFloat(dots[r][v].Sum()) * (scales[v] * first[r].scale);
      }
    }
  }
  AddTo(out, totals);
}

template <int kBits, int kRows, int kVectors>
[[gnu::noinline]] void AddStrip(Rows<const float> x, const Slab& slab, int64_t column,
                                Rows<float> out) {
  constexpr int kWordRows = 32 / kBits;
  Strip<kBits, kVectors> strip(slab.weight, column, slab.blocks.begin, slab.prefetch_bytes);
  F32 totals[kRows][kVectors] = {};
  ForEachPiece(slab.blocks, slab.span, [&](Range span) {
    F32 sums[kRows][kVectors] = {};
    for (int64_t k = span.begin * kRowBlock; k < span.end * kRowBlock; k += kWordRows) {
      U32 words[kVectors];
      strip.NextWords(words);
      PK_UNROLL for (int i = 0; i < kWordRows; ++i) {
        PK_UNROLL for (int v = 0; v < kVectors; ++v) {
          const F32 levels = LevelOf<kBits>(words[v], i);
          PK_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] += levels * x[r][k + i];
        }
      }
    }
    F32 scales[kVectors];
    strip.NextScales(slab.span, scales);
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kVectors; ++v) totals[r][v] += sums[r][v] * scales[v];
    }
  });
  AddTo(out, totals);
}

template <int kBits, int kMostRows, int kAccumulators, class Panel>
void AddPanel(Panel panel, int64_t rows, const Slab& slab, Range columns, Rows<float> out) {
  WithConstant<kMostRows>(rows, [&](auto height) {
    constexpr int kRows = decltype(height)::value, kVectors = VectorsFor(kRows, kAccumulators);
    for (int64_t column = columns.begin; column < columns.end; column += kVectors * kLanes) {
      AddStrip<kBits, kRows, kVectors>(panel, slab, column, out.From(0, column - columns.begin));
    }
  });
}

template <int kBits>
void AddProduct(const Inputs& inputs, Range rows, const Weight& weight, Range columns,
                Rows<float> out) {
  const int64_t band = std::max(weight.tile_width, kColumnUnit);
  const int64_t wanted_bytes = rows.size() > kPanelRows ? kReusedSlabBytes : kStreamingSlabBytes;
  const int64_t slab_blocks = RoundUp(CeilDiv(wanted_bytes, band * kBits * 4), kLongestSpan);
  const int64_t ahead = slab_blocks * kBits * 4 * weight.tile_width;
  const int64_t span = SpanOf(weight);
  ForEachPiece(columns, band, [&](Range part) {
    ForEachPiece({0, weight.Blocks()}, slab_blocks, [&](Range blocks) {
      const Slab slab{weight, blocks, span, ahead};
      ForEachPiece(rows, kPanelRows, [&](Range panel) {
        const Rows<float> to = out.From(panel.begin - rows.begin, part.begin - columns.begin);
        if (inputs.IsInt8()) {
          AddPanel<kBits, kPanelRows, ByteDot<kBits>::kAccumulators>(inputs.Panel(panel.begin),
                                                                     panel.size(), slab, part, to);
        } else {
          AddPanel<kBits, kFewRows, kRegisters / 4>(inputs.Values().From(panel.begin, 0),
                                                    panel.size(), slab, part, to);
        }
      });
    });
  });
}

}  // namespace

void AddPackedProduct(const Inputs& inputs, Range rows, const Weight& weight, Range columns,
                      Rows<float> out) {
  weight.WithBits(
      [&](auto bits) { AddProduct<decltype(bits)::value>(inputs, rows, weight, columns, out); });
}

}  // namespace portakern
