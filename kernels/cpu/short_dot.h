// Dot products of 16-bit integers: two a lane, summed into 32 bits.
#pragma once

#include "simd.h"

namespace portakern {

using I16 = int16_t __attribute__((vector_size(kLanes * 4)));

// Whether these products are faster than float32's. x86 makes twice as many in one instruction.
#if defined(__SSE2__)
constexpr bool kHasShortDot = true;
#else
constexpr bool kHasShortDot = false;
#endif

PK_INLINE I32 PairProducts(I16 a, I16 b) {
#if defined(__AVX512F__)
  return BitCast<I32>(_mm512_madd_epi16(BitCast<__m512i>(a), BitCast<__m512i>(b)));
#elif defined(__AVX2__)
  return BitCast<I32>(_mm256_madd_epi16(BitCast<__m256i>(a), BitCast<__m256i>(b)));
#elif defined(__SSE2__)
  return BitCast<I32>(_mm_madd_epi16(BitCast<__m128i>(a), BitCast<__m128i>(b)));
#else
  const auto low = [](I16 pairs) { return BitCast<I32>(BitCast<U32>(pairs) << 16) >> 16; };
  return low(a) * low(b) + (BitCast<I32>(a) >> 16) * (BitCast<I32>(b) >> 16);
#endif
}

// Pairs elements of `a` with the same ones of `b`: of every eight, the first or the last four.
template <size_t kHalf, size_t... kAt>
PK_INLINE I16 PairUp(I16 a, I16 b, std::index_sequence<kAt...>) {
  using shuffles::Pick;
  return Pick<I16, (kAt % 2 * 2 * kLanes + kAt / 8 * 8 + kHalf * 4 + kAt % 8 / 2)...>(a, b);
}

template <size_t kHalf>
PK_INLINE I16 PairUp(I16 a, I16 b) {
  return PairUp<kHalf>(a, b, std::make_index_sequence<2 * kLanes>{});
}

}  // namespace portakern
