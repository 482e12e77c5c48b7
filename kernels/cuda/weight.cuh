// A warp's share of the product of a few rows and 32 columns of a quantized weight.
//
// The codes go from their stored layout straight into the tensor cores' registers. The warp
// computes W^T x^T, since mma's narrow side is the right one. In a step of 32 rows, lane (g, t)
// holds rows 8t to 8t + 7 of columns 4g to 4g + 3. Scales multiply the float32 sums.
#pragma once

#include <levels.cuh>

constexpr int kStepRows = 32;
constexpr int kSteps = kDepth / kStepRows;

struct Weight {
  const u32* codes;
  const void* scales;
  const void* shifts;         // zero points, offsets or null
  const float* outer_scales;  // or null
};

// A lane's sums. Row 8r + 2t + i of column 4g + c is at(r, c, i).
struct Sums {
  float tiles[kRowTiles][2][4] = {};

  INLINE float& at(int r, int c, int i) { return tiles[r][c / 2][2 * (c % 2) + i]; }
};

// Looks up one byte of the level of each of four 4-bit codes. `table` has that byte of all 16.
INLINE u32 look_up(const u32 (&table)[4], u32 codes) {
  const u32 lower = permute_bytes(table[0], table[1], codes & 0x7777);
  const u32 upper = permute_bytes(table[2], table[3], codes & 0x7777);
  return permute_bytes(lower, upper, and_or(codes >> 1, 0x4444, 0x3210));
}

// A lane's codes in one step: two words a column for 8 bits, and otherwise one for each plane of
// 4, 2 and 1 bits.
template <Kind kKind>
struct Codes {
  static constexpr int kBits = kKind.bits;
  static constexpr bool kHasZeroPoint = kKind.shift == Shift::kZeroPoints;
  uint4 words[3];

  INLINE void load(const u32* step, int t) {
    const auto word = [=](int index) { return load_streaming(&step[index * kKind.tile_width]); };
    if constexpr (kBits == 8) words[0] = word(2 * t), words[1] = word(2 * t + 1);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int plane = 4 >> i;
      if (kBits & plane) words[i] = word((kBits & -2 * plane) + t * plane / 4);
    }
  }

  INLINE static u32 addend(float zero_point) {
    if constexpr (kKind.numbers == Numbers::kIntegers) return integer_addend<kBits>(zero_point);
    return make_pair(-zero_point, -zero_point);
  }

  // The lane's row 4 * half + odd and the one two below it, in one column.
  INLINE u32 levels(int column, int half, int odd, int t, u32 addend) const {
    if constexpr (kKind.numbers == Numbers::kTable) {
      const u32 codes = permute_bytes(word_of(words[0], column), 0, odd ? 0x31 : 0x20);
      const u32 low = look_up(kLowBytes, codes), high = look_up(kHighBytes, codes);
      return permute_bytes(low, high, half ? 0x7351 : 0x6240);
    } else if constexpr (kKind.numbers == Numbers::kMinifloats) {
      return minifloat_levels<kBits, kKind.exponent_bits>(pair(column, half, odd, t));
    } else if constexpr (kKind.numbers == Numbers::kSigns) {
      const u32 signs = sign_levels(pair(column, half, odd, t));
      return kHasZeroPoint ? fma_pair(signs, kOnes, addend) : signs;
    } else {
      return integer_levels<kBits, kHasZeroPoint>(pair(column, half, odd, t), addend);
    }
  }

  // Those two rows' codes, each in the low bits of a half. The higher bits may hold anything.
  INLINE u32 pair(int column, int half, int odd, int t) const {
    if constexpr (kBits == 8) return word_of(words[half], column) >> 8 * odd;
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const int plane = 4 >> i;
      if (!(kBits & plane)) continue;
      const u32 field = word_of(words[i], column) >> (2 * plane * t % 8 + plane * half + 8 * odd);
      if (kBits == plane) return field;
      codes |= (field & ((1 << plane) - 1) * kBoth) << (kBits & -2 * plane);
    }
    return codes;
  }
};

// What a lane loads for kUnroll steps. Loading it all first keeps the memory busy.
template <Kind kKind>
struct Chunk {
  static constexpr int kRun = kKind.run;
  static constexpr int kRuns = kStepRows * kUnroll / kRun;
  static constexpr bool kHasOffsets = kKind.shift == Shift::kOffsets;
  Codes<kKind> codes[kUnroll];
  uint4 inputs[kUnroll][kRowTiles];
  float scales[kRuns][4];
  float shifts[kRuns][4] = {};

