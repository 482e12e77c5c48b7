// One row of int8 inputs by integer weights, which is most of a decode step.
//
// The time goes in waiting for memory, so this never stops asking for more: it reads a tile in one
// pass with its scales in place, and prefetches in memory order, whatever order it reads in. The
// prefetches are spread evenly among the products, since in bursts they reach a fifth less.

#include "products.h"

namespace portakern {
namespace {

constexpr int64_t kScaleLeadBytes = 1024;

// How far the prefetches run ahead. A span's first strip reads `skew` bytes beyond their order.
// Zen 4 and 5 need a long lead, and Zen 3 reads a tenth faster with the shortest that is in time.
constexpr int64_t LeadFor(int64_t skew) {
  return kLanes == 8 ? std::max<int64_t>(3072, skew + 256) : skew + 8192;
}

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

// Zen 5 streams a tenth faster into L1, and Zen 4 into L2. Only the first has this instruction.
bool StreamsIntoL1() {
#if defined(__AVX512F__) && !defined(SIMDE_VERSION)
  static const bool is_zen_5 =
      __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
  return is_zen_5;
#else
  return false;
#endif
}

template <class Codes, int kVectors, int kLevel>
void AddTile(const Int8Block* x, const Weight& weight, Range blocks, int64_t first_column,
             float* out) {
  constexpr int64_t kStrip = kVectors * kLanes, kStripBytes = kStrip * 4;
  constexpr int kSteps = kBlockQuads * kVectors, kLines = Codes::kBits * kStripBytes / kCacheLine;
  const int64_t width = weight.tile_width;
  const int64_t span = SpanOf(weight) / kRowBlock, group = weight.group_size / kRowBlock;
  const int64_t block_words = Codes::kBits * width;
  const uint32_t* words = weight.BlockAt(blocks.begin, first_column).words;
  const int64_t first_group = blocks.begin / group;
  Floats scales = FloatScales(weight.scales)
                      .From(weight.Start(first_column, weight.Groups()) + first_group * width);
  x += blocks.begin;
  int64_t ahead = LeadFor(span * Codes::kBits * (width - kStrip) * 4);
  // The tile before this one has asked for its start, if this thread took that.
  thread_local const uint32_t* reached = nullptr;
  if (std::exchange(reached, words + blocks.size() * block_words) != words) {
    for (int64_t i = 0; i < kScaleLeadBytes; i += kCacheLine) Prefetch<kLevel>(scales.data, i);
    for (int64_t i = 0; i < ahead; i += kCacheLine) Prefetch<kLevel>(words, i);
  }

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
          const I32 inputs = Splat(Read<int32_t>(x[block].codes + int64_t{4} * quad));
          PK_UNROLL for (int v = 0; v < kVectors; ++v) {
            const int step = quad * kVectors + v, line = step * kLines / kSteps;
            if (line != (step + 1) * kLines / kSteps) {
              Prefetch<kLevel>(words, ahead + line * kCacheLine);
            }
            dots[v].Add(Codes::Bytes({strip + v * kLanes, width}, quad), inputs);
            asm volatile("");  // or the compiler gathers the prefetches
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
          if (v * kLanes * sizeof *from % kCacheLine == 0) Prefetch<kLevel>(from, kScaleLeadBytes);
          float* to = out + column + v * kLanes;
          Store(to, Load(to) + Scaled(sums[v], Load(from), x[first]));
        }
      });
    }
  }
}

template <class Codes, int kLevel>
auto TileKernel(int64_t width) {
  return width == 16   ? AddTile<Codes, VectorsFor(16), kLevel>
         : width == 32 ? AddTile<Codes, VectorsFor(32), kLevel>
         : width == 64 ? AddTile<Codes, VectorsFor(64), kLevel>
                       : AddTile<Codes, VectorsFor(128), kLevel>;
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
    if constexpr (Codes::kBias != 0) add_tile = TileKernel<Codes, 2>(weight.tile_width);
    // Only the common formats have both, which keeps the build short.
    if constexpr (Codes::kBias == 8 || Codes::kBias == 128) {
      if (StreamsIntoL1()) add_tile = TileKernel<Codes, 1>(weight.tile_width);
    }
  });
  ForEachPiece(columns, weight.tile_width, [&](Range tile) {
    add_tile(x, weight, BlocksOf(depth), tile.begin, out + (tile.begin - columns.begin));
  });
}

}  // namespace portakern
