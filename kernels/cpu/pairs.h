// bfloat16s in pairs, which some processors multiply twice as fast as float32s.
//
// A pair is two neighbours along a product's depth, the first in the low half. It takes the place
// of one float32, so the same buffers, strides and transposes serve both.
#pragma once

#include "simd.h"

// The instructions are in assembly, so that one library serves processors with and without them.
#if defined(__AVX512F__) && !defined(SIMDE_VERSION)
#define PK_PAIR_DOT "vdpbf16ps %2, %1, %0"
#elif defined(__ARM_FEATURE_DOTPROD) && defined(__linux__) && !defined(__clang__)
#define PK_PAIR_DOT ".arch_extension bf16\n\tbfdot %0.4s, %1.8h, %2.8h"
#endif

namespace portakern {

// Nothing else in this file may run unless this is true.
bool HasPairDot();

// Rounds 2 * kLanes values, and pairs each with its neighbour.
PK_INLINE F32 PairAlong(F32 first, F32 second) {
#if defined(PK_PAIR_DOT) && defined(__x86_64__)
  asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
  return first;
#else
  BFloat16 rounded[2 * kLanes];
  Store(rounded, first);
  Store(rounded + kLanes, second);
  return Read<F32>(rounded);
#endif
}

// Rounds, and pairs each lane of `first` with the same lane of `second`.
PK_INLINE F32 PairAcross(F32 first, F32 second) {
#if defined(PK_PAIR_DOT) && defined(__x86_64__)
  const U32 lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return BitCast<F32>(_mm512_permutexvar_epi16(BitCast<__m512i>(lanes | (lanes + 16) << 16),
                                               BitCast<__m512i>(PairAlong(first, second))));
#else
  const F32 along = PairAlong(first, second);
  const auto* halves = reinterpret_cast<const char*>(&along);
  return BitCast<F32>(LoadHalves(halves) | LoadHalves(halves + sizeof(Halves)) << 16);
#endif
}

// The two forms of a product's operands. Each packs `kDepth` steps of the depth into a word, and
// reads zeros in place of whatever lies past the counts that it is given.
struct Singles {
  static constexpr int64_t kDepth = 1;

  // A vector of words from values that run along the depth.
  template <class T>
  PK_INLINE static F32 Along(const T* from, int64_t depth) {
    return LoadFirst(from, depth);
  }

  // A word for each of `count` neighbours, whose next values are `stride` further on.
  template <class T>
  PK_INLINE static F32 Across(const T* from, int64_t /*stride*/, int64_t /*depth*/, int64_t count) {
    return LoadFirst(from, count);
  }

  PK_INLINE static void AddProduct(F32& sum, const float* word, F32 words) {
    sum += Splat(*word) * words;
  }
};

struct Pairs {
  static constexpr int64_t kDepth = 2;

  template <class T>
  PK_INLINE static F32 Along(const T* from, int64_t depth) {
    if (std::is_same_v<T, BFloat16> && depth >= 2 * kLanes) return Read<F32>(from);
    return PairAlong(LoadFirst(from, depth),
                     depth > kLanes ? LoadFirst(from + kLanes, depth - kLanes) : F32{});
  }

  template <class T>
  PK_INLINE static F32 Across(const T* from, int64_t stride, int64_t depth, int64_t count) {
    return PairAcross(LoadFirst(from, count), depth > 1 ? LoadFirst(from + stride, count) : F32{});
  }

  PK_INLINE static void AddProduct([[maybe_unused]] F32& sum, [[maybe_unused]] const float* word,
                                   [[maybe_unused]] F32 words) {
#if defined(PK_PAIR_DOT)
    const I32 repeated = Splat(Read<int32_t>(word));
    F32 value = sum;  // An array's element as an operand would keep the array in memory.
#if defined(__x86_64__)
    asm(PK_PAIR_DOT : "+v"(value) : "v"(repeated), "v"(words));
#else
    asm(PK_PAIR_DOT : "+w"(value) : "w"(repeated), "w"(words));
#endif
    sum = value;
#endif
  }
};

// Calls `function` with Pairs or with Singles. Where there is no such instruction, the first is
// never compiled.
template <class Function>
PK_INLINE void WithForm([[maybe_unused]] bool pairs, Function function) {
#if defined(PK_PAIR_DOT)
  if (pairs) return function(Pairs{});
#endif
  function(Singles{});
}

}  // namespace portakern
