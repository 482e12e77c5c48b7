// Elementary functions of vectors, to about float32's precision. NaN gives NaN.
#pragma once

#include "simd.h"

namespace portakern {

// For x below 88. Results too small to be normal, and -inf, give 0.
PK_INLINE F32 Exp(F32 x) {
  // x = n ln 2 + r. The first part of ln 2 has few bits, so its product with n is exact.
  const F32 shifted = x * 1.44269504F + kRoundingShift;
  const F32 n = shifted - kRoundingShift;
  const F32 r = x - n * 0.693359375F + n * 2.12194440e-4F;
  F32 series = r * (1.0F / 720) + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  const F32 power = BitCast<F32>((BitCast<U32>(shifted) << 23) + (127U << 23));
  return x < -87.0F ? F32{} : series * power;
}

// Numbers too small to be normal count as 0.
PK_INLINE F32 Log(F32 x) {
  // x = 2^n m, with m between the roots of 1/2 and 2. Then ln m = 2 atanh((m - 1) / (m + 1)).
  const I32 n = BitCast<I32>(BitCast<U32>(x) - BitCast<uint32_t>(0.70710678F)) >> 23;
  const F32 m = BitCast<F32>(BitCast<U32>(x) - (BitCast<U32>(n) << 23));
  const F32 s = (m - 1.0F) / (m + 1.0F), square = s * s;
  F32 series = square * (2.0F / 9) + 2.0F / 7;
  series = series * square + 2.0F / 5;
  series = series * square + 2.0F / 3;
  const F32 log = ToFloat(n) * 0.693147181F + (s + s + s * square * series);
  const F32 special = Abs(x) < 0x1p-126F ? Splat(-kInfinity) : x < 0.0F ? Splat(kNan) : x;
  return ((x >= 0x1p-126F) & (x < kInfinity)) ? log : special;
}

PK_INLINE F32 Sigmoid(F32 x) {
  const F32 small = Exp(-Abs(x));
  return (x < 0.0F ? small : Splat(1.0F)) / (small + 1.0F);
}

PK_INLINE F32 Tanh(F32 x) {
  const F32 small = Exp(-2.0F * Abs(x));
  const F32 far = (1.0F - small) / (1.0F + small);
  // Near zero that difference cancels, so use the series.
  const F32 square = x * x;
  F32 series = square * (62.0F / 2835) - 17.0F / 315;
  series = series * square + 2.0F / 15;
  series = series * square - 1.0F / 3;
  return square < 0.0625F ? x + x * square * series : x < 0.0F ? -far : far;
}

}  // namespace portakern
