// Vectors as wide as the instruction set's. Only this file, byte_dot.h, short_dot.h and pairs.h
// know which set that is.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
// GCC 12 warns about the deliberately undefined values in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PK_INLINE [[gnu::always_inline]] inline
#define PK_UNROLL _Pragma("GCC unroll 32")

namespace portakern {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr int64_t kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using F32 = float __attribute__((vector_size(kLanes * 4)));
using I32 = int32_t __attribute__((vector_size(kLanes * 4)));
using U32 = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

template <class T>
PK_INLINE T Read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
PK_INLINE void Write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
PK_INLINE To BitCast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return Read<To>(&value);
}

// Subtracting zero changes no float, so this compiles to a plain broadcast.
PK_INLINE F32 Splat(float value) { return value - F32{}; }
PK_INLINE I32 Splat(int32_t value) { return value - I32{}; }
PK_INLINE F32 ToFloat(I32 value) { return __builtin_convertvector(value, F32); }
PK_INLINE F32 Abs(F32 value) { return BitCast<F32>(BitCast<U32>(value) & 0x7fffffffU); }

PK_INLINE I32 LaneNumbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Read<I32>(kNumbers);
}

template <class Vector>
PK_INLINE Vector Max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
PK_INLINE Vector Min(Vector a, Vector b) {
  return a < b ? a : b;
}

// Fused wherever the instruction set can, and not only where the compiler thinks it best.
PK_INLINE F32 MultiplyAdd(F32 a, F32 b, F32 c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return BitCast<F32>(
      vfmaq_f32(BitCast<float32x4_t>(c), BitCast<float32x4_t>(a), BitCast<float32x4_t>(b)));
#else
  return a * b + c;
#endif
}

// Keeps GCC from reordering integer sums into a tree that spills.
template <class Vector>
PK_INLINE Vector InOrder(Vector sum) {
#if defined(__SSE2__) && !defined(SIMDE_VERSION)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// To the nearest integer, ties to even, for magnitudes below 2^22.
constexpr float kRoundingShift = 12582912.0F;
PK_INLINE I32 RoundToInt(F32 value) {
  return BitCast<I32>(BitCast<U32>(value + kRoundingShift) - BitCast<uint32_t>(kRoundingShift));
}

// Fetches into a cache. L2 can wait for more lines at once than L1 can. Prefetching past the end of
// an array is harmless, but pointer arithmetic there is not defined.
template <int kLevel = 2>
PK_INLINE void Prefetch(const void* base, int64_t bytes_ahead) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + bytes_ahead;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), /*rw=*/0, /*locality=*/4 - kLevel);
}

PK_INLINE void Pause() {
#if defined(__SSE2__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

PK_INLINE U32 LoadHalves(const void* from) {
#if defined(__AVX512F__)
  return BitCast<U32>(_mm512_cvtepu16_epi32(Read<__m256i>(from)));
#elif defined(__AVX2__)
  return BitCast<U32>(_mm256_cvtepu16_epi32(Read<__m128i>(from)));
#else
  return __builtin_convertvector(Read<Halves>(from), U32);
#endif
}

// Sign-extends kLanes bytes.
PK_INLINE I32 LoadBytes(const void* from) {
#if defined(__AVX512F__)
  return BitCast<I32>(_mm512_cvtepi8_epi32(Read<__m128i>(from)));
#elif defined(__AVX2__)
  return BitCast<I32>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Read<int64_t>(from))));
#else
  return __builtin_convertvector(Read<Bytes>(from), I32);
#endif
}

PK_INLINE Halves LoadBytesAsHalves(const void* from) {
#if defined(__AVX512F__)
  return BitCast<Halves>(_mm256_cvtepi8_epi16(Read<__m128i>(from)));
#elif defined(__AVX2__)
  return BitCast<Halves>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(Read<int64_t>(from))));
#else
  return __builtin_convertvector(Read<Bytes>(from), Halves);
#endif
}

// Picks from 16 floats by each lane's low four bits.
PK_INLINE F32 LookUp(const float* table, U32 index) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(BitCast<__m512i>(index), Read<__m512>(table));
#elif defined(__AVX2__)
  const __m256i lanes = BitCast<__m256i>(index);
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(Read<__m256>(table), lanes),
                          _mm256_permutevar8x32_ps(Read<__m256>(table + 8), lanes),
                          BitCast<__m256>(index << 28));
