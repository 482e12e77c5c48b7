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

struct Slab {
  const Weight& weight;
  Range blocks;
  Range columns;
  int64_t span_rows;
  Rows<const float> scales;  // [spans][columns]
  int64_t prefetch_bytes;
};

// kVectors vectors of a slab's columns, walked down a block at a time.
template <int kBits, int kVectors>
class Strip {
 public:
  PK_INLINE Strip(const Slab& slab, int64_t column)
      : stride_(slab.weight.tile_width), ahead_(slab.prefetch_bytes) {
    // Vectors past the last column repeat it, and their results are never read.
    const int64_t last = RoundUp(slab.weight.columns, kLanes) - kLanes;
    PK_UNROLL for (int v = 0; v < kVectors; ++v) {
      words_[v] = slab.weight.BlockAt(slab.blocks.begin, std::min(column + v * kLanes, last)).words;
    }
  }

  PK_INLINE PackedBlock Block(int v) const { return {words_[v], stride_}; }

  PK_INLINE void Advance() {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) {
      words_[v] += kBits * stride_;
      asm("" : "+r"(words_[v]));  // or GCC keeps a pointer for each word, and spills them
    }
  }

  // Called for each quad in turn, this spreads the block's prefetches over its work.
  PK_INLINE void PrefetchFor(int quad) const {
    const int word = quad * kBits / kBlockQuads;
    if (word == (quad + 1) * kBits / kBlockQuads) return;
    PK_UNROLL for (int v = 0; v < kVectors; v += kCacheLine / sizeof(U32)) {
      Prefetch(Block(v).words + word * stride_, ahead_);
    }
  }

 private:
  const uint32_t* words_[kVectors];
  int64_t stride_, ahead_;
};

// `panel` is [blocks][rows]. kSpan is the blocks of a span, or 0 if only the slab knows them.
template <class Codes, int kRows, int kVectors, int kSpan>
[[gnu::noinline]] void AddSpans(Rows<const Int8Block> panel, const Slab& slab, int64_t column,
                                Rows<float> out) {
  Strip<Codes::kBits, kVectors> strip(slab, slab.columns.begin + column);
  // One chain of additions runs through all the slabs, so that their size changes no result.
  F32 totals[kRows][kVectors];
  out = out.From(0, column);
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) totals[r][v] = Load(out[r] + v * kLanes);
  }
  const int64_t span = kSpan ? kSpan : slab.span_rows / kRowBlock;
  const Int8Block* x = panel[slab.blocks.begin];
  const float* scales = slab.scales[0] + column;
  for (int64_t left = slab.blocks.size(); left > 0; left -= span, scales += slab.scales.stride) {
    const Int8Block* first = x;
    ByteDot<Codes::kBits> dots[kRows][kVectors];
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v].Start(Splat(first[r].start));
    }
    const Int8Block* end = first + std::min(left, span) * panel.stride;
    do {
      PK_UNROLL for (int quad = 0; quad < kBlockQuads; ++quad) {
        strip.PrefetchFor(quad);
        U32 codes[kVectors];
        PK_UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = Codes::Bytes(strip.Block(v), quad);
        PK_UNROLL for (int r = 0; r < kRows; ++r) {
          const I32 inputs = Splat(Read<int32_t>(x[r].codes + int64_t{4} * quad));
          PK_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v].Add(codes[v], inputs);
        }
      }
      PK_UNROLL for (int r = 0; r < kRows; ++r) {
        PK_UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v].EndBlock();
      }
      strip.Advance();
      x += panel.stride;
    } while (kSpan != 1 && x != end);
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < kVectors; ++v) {
        totals[r][v] += Scaled(ToFloat(dots[r][v].Sum()), Load(scales + v * kLanes), first[r]);
      }
    }
  }
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) Store(out[r] + v * kLanes, totals[r][v]);
  }
}

template <class Codes, int kRows, int kVectors>
PK_INLINE void AddStrip(Rows<const Int8Block> panel, const Slab& slab, int64_t column,
                        Rows<float> out) {
  // In int4's usual groups, a loop over each span's blocks would spill the sums round every block.
  if constexpr (Codes::kBits == 4) {
    if (slab.span_rows == kRowBlock) {
      return AddSpans<Codes, kRows, kVectors, 1>(panel, slab, column, out);
    }
  }
  AddSpans<Codes, kRows, kVectors, 0>(panel, slab, column, out);
}

template <class Codes, int kRows, int kVectors>
[[gnu::noinline]] void AddStrip(Rows<const float> x, const Slab& slab, int64_t column,
                                Rows<float> out) {
  Strip<Codes::kBits, kVectors> strip(slab, slab.columns.begin + column);
  F32 totals[kRows][kVectors] = {};
  const int span_shift = __builtin_ctzll(slab.span_rows);
  x = x.From(0, slab.blocks.begin * kRowBlock);
  for (int64_t k = 0; k < slab.blocks.size() * kRowBlock; k += kRowBlock, strip.Advance()) {
    PK_UNROLL for (int half = 0; half < kRowBlock; half += kHalfBlock) {
      F32 sums[kRows][kVectors] = {};
      PK_UNROLL for (int i = half; i < half + kHalfBlock; ++i) {
        if (i % 4 == 0) strip.PrefetchFor(i / 4);
        PK_UNROLL for (int v = 0; v < kVectors; ++v) {
          const F32 levels = Codes::Level(strip.Block(v), i);
          PK_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] += levels * x[r][k + i];
        }
      }
      const float* scales = slab.scales[(k + half) >> span_shift] + column;
      PK_UNROLL for (int r = 0; r < kRows; ++r) {
        PK_UNROLL for (int v = 0; v < kVectors; ++v) {
          totals[r][v] += sums[r][v] * Load(scales + v * kLanes);
        }
      }
    }
  }
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    PK_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = out[r] + column + v * kLanes;
      Store(to, Load(to) + totals[r][v]);
    }
  }
}

