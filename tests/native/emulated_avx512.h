// Included before each kernel source, this builds the AVX-512 code for a processor with only AVX2.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/permutexvar.h>

// Debian's SIMDe lacks the conversions, which are two of AVX2's each.
namespace emulated {

template <class Whole, class Half>
Whole Join(Half low, Half high) {
  const Half halves[2] = {low, high};
  Whole whole;
  __builtin_memcpy(&whole, halves, sizeof whole);
  return whole;
}

template <class Half, class Whole>
Half Part(Whole whole, int index) {
  Half halves[2];
  __builtin_memcpy(halves, &whole, sizeof whole);
  return halves[index];
}

inline __m512 MultiplyAdd(__m512 a, __m512 b, __m512 c) {
  const auto half = [&](int i) {
    return _mm256_fmadd_ps(Part<__m256>(a, i), Part<__m256>(b, i), Part<__m256>(c, i));
  };
  return Join<__m512>(half(0), half(1));
}

inline __m128i Narrow(__m512i wide) {
  const auto words = [&](int i) {
    return _mm_packs_epi32(Part<__m128i>(Part<__m256i>(wide, i), 0),
                           Part<__m128i>(Part<__m256i>(wide, i), 1));
  };
  return _mm_packs_epi16(words(0), words(1));
}

}  // namespace emulated

#define PK_BY_HALVES(Whole, Half, function, x, ...)                                      \
  emulated::Join<Whole>(function(emulated::Part<Half>(x, 0) __VA_OPT__(, ) __VA_ARGS__), \
                        function(emulated::Part<Half>(x, 1) __VA_OPT__(, ) __VA_ARGS__))
#undef _mm512_fmadd_ps
#define _mm512_fmadd_ps emulated::MultiplyAdd
#undef _mm512_cvtsepi32_epi8
#define _mm512_cvtsepi32_epi8 emulated::Narrow
#undef _mm512_madd_epi16  // Debian's alias has the wrong parameters.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtph_ps(x) PK_BY_HALVES(__m512, __m128i, _mm256_cvtph_ps, x)
#define _mm512_cvtps_ph(x, mode) PK_BY_HALVES(__m256i, __m256, _mm256_cvtps_ph, x, mode)
#define _mm512_cvtepu16_epi32(x) PK_BY_HALVES(__m512i, __m128i, _mm256_cvtepu16_epi32, x)
#define _mm512_cvtepi8_epi32(x) \
  emulated::Join<__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))

#define __AVX512F__ 1
#define __AVX512VNNI__ 1