#elif defined(__aarch64__)
  const U32 bytes = (index & 15U) * 0x04040404U + 0x03020100U;
  return BitCast<F32>(vqtbl4q_u8(Read<uint8x16x4_t>(table), BitCast<uint8x16_t>(bytes)));
#else
  index &= 15U;
  return F32{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

PK_INLINE F32 Load(const float* from) { return Read<F32>(from); }
PK_INLINE F32 Load(const int8_t* from) { return ToFloat(LoadBytes(from)); }
PK_INLINE F32 Load(const BFloat16* from) { return BitCast<F32>(LoadHalves(from) << 16); }

PK_INLINE F32 Load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(Read<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(Read<__m128i>(from));
#elif defined(__aarch64__)
  return BitCast<F32>(vcvt_f32_f16(Read<float16x4_t>(from)));
#else
  const U32 bits = LoadHalves(from), magnitude = bits & 0x7fffU;
  const U32 normal = (magnitude << 13) + (112U << 23);
  const U32 subnormal = BitCast<U32>(ToFloat(BitCast<I32>(magnitude)) * 0x1p-24F);
  const U32 special = normal | 0x7f800000U;
  const U32 wide = magnitude < 0x400U ? subnormal : magnitude < 0x7c00U ? normal : special;
  return BitCast<F32>(wide | (bits & 0x8000U) << 16);
#endif
}

PK_INLINE void Store(float* to, F32 value) { Write(to, value); }

PK_INLINE void Store(BFloat16* to, F32 value) {
  const U32 bits = BitCast<U32>(value);
  const U32 rounded =
      (bits & 0x7fffffffU) > 0x7f800000U ? bits | 0x400000U : bits + 0x7fffU + (bits >> 16 & 1U);
  Write(to, __builtin_convertvector(rounded >> 16, Halves));
}

PK_INLINE void Store(Float16* to, F32 value) {
#if defined(__AVX512F__)
  Write(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  Write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  Write(to, vcvt_f16_f32(BitCast<float32x4_t>(value)));
#else
  const F32 magnitude = Abs(value);
  const U32 bits = BitCast<U32>(magnitude);
  U32 half = (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1U)) >> 13;
  half = magnitude < 0x1p-14F ? BitCast<U32>(RoundToInt(magnitude * 0x1p24F)) : half;
  half = magnitude >= 65520.0F ? U32{} + 0x7c00U : half;
  half = bits > 0x7f800000U ? U32{} + 0x7e00U : half;
  Write(to, __builtin_convertvector(half | (BitCast<U32>(value) >> 16 & 0x8000U), Halves));
#endif
}

// Stores lanes that lie in [-128, 127] as bytes.
PK_INLINE void StoreBytes(int8_t* to, I32 value) {
#if defined(__AVX512F__)  // GCC would narrow one lane at a time.
  Write(to, _mm512_cvtsepi32_epi8(BitCast<__m512i>(value)));
#elif defined(__AVX2__)
  const __m256i wide = BitCast<__m256i>(value);
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  Write(to, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
#else
  Write(to, __builtin_convertvector(value, Bytes));
#endif
}

#if defined(__SANITIZE_ADDRESS__)
#define PK_MASKED_COPIES 0  // The sanitizer cannot see them.
#else
#define PK_MASKED_COPIES 1
#endif

// Copies fewer than kLanes elements. With kWhole, it fills the rest of a vector with zeros.
template <bool kWhole, class T>
PK_INLINE void CopyFew(T* to, const T* from, int64_t count) {
#if PK_MASKED_COPIES && defined(__AVX512VL__) && defined(__AVX512BW__)
  // A call of memcpy, and the stall of loading what it stored, would dominate short rows.
  [[maybe_unused]] const auto few = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (sizeof(T) == 4) {
    const __m512i values = _mm512_maskz_loadu_epi32(few, from);
    return kWhole ? Write(to, values) : _mm512_mask_storeu_epi32(to, few, values);
  } else if constexpr (sizeof(T) == 2) {
    const __m256i values = _mm256_maskz_loadu_epi16(few, from);
    return kWhole ? Write(to, values) : _mm256_mask_storeu_epi16(to, few, values);
  }
#elif PK_MASKED_COPIES && defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    const auto few = BitCast<__m256i>(LaneNumbers() < static_cast<int32_t>(count));
    const __m256 values = _mm256_maskload_ps(from, few);
    return kWhole ? Write(to, values) : _mm256_maskstore_ps(to, few, values);
  }
#endif
  if constexpr (kWhole) std::memset(to, 0, kLanes * sizeof(T));
  std::memcpy(to, from, count * sizeof(T));
}

// The first `count` elements, then zeros. It reads nothing beyond them.
template <class T>
PK_INLINE F32 LoadFirst(const T* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  T padded[kLanes];
  CopyFew<true>(padded, from, count);
  return Load(padded);
}

template <class T>
PK_INLINE void StoreFirst(T* to, F32 value, int64_t count) {
  if (count >= kLanes) return Store(to, value);
  T padded[kLanes];
  Store(padded, value);
  CopyFew<false>(to, padded, count);
}

namespace shuffles {

using LaneList = std::make_index_sequence<kLanes>;

template <class Vector, int... kIndex>
PK_INLINE Vector Pick(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kIndex...});
#endif
}

