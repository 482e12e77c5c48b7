// One row of int8 inputs by integer weights, which is most of a decode step.
//
// The time goes in waiting for memory, so this never stops asking for more: it reads a tile in one
// pass with its scales in place, and prefetches in memory order, whatever order it reads in.

#include "products.h"

namespace portakern {
namespace {

constexpr int64_t kLeadBytes = 8192;
constexpr int64_t kScaleLeadBytes = 2048;

constexpr int VectorsFor(int64_t tile_width) {
  return int(std::min<int64_t>(tile_width / kLanes, kRegisters / 4));
}

using Type = GroupValues::Type;

bool AreFloats(GroupValues scales) {
  return scales.type == Type::kBFloat16 || scales.type == Type::kFloat16 ||
         scales.type == Type::kFloat32;
}

Floats FloatScales(GroupValues scales) {
  return {const_cast<void*>(scales.data), scales.type == Type::kBFloat16  ? FloatType::kBFloat16
                                          : scales.type == Type::kFloat16 ? FloatType::kFloat16
                                                                          : FloatType::kFloat32};
}

template <class Codes, int kVectors>
void AddTile(const Int8Block* x, const Weight& weight, Range blocks, int64_t first_column,
             float* out) {
  constexpr int64_t kStrip = kVectors * kLanes, kStripBytes = kStrip * 4;
  const int64_t width = weight.tile_width;
  const int64_t span = SpanOf(weight) / kRowBlock, group = weight.group_size / kRowBlock;
  const int64_t block_words = Codes::kBits * width;
  const uint32_t* words = weight.BlockAt(blocks.begin, first_column).words;
  const int64_t first_group = blocks.begin / group;
  Floats scales = FloatScales(weight.scales)
                      .From(weight.Start(first_column, weight.Groups()) + first_group * width);
  x += blocks.begin;
  // A span's first strip reaches the span's end before the prefetches have come as far.
  int64_t ahead = kLeadBytes + span * Codes::kBits * (width - kStrip) * 4;
  // Only a neighbouring tile would have asked for the start of this one.
  for (int64_t i = 0; i < kScaleLeadBytes; i += kCacheLine) Prefetch(scales.data, i);
  for (int64_t i = 0; i < ahead; i += kCacheLine) Prefetch(words, i);

  int64_t group_end = (first_group + 1) * group - blocks.begin;
  for (int64_t first = 0; first < blocks.size(); first += span) {
    if (first == group_end) {
      group_end += group;
      scales = scales.From(width);
    }
    const int64_t end = std::min(first + span, blocks.size());
    for (int64_t column = 0; column < width; column += kStrip) {
      ByteDot<Codes::kBits> dots[kVectors];
      PK_UNROLL for (auto& dot : dots) dot.Start(Splat(x[first].start));
      for (int64_t block = first; block < end; ++block) {
        const uint32_t* strip = words + block * block_words + column;
        PK_UNROLL for (int quad = 0; quad < kBlockQuads; ++quad) {
          const int word = quad * Codes::kBits / kBlockQuads;
          if (word != (quad + 1) * Codes::kBits / kBlockQuads) {
            PK_UNROLL for (int64_t i = 0; i < kStripBytes; i += kCacheLine) {
              Prefetch(words, ahead + word * kStripBytes + i);
            }
          }
          const I32 inputs = Splat(Read<int32_t>(x[block].codes + ptrdiff_t{4} * quad));
          PK_UNROLL for (int v = 0; v < kVectors; ++v) {
            dots[v].Add(Codes::Bytes({strip + v * kLanes, width}, quad), inputs);
          }
        }
        PK_UNROLL for (auto& dot : dots) dot.EndBlock();
        ahead += Codes::kBits * kStripBytes;
      }
      F32 sums[kVectors];  // converted before the branch on the scales' type, which spills less
      PK_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = ToFloat(dots[v].Sum());
      scales.From(column).Visit([&](const auto* values) {
        PK_UNROLL for (int v = 0; v < kVectors; ++v) {
          const auto* from = values + v * kLanes;
          if (v * kLanes * sizeof *from % kCacheLine == 0) Prefetch(from, kScaleLeadBytes);
          float* to = out + column + v * kLanes;
          Store(to, Load(to) + Scaled(sums[v], Load(from), x[first]));
        }
      });
    }
  }
}

}  // namespace

bool TakesRowProduct(const Weight& weight, Range columns) {
  return !weight.HasShifts() && !weight.outer_scales && AreFloats(weight.scales) &&
         columns.begin % weight.tile_width == 0;
}

void AddRowProduct(const Int8Block* x, const Weight& weight, Range depth, Range columns,
                   float* out) {
  void (*add_tile)(const Int8Block*, const Weight&, Range, int64_t, float*) = nullptr;
  WithDecoder(weight.format, [&](auto codes) {
    using Codes = decltype(codes);
    if constexpr (Codes::kBias != 0) {
      add_tile = weight.tile_width == 16   ? AddTile<Codes, VectorsFor(16)>
                 : weight.tile_width == 32 ? AddTile<Codes, VectorsFor(32)>
                 : weight.tile_width == 64 ? AddTile<Codes, VectorsFor(64)>
                                           : AddTile<Codes, VectorsFor(128)>;
    }
  });
  ForEachPiece(columns, weight.tile_width, [&](Range tile) {
    add_tile(x, weight, BlocksOf(depth), tile.begin, out + (tile.begin - columns.begin));
  });
}

}  // namespace portakern
