// The two products of attention over an int8 cache, in integers, for one step of keys.
//
// The queries and the softmax's weights are rounded to 16 bits, which is finer than a bfloat16
// result shows. The sums are exact, so their order changes no bit.
#pragma once

#include <cmath>

#include "cached_tiles.h"
#include "short_dot.h"

namespace portakern {

constexpr int64_t kCodeColumns = sizeof(I16);
constexpr int64_t kMostCodesInASum = 512;  // More could overflow 32 bits.

// NaN unless all are finite. It is large enough that a 32,768th of it has a reciprocal.
inline float PeakMagnitude(const float* values, Range range) {
  I32 peaks = Splat(BitCast<int32_t>(0x1p-110F));
  for (int64_t i = range.begin; i < range.end; i += kLanes) {
    peaks = Max(BitCast<I32>(Abs(Load(values + i))), peaks);
  }
  const auto peak = BitCast<float>(MaxLane(peaks));
  return std::isfinite(peak) ? peak : std::numeric_limits<float>::quiet_NaN();
}

// In place: element i becomes the ith 16-bit integer of the same buffer.
inline void RoundToShorts(float* values, Range range, float unit) {
  const float factor = 1 / unit;
  for (int64_t i = range.begin; i < range.end; i += kLanes) {
    Write(values + i / 2, __builtin_convertvector(RoundToInt(Load(values + i) * factor), Halves));
  }
}

// Returns the unit. As a power of two, it keeps exact the bfloat16s within 2^7 of the largest.
inline float RoundQuery(float* query, int64_t size) {
  for (int64_t i = 0; i < size; i += 4) std::swap(query[i + 1], query[i + 2]);  // see CodesOf
  const float peak = PeakMagnitude(query, {0, size});
  const float unit = std::isnan(peak) ? peak : std::ldexp(1.0F, std::ilogb(peak) - 14);
  RoundToShorts(query, {0, size}, unit);
  return unit;
}

// Returns the unit. The weights outside `kept` become 0, whatever they held.
inline float RoundWeights(float* weights, Range all, Range kept) {
  if (kept.empty()) kept = {all.end, all.end};
  std::fill(weights + all.begin, weights + kept.begin, 0.0F);
  std::fill(weights + kept.end, weights + all.end, 0.0F);
  const float unit = PeakMagnitude(weights, all) / std::numeric_limits<int16_t>::max();
  RoundToShorts(weights, all, unit);
  return unit;
}

// The even or the odd two of the four codes in each lane.
PK_INLINE I16 CodesOf(I16 words, int part) {
  using U16 = uint16_t __attribute__((vector_size(kLanes * 4)));
  return (part == 0 ? BitCast<I16>(BitCast<U16>(words) << 8) : words) >> 8;
}

// sums[kRows][2] += the pair at rounded[kRows][word], times each of `codes`.
template <int kRows>
PK_INLINE void AddPairs(Rows<const float> rounded, int64_t word, const I16* codes, U32 (*sums)[2]) {
  PK_UNROLL for (int r = 0; r < kRows; ++r) {
    const auto pair = BitCast<I16>(Splat(Read<int32_t>(rounded[r] + word)));
    PK_UNROLL for (int v = 0; v < 2; ++v) {
      sums[r][v] = InOrder(sums[r][v] + BitCast<U32>(PairProducts(pair, codes[v])));
    }
  }
}

// As MultiplyKeys, from rounded queries.
template <int kRows, class Ahead>
[[gnu::noinline]] void MultiplyKeyCodes(Rows<const float> queries, const float* keys, int64_t words,
                                        Rows<float> logits, Ahead ahead) {
  constexpr int64_t kBytes = 2 * sizeof(I16);
  for (int64_t first = 0; first < kStepKeys; first += 2 * kLanes) {
    U32 sums[kRows][2] = {};
    for (int64_t word = 0; word < words; ++word) {
      ahead.template Fetch<kBytes>(first * words * int64_t{sizeof(float)} + word * kBytes);
      const float* const from = keys + word * kStepKeys + first;
      PK_UNROLL for (int part = 0; part < 2; ++part) {
        const I16 codes[] = {CodesOf(Read<I16>(from), part),
                             CodesOf(Read<I16>(from + kLanes), part)};
        AddPairs<kRows>(queries, 2 * word + part, codes, sums);
      }
    }
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < 2; ++v) {
        Store(logits[r] + first + v * kLanes, ToFloat(BitCast<I32>(sums[r][v])));
      }
    }
  }
}

// Into words of two features of two keys, in the order that AddValueCodes reads them. Read in
// place, the keys of one head would crowd into a few sets of the L1 cache.
inline void PairValues(Vectors<Int8> values, float* to) {
  for (int64_t k = 0; k < kStepKeys; k += 2) {
    const Int8 *const first = values[k], *const second = values[k + 1];
    for (int64_t i = 0; i < values.size; i += kCodeColumns) {
      const auto a = Read<I16>(first + i), b = Read<I16>(second + i);
      float* const words = to + i * kStepKeys / 4 + k / 2 * kLanes;
      Write(words, PairUp<0>(a, b));
      Write(words + kStepKeys / 2 * kLanes, PairUp<1>(a, b));
    }
  }
}

// Adds paired values, times rounded weights, to sums that only FinishValueSums can read.
template <int kRows>
[[gnu::noinline]] void AddValueCodes(Rows<const float> weights, const float* values, int64_t size,
                                     Rows<float> sums, Lookahead ahead) {
  constexpr int64_t kPairs = kCacheLine / sizeof(I16);
  for (int64_t column = 0; column < size; column += 2 * kLanes) {
    const float* const from = values + column * kStepKeys / 4;
    U32 held[kRows][2];
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < 2; ++v) held[r][v] = Read<U32>(sums[r] + column + v * kLanes);
    }
    for (int64_t first = 0; first < kStepKeys / 2; first += kPairs) {
      ahead.Fetch<kCacheLine>(column * kStepKeys + first * int64_t{sizeof(I16)});
      PK_UNROLL for (int64_t pair = first; pair < first + kPairs; ++pair) {
        const auto words = Read<I16>(from + pair * kLanes);
        const I16 codes[] = {CodesOf(words, 0), CodesOf(words, 1)};
        AddPairs<kRows>(weights, pair, codes, held);
      }
    }
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      PK_UNROLL for (int v = 0; v < 2; ++v) Write(sums[r] + column + v * kLanes, held[r][v]);
    }
  }
}

// Turns them into floats, in the features' order.
inline void FinishValueSums(float* sums, int64_t size, float unit) {
  for (float* at = sums; at < sums + size; at += kCodeColumns) {
    float held[2][2][kLanes];  // by PairUp's half, then by CodesOf's part
    for (int v = 0; v < 4; ++v)
      Store(held[v / 2][v % 2], ToFloat(Read<I32>(at + v * kLanes)) * unit);
    for (int run = 0; run < kCodeColumns / 8; ++run) {
      for (int i = 0; i < 8; ++i) at[run * 8 + i] = held[run % 2][i % 2][run / 2 * 4 + i / 2];
    }
  }
}

}  // namespace portakern
