// Turns two codes, one in each half of a word, into a pair of levels. Every result is exact.
#pragma once

#include <values.cuh>

constexpr u32 kBoth = 0x00010001;
constexpr u32 kSigns = 0x8000 * kBoth;
constexpr int kMantissa = kIsFloat16 ? 10 : 7;
constexpr int kBias = kIsFloat16 ? 15 : 127;
constexpr u32 kOnes = (kBias << kMantissa) * kBoth;
constexpr u32 kMagic = ((kBias + kMantissa) << kMantissa) * kBoth;  // its lowest bit is worth 1

// What integer_levels adds. It takes away the zero point, the middle code and the magic number.
template <int kBits>
INLINE u32 integer_addend(float zero_point) {
  constexpr int kExcess = kBits > kMantissa ? 0 : (1 << kMantissa) + (1 << (kBits - 1));
  return make_pair(-zero_point - kExcess, -zero_point - kExcess);
}

template <int kBits, bool kHasZeroPoint>
INLINE u32 integer_levels(u32 codes, u32 addend) {
  if constexpr (kBits <= kMantissa) {
    return fma_pair(and_or(codes, ((1 << kBits) - 1) * kBoth, kMagic), kOnes, addend);
  }
  // bfloat16 holds seven of the bits. The eighth chooses between taking away 256 and 128.
  const u32 excess = (codes & 0x80 * kBoth) ^ 0xC380 * kBoth;
  const u32 levels = fma_pair(and_or(codes, 0x7F * kBoth, kMagic), kOnes, excess);
  return kHasZeroPoint ? fma_pair(levels, kOnes, addend) : levels;
}

// Moves the fields into place, and multiplies by the difference between the exponents' biases.
template <int kBits, int kExponentBits>
INLINE u32 minifloat_levels(u32 codes) {
  constexpr int kShift = kMantissa - (kBits - 1 - kExponentBits);
  constexpr int kOwnBias = (1 << (kExponentBits - 1)) - 1;
  constexpr u32 kFactor = ((2 * kBias - kOwnBias) << kMantissa) * kBoth;
  const u32 fields = (codes << kShift) & (((1 << (kBits - 1)) - 1) << kShift) * kBoth;
  return fma_pair(and_or(codes << (16 - kBits), kSigns, fields), kFactor, kSigns);
}

// Code 0 is -1, and code 1 is 1.
INLINE u32 sign_levels(u32 codes) { return and_or(~codes << 15, kSigns, kOnes); }