template <int kDistance, class Vector, size_t... kLane>
PK_INLINE Vector Swap(Vector value, std::index_sequence<kLane...>) {
  return Pick<Vector, (kLane ^ kDistance)...>(value, value);
}

// Seeing a and b as the rows of 2 x 2 matrices of runs of kRun lanes, transposes those.
template <int kRun, size_t... kLane>
PK_INLINE void Exchange(F32& a, F32& b, std::index_sequence<kLane...>) {
  const F32 first = Pick<F32, (kLane & kRun ? kLanes + kLane - kRun : kLane)...>(a, b);
  b = Pick<F32, (kLane & kRun ? kLanes + kLane : kLane + kRun)...>(a, b);
  a = first;
}

// Within each four lanes, interleaves the first two of a and b, and the last two.
template <size_t... kLane>
PK_INLINE void Zip(F32& a, F32& b, std::index_sequence<kLane...>) {
  const F32 first = Pick<F32, (kLane % 2 * kLanes + kLane / 4 * 4 + kLane % 4 / 2)...>(a, b);
  b = Pick<F32, (kLane % 2 * kLanes + kLane / 4 * 4 + kLane % 4 / 2 + 2)...>(a, b);
  a = first;
}

}  // namespace shuffles

template <int kDistance = kLanes / 2, class Vector, class Combine>
PK_INLINE auto Reduce(Vector value, Combine combine) {
  value = combine(value, shuffles::Swap<kDistance>(value, shuffles::LaneList{}));
  if constexpr (kDistance == 1) {
    return value[0];
  } else {
    return Reduce<kDistance / 2>(value, combine);
  }
}

template <class Vector>
PK_INLINE auto SumLanes(Vector value) {
  return Reduce(value, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
PK_INLINE auto MaxLane(Vector value) {
  return Reduce(value, [](Vector a, Vector b) { return Max(a, b); });
}

// Lane i of the result is the sum of the lanes of rows[i]. It overwrites the rows.
template <int kRun = kLanes / 2>
PK_INLINE F32 SumEach(F32* rows) {
  PK_UNROLL for (int i = 0; i < kRun; ++i) {
    shuffles::Exchange<kRun>(rows[i], rows[i + kRun], shuffles::LaneList{});
    rows[i] += rows[i + kRun];
  }
  if constexpr (kRun == 1) {
    return rows[0];
  } else {
    return SumEach<kRun / 2>(rows);
  }
}

// Transposes kLanes vectors in place.
template <int kRun = kLanes / 2>
PK_INLINE void Transpose(F32* rows) {
  PK_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kRun) continue;
    if constexpr (kRun > 2) {
      shuffles::Exchange<kRun>(rows[i], rows[i + kRun], shuffles::LaneList{});
    } else {
      shuffles::Zip(rows[i], rows[i + kRun], shuffles::LaneList{});
    }
  }
  if constexpr (kRun > 1) Transpose<kRun / 2>(rows);
}

// Calls `function` with `count`, which is from 1 to kMost, as a compile-time constant.
template <int kMost, class Function>
PK_INLINE void WithConstant(int64_t count, Function function) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, function);
  }
  function(std::integral_constant<int, kMost>{});
}

}  // namespace portakern