  // Adds one run's product. `outer` is needed only where there are offsets.
  INLINE void add_run(Sums& totals, int run, int t, const float (&outer)[4]) const {
    Sums sums;
    float input_sums[kRowTiles][4] = {};
    u32 addends[4];
    for (int c = 0; c < 4; ++c) addends[c] = Codes<kKind>::addend(kHasOffsets ? 0 : shifts[run][c]);
    // A run shorter than a step belongs to some of the lanes, and the others multiply zeros.
    const bool is_mine = kRun >= kStepRows || 8 * t / kRun == run % ceil_div(kStepRows, kRun);
#pragma unroll
    for (int i = 0; i < 2 * ceil_div(kRun, kStepRows); ++i) {
      const int step = run * kRun / kStepRows + i / 2, odd = i % 2;
      u32 a[4][2];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        a[j / 2][j % 2] = codes[step].levels(j / 2, j % 2, odd, t, addends[j / 2]);
      }
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint4 x = is_mine ? inputs[step][r] : uint4{};
        const u32 selector = odd ? 0x7632 : 0x5410;
        const u32 b0 = permute_bytes(x.x, x.y, selector), b1 = permute_bytes(x.z, x.w, selector);
        mma(sums.tiles[r][0], a[0][0], a[1][0], a[0][1], a[1][1], b0, b1);
        mma(sums.tiles[r][1], a[2][0], a[3][0], a[2][1], a[3][1], b0, b1);
        if constexpr (kHasOffsets) mma(input_sums[r], kOnes, kOnes, kOnes, kOnes, b0, b1);
      }
    }
#pragma unroll
    for (int j = 0; j < 8 * kRowTiles; ++j) {
      const int r = j / 8, c = j % 8 / 2, i = j % 2;
      totals.at(r, c, i) += scales[run][c] * (kHasOffsets ? outer[c] : 1) * sums.at(r, c, i);
      if constexpr (kHasOffsets) totals.at(r, c, i) += shifts[run][c] * input_sums[r][i];
    }
  }
};

// Sums every `shares`-th chunk of the depth, from chunk `share` on. `column` is the lane's first,
// counted through all the experts. The `rows` rows of `x` are `stride` apart.
template <Kind kKind>
INLINE Sums multiply(const Weight& weight, i64 column, const u16* x, int rows, i64 stride,
                     int share, int shares) {
  using Loaded = Chunk<kKind>;
  constexpr int kWidth = kKind.tile_width, kStepWords = kKind.bits * kWidth;
  const int g = lane_number() / 4, t = lane_number() % 4;
  const i64 tile = column / kWidth;
  const u32* codes = &weight.codes[tile * kSteps * kStepWords + column % kWidth];
  const i64 first_scale = tile * kKind.groups * kWidth + column % kWidth;
  float outer[4] = {1, 1, 1, 1};
  if (weight.outer_scales) load_four<Stored::kFloat32>(outer, weight.outer_scales, column);

  Sums totals;
#pragma unroll 1
  for (int index = share; index < ceil_div(kSteps, kUnroll); index += shares) {
    Loaded chunk;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int wanted = index * kUnroll + u;
      const int step = kSteps % kUnroll ? min(wanted, kSteps - 1) : wanted;
      chunk.codes[u].load(&codes[step * kStepWords], t);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const u16* source = &x[min(8 * r + g, rows - 1) * stride + (kStepRows * step + 8 * t)];
        chunk.inputs[u][r] = step == wanted ? *reinterpret_cast<const uint4*>(source) : uint4{};
      }
    }
#pragma unroll
    for (int run = 0; run < Loaded::kRuns; ++run) {
      const int row = (index * Loaded::kRuns + run) * kKind.run;
      const int within_tile = min(row / kKind.group_size, kKind.groups - 1) * kWidth;
      load_four<kKind.scales>(chunk.scales[run], weight.scales, first_scale + within_tile);
      if constexpr (kKind.shift != Shift::kNone) {
        load_four<kKind.shifts>(chunk.shifts[run], weight.shifts, first_scale + within_tile);
      }
    }
#pragma unroll
    for (int run = 0; run < Loaded::kRuns; ++run) chunk.add_run(totals, run, t, outer);
  }
  if constexpr (!Loaded::kHasOffsets) {
#pragma unroll
    for (int j = 0; j < 8 * kRowTiles; ++j) totals.at(j / 8, j % 8 / 2, j % 2) *= outer[j % 8 / 2];
  }
  return totals;
}