template <class Codes, int kRows, int kAccumulators, class Panel>
void AddStrips(Panel panel, const Slab& slab, Rows<float> out) {
  constexpr int kVectors = VectorsFor(kRows, kAccumulators);
  int64_t column = 0;
  if constexpr (kRows == 1 && kAccumulators >= 12) {
    // A strip as wide as the tile reads memory in order, which is faster.
    for (; column + 8 * kLanes <= slab.columns.size(); column += 8 * kLanes) {
      AddStrip<Codes, 1, 8>(panel, slab, column, out);
    }
  }
  for (; column < slab.columns.size(); column += kVectors * kLanes) {
    AddStrip<Codes, kRows, kVectors>(panel, slab, column, out);
  }
}

// Calls add(height, first row) over `rows`. Only the common formats have a kernel for each height,
// which keeps the build short. The others have two.
template <class Codes, int kMostRows, class Add>
PK_INLINE void ForEachHeight(int64_t rows, Add add) {
  if constexpr (Codes::kBias == 8 || Codes::kBias == 128) {
    WithConstant<kMostRows>(rows, [&](auto height) { add(height, 0); });
  } else if (rows == kMostRows) {
    add(std::integral_constant<int, kMostRows>{}, 0);
  } else {
    for (int64_t row = 0; row < rows; ++row) add(std::integral_constant<int, 1>{}, row);
  }
}

template <class Codes>
void AddPanel(const Inputs& inputs, Range panel, const Slab& slab, Rows<float> out) {
  if constexpr (Codes::kBias != 0) {
    if (inputs.IsInt8()) {
      return ForEachHeight<Codes, kPanelRows>(panel.size(), [&](auto height, int64_t row) {
        AddStrips<Codes, decltype(height)::value, ByteDot<Codes::kBits>::kAccumulators>(
            inputs.Panel(panel).From(0, row), slab, out.From(row, 0));
      });
    }
  }
  ForEachHeight<Codes, kFewRows>(panel.size(), [&](auto height, int64_t row) {
    AddStrips<Codes, decltype(height)::value, kRegisters / 8>(
        inputs.Values().From(panel.begin + row, 0), slab, out.From(row, 0));
  });
}

}  // namespace

void AddPackedProduct(const Inputs& inputs, Range rows, const Weight& weight, Range depth,
                      Range columns, Rows<float> out) {
  void (*add_panel)(const Inputs&, Range, const Slab&, Rows<float>) = nullptr;
  WithDecoder(weight.format, [&](auto codes) { add_panel = AddPanel<decltype(codes)>; });
  const int64_t band = ColumnUnitOf(weight), span = SpanOf(weight);
  const int64_t wanted_bytes = rows.size() > kPanelRows ? kReusedSlabBytes : kStreamingSlabBytes;
  const int64_t slab_blocks =
      RoundUp(CeilDiv(wanted_bytes, band * weight.bits * 4), kLongestSpan / kRowBlock);
  const int64_t ahead = slab_blocks * weight.bits * 4 * weight.tile_width;
  const int64_t most_spans = slab_blocks * kRowBlock / span;
  thread_local Scratch<float> scratch;
  const int64_t all_spans =
      weight.HasShifts() ? CeilDiv(BlocksOf(depth).size() * kRowBlock, span) : 0;
  const Rows<float> scales{scratch.Reserve((most_spans + all_spans) * band), band};
  const Rows<float> offsets = scales.From(most_spans, 0);

  ForEachPiece(columns, band, [&](Range part) {
    const Rows<float> to = out.From(0, part.begin - columns.begin);
    // Left-over bytes there could be subnormal, and slow.
    if (part.size() < band) std::fill(scales[0], scales[most_spans], 0.0F);
    ForEachPiece(BlocksOf(depth), slab_blocks, [&](Range blocks) {
      const Range down{blocks.begin * kRowBlock, blocks.end * kRowBlock};
      weight.DecodeGroups(down, span, part, scales,
                          offsets.From(all_spans ? (down.begin - depth.begin) / span : 0, 0));
      const Slab slab{weight, blocks, part, span, scales, ahead};
      ForEachPiece(rows, kPanelRows, [&](Range panel) {
        add_panel(inputs, panel, slab, to.From(panel.begin - rows.begin, 0));
      });
    });
    if (!weight.HasShifts()) return;
    // A span's offset meets the sum of the span's inputs.
    const Rows<const float> sums = inputs.SpanSums().From(rows.begin, depth.begin / span);
    Gemm({sums.data, sums.stride}, offsets, to, rows.size(), all_spans, part.size(), Into::kAdd);
  });
}

}  // namespace portakern
